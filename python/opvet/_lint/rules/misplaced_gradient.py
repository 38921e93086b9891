"""A gradient that is named after an input is returned in that input's position."""

import re
from collections.abc import Iterator

from opvet._lint.flow.values import Items
from opvet._lint.rules.fault import Fault
from opvet._lint.subject import Subject

_FORMS = [re.compile(form) for form in (r"(?:grad|d|g)_(\w+)", r"(?:grad|d)(\w+)", r"(\w+)_grad")]
_ABBREVIATIONS = {"w": "weight", "b": "bias"}


def check(subject: Subject) -> Iterator[Fault]:
    if subject.signature is None or subject.is_base:
        return
    names = subject.signature.names
    lowered = [name.lower().strip("_") for name in names]
    for items, _, site in subject.gradients:
        if type(items) is not Items:
            continue
        labels = items.labels[: min(items.leading, len(names))]
        owners = [_owner(label, lowered) for label in labels]
        for position, (label, owner) in enumerate(zip(labels, owners, strict=True)):
            if owner is None or label in subject.cotangents.values():
                continue
            # The same gradient may serve two inputs, as those of a sum.
            is_served = owner < len(labels) and labels[owner] and owners[owner] in (owner, None)
            if not is_served and not _may_name(label, lowered[position]):
                message = (
                    f"`{label}` is returned as the gradient of `{names[position]}`, and "
                    f"`{names[owner]}` is at position {owner}"
                )
                yield Fault("misplaced-gradient", "warning", message, [site], names[position])
                break


def _stems(label: str) -> list[str]:
    return [match[1] for form in _FORMS if (match := form.fullmatch(label.lower().strip("_")))]


def _owner(label: str, names: list[str]) -> int | None:
    stems = _stems(label)
    for name in (*stems, *map(_ABBREVIATIONS.get, stems)):
        if name is not None and names.count(name) == 1:
            return names.index(name)
    return None


def _may_name(label: str, name: str) -> bool:
    """`db` may be that of `beta`, and `dweight` that of `norm_weight`."""
    return any(
        name.startswith(stem) or stem in name.split("_") or name in stem.split("_")
        for stem in _stems(label)
    )
