"""A gradient that is named after an input is returned in that input's position."""

import re
from collections.abc import Collection, Iterator, Sequence

from opvet._lint.flow.values import Items
from opvet._lint.rules.fault import Fault
from opvet._lint.subject import Subject

_FORMS = [
    re.compile(form)
    for form in (r"(?:grad|d|g)_(\w+)", r"(?:grad|d)(\w+)", r"g([a-z])", r"(\w+)_grad")
]
_ABBREVIATIONS = {"w": "weight", "b": "bias"}
# They stand for the first input, whatever forward calls it.
_FIRST = {"input", "x"}


def check(subject: Subject) -> Iterator[Fault]:
    if subject.signature is None or subject.is_base:
        return
    names = subject.signature.names
    lowered = [name.lower().strip("_") for name in names]
    for items, _, site in subject.gradients:
        if type(items) is not Items:
            continue
        labels = items.labels[: min(items.leading, len(names))]
        stems = list(map(_stems, labels))
        owners = [_owner(each, lowered) for each in stems]
        stray = _stray(labels, stems, owners, lowered, subject.cotangents.values())
        if found := stray or _swapped(stems, owners, lowered):
            position, owner = found
            message = (
                f"`{labels[position]}` is returned as the gradient of `{names[position]}`, and "
                f"`{names[owner]}` is at position {owner}"
            )
            yield Fault("misplaced-gradient", "warning", message, [site], names[position])


def _stray(
    labels: Sequence[str],
    stems: list[list[str]],
    owners: list[int | None],
    names: list[str],
    cotangents: Collection[str],
) -> tuple[int, int] | None:
    """The position of a gradient that is named after just one other input, and that input's."""
    for position, (label, owner) in enumerate(zip(labels, owners, strict=True)):
        if owner is None or label in cotangents:
            continue
        # The same gradient may serve two inputs, as those of a sum.
        is_served = owner < len(labels) and labels[owner] and owners[owner] in (owner, None)
        if not is_served and not _may_name(stems[position], names[position]):
            return position, owner
    return None


def _swapped(
    stems: list[list[str]], owners: list[int | None], names: list[str]
) -> tuple[int, int] | None:
    """Two that each fit the other's place and not their own. A looser fit is enough for that."""

    def fits(gradient: int, position: int) -> bool:
        if owners[gradient] is not None:
            return owners[gradient] == position
        is_first = position == 0 and not _FIRST.isdisjoint(stems[gradient])
        return is_first or _may_name(stems[gradient], names[position])

    strays = [i for i in range(len(stems)) if stems[i] and not fits(i, i)]
    return next(((i, j) for i in strays for j in strays if fits(i, j) and fits(j, i)), None)


def _stems(label: str) -> list[str]:
    return [match[1] for form in _FORMS if (match := form.fullmatch(label.lower().strip("_")))]


def _owner(stems: list[str], names: list[str]) -> int | None:
    for name in (*stems, *map(_ABBREVIATIONS.get, stems)):
        if name is not None and names.count(name) == 1:
            return names.index(name)
    return None


def _may_name(stems: list[str], name: str) -> bool:
    """`db` may be that of `beta`, and `dweight` that of `norm_weight`."""
    return any(
        name.startswith(stem) or stem in name.split("_") or name in stem.split("_")
        for stem in stems
    )
