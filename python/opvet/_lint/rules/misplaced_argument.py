"""An argument of `apply` that is named like a parameter is in that parameter's position."""

import ast
from collections.abc import Iterator

from opvet._lint.flow import sequences
from opvet._lint.rules.fault import Fault
from opvet._lint.rules.naming import is_related
from opvet._lint.subject import Subject

# Such names say nothing of a role, and are swapped on purpose.
_ANONYMOUS = {"a", "b", "c", "x", "y", "z", "lhs", "rhs", "left", "right", "input", "other"}
# The inverse of an exchange, such as an all-to-all, is the same Function with these swapped.
_OPPOSITES = [
    {"input", "output"},
    {"in", "out"},
    {"gather", "scatter"},
    {"send", "recv"},
    {"src", "dst"},
]


def check(subject: Subject) -> Iterator[Fault]:
    if not subject.cls or subject.signature is None:
        return
    names = subject.signature.names
    for call in (use.call for use in subject.uses if use.exact):
        # A Function that calls itself, for a higher derivative, reorders on purpose.
        if call.scope.is_within(subject.cls):
            continue
        labels = [_label(arg) for arg in call.node.args[: len(names)]]
        for position, label in enumerate(labels):
            name = names[position]
            if label not in names or label in _ANONYMOUS or is_related(label, name):
                continue
            if _are_opposites(label, name):
                continue
            home = names.index(label)
            is_left_out = call.argument(home, label) is None
            is_displaced = home < len(labels) and labels[home] in names and labels[home] != label
            if is_left_out or is_displaced:
                message = (
                    f"`{label}` is passed as `{name}`, and forward has `{label}` at position {home}"
                )
                notes = [("defined", subject.site)]
                yield Fault("misplaced-argument", "warning", message, [call.site], name, notes)
                break


def _are_opposites(label: str, name: str) -> bool:
    return set(label.split("_")) ^ set(name.split("_")) in _OPPOSITES


def _label(node: ast.expr) -> str:
    return sequences.label(node).lstrip("_")
