"""What the registrations of torch.library leave out.

`register_autograd` rejects a mutating schema, and its kernel drops forward-mode tangents silently.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

# The registrations last as long as this object.
_library = torch.library.Library("opvet_ops", "FRAGMENT")


def check_one_device(*args: object) -> None:
    """For fake kernels: one meta argument selects them, and their results are never filled."""
    devices = {str(tensor.device) for tensor in _tensors(args)}
    if len(devices) > 1:
        raise RuntimeError(f"all tensors must be on one device, not on {sorted(devices)}")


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
