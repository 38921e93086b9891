"""An operator's arguments and results nest only in lists and tuples, so they need no pytree."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor


def leaves_of(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in leaves_of(item)]
    return [value]


def map_leaves(fn: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple | list):
        items = [map_leaves(fn, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return fn(value)


def tensors_among(leaves: Iterable[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]
