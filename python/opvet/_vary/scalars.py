"""Other numbers, dimensions and reductions for the arguments that are not tensors.

A scale of one hides a backward that forgets it, and `dim=-1` one that assumes it.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from opvet._vary.resizing import AXIS_NAME
from opvet._vary.variation import EVERY_CHECK, Origin, Variation

_REDUCTIONS = ("mean", "sum", "none")
# Below this a float is an epsilon, whose true range is narrow.
_EPSILON = 1e-3
_MOST = 8


def derive(origin: Origin) -> Iterator[Variation]:
    changes = [
        (name, other)
        for name, value in origin.settings.items()
        for other in _others(origin, name, value)
    ]
    for name, other in changes[:_MOST]:
        yield Variation(
            name="scalars",
            description=f"{name} is {other!r}",
            make=partial(origin.passing, {name: other}),
            checks=EVERY_CHECK,
            trusted=False,
        )


def _others(origin: Origin, name: str, value: Any) -> list[Any]:
    if type(value) is float and value == 0:
        return [0.25]
    if type(value) is float and abs(value) < _EPSILON:
        return [0.125]
    if type(value) is float:
        # Zero and one are where the shortcuts are: no dropout, no scaling.
        return [value * 0.75, *([] if value == 1 else [0.0 if 0 < value < 1 else 1.0])]
    if type(value) is int and AXIS_NAME.fullmatch(name):
        rank = next((tensor.dim() for tensor in origin.sample.tensors.values()), 0)
        return [dim for dim in dict.fromkeys([0, rank - 1, -1]) if dim != value] * (rank > 0)
    if type(value) is int and value in (0, 1):
        return [value + 1]
    if type(value) is str and value in _REDUCTIONS:
        return [other for other in _REDUCTIONS if other != value]
    return []
