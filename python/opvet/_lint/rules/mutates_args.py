"""`mutates_args` names parameters, and every parameter that is written."""

from collections.abc import Iterator

from opvet._lint.rules.fault import Fault
from opvet._lint.rules.writes import written
from opvet._lint.subject import Subject


def check(subject: Subject) -> Iterator[Fault]:
    definition = subject.operator and subject.operator.definition
    if not definition or subject.signature is None:
        return
    declared = subject.resolver.literal(definition.argument(None, "mutates_args"), definition.scope)
    if isinstance(declared, str) and declared != "unknown":
        message = f"mutates_args is the string {declared!r}, and not a sequence of names"
        notes = [("hint", f"a tuple of one needs a comma: ({declared!r},)")]
        yield Fault("unknown-mutated-argument", "error", message, [definition.site], notes=notes)
    if not isinstance(declared, tuple | list | set | frozenset | dict):
        return  # It is computed, or is "unknown", which declares every tensor.
    for name in sorted(map(str, declared)):
        if name not in subject.inputs.values():
            message = f"mutates_args names `{name}`, which is no parameter"
            yield Fault("unknown-mutated-argument", "error", message, [definition.site], name)
    for memory, write in written(subject, subject.forward).items():
        if (parameter := subject.inputs.get(memory)) and parameter not in declared:
            yield Fault(
                "undeclared-mutation",
                "warning" if write.doubt else "error",
                f"it writes to `{parameter}`, which is not in mutates_args",
                [*write.sites, definition.site],
                parameter,
                write.notes,
            )
