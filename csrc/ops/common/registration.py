"""Autograd registrations for what `torch.library.register_autograd` leaves out.

That function rejects a mutating schema, and its kernel drops forward-mode tangents without a word.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

# The registrations last as long as this object.
_library = torch.library.Library("opvet_ops", "FRAGMENT")  # type: ignore[no-untyped-call]


def has_tangent(*args: object) -> bool:
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in _tensors(args))


def register_differentiable(op: Any, differentiable: Callable[..., Any]) -> None:
    """Has `differentiable` run in place of `op` whenever autograd follows an argument."""

    def kernel(keys: Any, *args: Any) -> Any:
        recording = torch.is_grad_enabled() and any(t.requires_grad for t in _tensors(args))
        if recording or has_tangent(*args):
            return differentiable(*args)
        return _redispatch(op, keys, args)

    _library.impl(op, kernel, "Autograd", with_keyset=True)


def register_writes(op: Any, positions: Sequence[int]) -> None:
    """Moves the version counters of the arguments that `op` writes.

    The schema alone does not. Without this, a backward that saved one of them would use the new
    values rather than raise.
    """

    def kernel(keys: Any, *args: Any) -> Any:
        result = _redispatch(op, keys, args)
        torch.autograd.graph.increment_version([args[position] for position in positions])
        return result

    _library.impl(op, kernel, "ADInplaceOrView", with_keyset=True)


def _tensors(args: Sequence[object]) -> list[torch.Tensor]:
    return [arg for arg in args if isinstance(arg, torch.Tensor)]


def _redispatch(op: Any, keys: Any, args: Sequence[object]) -> Any:
    return op.redispatch(keys.remove(keys.highestPriorityTypeId()), *args)
