"""Other numbers, dimensions and modes for the arguments that are not tensors.

A scale of one hides a backward that forgets it, and `dim=-1` one that assumes it.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from opvet._vary.resizing import AXIS_NAME
from opvet._vary.variation import EVERY_CHECK, Origin, Variation

# Modes that go together: reductions, GELU's forms, activations.
_FAMILIES = (("mean", "sum", "none"), ("none", "tanh"), ("relu", "gelu", "silu"))
_QUOTED = re.compile(r"""['"](\w+)['"]""")
_OPTIONAL_NUMBER = re.compile(r"scale$|cap$|alpha|temperature")
# A count of these can be zero. Of others, such as a block's size, it would divide by zero.
_MAY_BE_ZERO = re.compile(r"pad|shift|offset|diagonal|^count$")
_NO_QUANTITY = re.compile(r"seed|ignore|blank|idx|index|device|stream|ptr|handle|stride_|_stride")
# Below this a float is an epsilon, whose true range is narrow.
_EPSILON = 1e-3
_MOST = 8
# A value that leaves nothing to do is where the shortcuts are, and they return what they are given.
_SHORTCUT = ("mutation", "alias", "compile")


def derive(origin: Origin) -> Iterator[Variation]:
    settings = origin.settings.items()
    annotations = {p.name: p.annotation for p in origin.subject.identity.parameters}
    others = {k: _others(origin, k, value, annotations.get(k, "")) for k, value in settings}
    # Each argument's first alternative comes before any second one.
    ranked = [(rank, k, other) for k, values in others.items() for rank, other in enumerate(values)]
    changes = [(k, v, EVERY_CHECK) for _, k, v in sorted(ranked, key=lambda row: row[0])[:_MOST]]
    shortcuts = [(k, 1.0, _SHORTCUT) for k, v in settings if type(v) is float and _EPSILON <= v < 1]
    for name, other, checks in (*changes, *shortcuts[:_MOST]):
        yield Variation(
            name="scalars",
            description=f"{name} is {other!r}",
            make=partial(origin.passing, {name: other}),
            checks=checks,
            trusted=False,
        )


def _others(origin: Origin, name: str, value: Any, annotation: str) -> list[Any]:
    if type(value) is float:
        return _other_floats(value)
    if type(value) is int:
        return _other_ints(origin, name, value)
    if type(value) is str:
        families = [_QUOTED.findall(annotation)] if "Literal" in annotation else _FAMILIES
        return [v for family in families if value in family for v in family if v != value]
    if value is None and "Tensor" not in annotation and "[float]]" not in annotation:
        return [0.75] if "float" in annotation or _OPTIONAL_NUMBER.search(name) else []
    return []


def _other_floats(value: float) -> list[float]:
    if value == 0:
        return [0.25]
    if abs(value) < _EPSILON:
        return [0.125]
    # Zero and one are where the other branches are: no dropout, no scaling.
    return [value * 0.75, *([] if value == 1 else [0.0 if 0 < value < 1 else 1.0])]


def _other_ints(origin: Origin, name: str, value: int) -> list[int]:
    tensors = [tensor for tensor in origin.sample.tensors.values() if not tensor.is_nested]
    if AXIS_NAME.fullmatch(name):
        rank = next((tensor.dim() for tensor in tensors), 0)
        return [dim for dim in dict.fromkeys([0, rank - 1, -1]) if dim != value] * (rank > 0)
    if value in (0, 1):
        return [value + 1]
    # One that restates a size changes with the sizes. Any other may bound an index tensor.
    sizes = {size for tensor in tensors for size in (*tensor.shape, tensor.numel())}
    if value < 0 or value in sizes or _NO_QUANTITY.search(name) or not origin.on_cpu:
        return []
    if not all(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors):
        return []
    return list(dict.fromkeys([value - 1, 1, *[0] * bool(_MAY_BE_ZERO.search(name))]))
