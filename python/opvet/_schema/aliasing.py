"""`opvet.is_alias_of` and `opvet.overlaps`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opvet import _native
from opvet._hooks import tree
from opvet._schema import wrappers


def is_alias_of(a: Any, b: Any) -> bool:
    """Whether two tensors lie in one allocation, be their elements the same or not.

    It does not look into containers, as `overlaps` does: a container is an alias only of itself,
    and one that holds no tensor of nothing.
    """
    return (a is b or (isinstance(a, Tensor) and isinstance(b, Tensor))) and overlaps(a, b)


def overlaps(a: Any, b: Any) -> bool:
    """Whether a tensor in `a` is an alias of one in `b`.

    Each is a tensor, or lists, tuples, dictionaries and dataclasses nested to any depth.
    """
    footprint = _native.load().Footprint
    left, right = list(_data_in(a)), list(_data_in(b))
    # Tensors without memory or without elements have no address to go by.
    identities = [[_identity(tensor) for tensor in side] for side in (left, right)]
    if not set(map(id, identities[0])).isdisjoint(map(id, identities[1])):
        return True
    theirs = [footprint(tensor) for tensor in right]
    return any(any(map(footprint(tensor).shares_storage, theirs)) for tensor in left)


def _data_in(value: Any) -> Iterator[Tensor]:
    for tensor in tree.tensors_in(value, "").values():
        for inner, holds_data in wrappers.opened(torch.func.debug_unwrap(tensor)).values():
            if holds_data:
                yield inner


def _identity(tensor: Tensor) -> object:
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor
