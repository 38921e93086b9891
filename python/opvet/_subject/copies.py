"""Copies of the user's tensors that an operator cannot tell from the originals."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from opvet import _torch_private


@dataclass(frozen=True)
class Copy:
    tensor: Tensor  # What the operator gets.
    leaf: Tensor  # What to differentiate with respect to, even after `tensor` is overwritten.


class _Attach(torch.autograd.Function):
    """Makes a ready copy the non-leaf child of `leaf`. Unlike clone(), it keeps any layout."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, copy: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return copy[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None


def is_plain(tensor: Tensor) -> bool:
    """Whether it is strided elements in a storage, which can be indexed and moved at will."""
    return (
        tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def copy_all(
    tensors: Mapping[str, Tensor], ready: Mapping[int, torch.UntypedStorage] | None = None
) -> dict[str, Copy]:
    """Keeps strides, offsets, lazy bits and attributes, and which tensors share a storage.

    A copy that requires grad is no leaf, so that the operator may write to it, as it could to an
    activation. A Parameter stays one. `ready` has storages to use, by the address of the original.
    """
    storages = dict(ready or {})
    copies = {}
    for name, tensor in tensors.items():
        copy = leaf = _copy_data(tensor, storages)
        if isinstance(tensor, nn.Parameter):
            copy = leaf = as_like(tensor, copy)
        elif tensor.requires_grad:
            leaf = tensor.detach().requires_grad_()
            copy = _Attach.apply(leaf, [copy])
        if is_plain(tensor):
            _copy_attributes(tensor, copy)
        copies[name] = Copy(copy, leaf)
    return copies


def as_like(model: Tensor, values: Tensor, requires_grad: bool | None = None) -> Tensor:
    """`values` in the role of `model`: a Parameter if it is one, with its flag and attributes."""
    wanted = model.requires_grad if requires_grad is None else requires_grad
    if isinstance(model, nn.Parameter):
        twin: Tensor = nn.Parameter(values.detach(), wanted)
    else:
        twin = values.detach().requires_grad_(wanted)
    if is_plain(model):
        vars(twin).update(vars(model))
    return twin


def _copy_data(tensor: Tensor, storages: dict[int, torch.UntypedStorage]) -> Tensor:
    if not is_plain(tensor):
        return tensor.detach().clone()
    storage = tensor.untyped_storage()
    if storage.data_ptr() not in storages or storage.nbytes() == 0:
        # storage.clone() would go round the installed allocator, and so get no fences.
        storages[storage.data_ptr()] = bytes_of(storage).clone().untyped_storage()
    copy = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    copy.set_(storages[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj():
        copy = copy.conj().detach()
    if tensor.is_neg():
        copy = _torch_private.neg_view(copy).detach()
    if type(tensor) is not Tensor and not isinstance(tensor, nn.Parameter):
        copy = copy.as_subclass(type(tensor))
    return copy


def _copy_attributes(tensor: Tensor, copy: Tensor) -> None:
    """Kernels accumulate into attributes such as `weight.main_grad`, and optimisers read `grad`."""
    for name, value in vars(tensor).items():
        setattr(copy, name, value.detach().clone() if isinstance(value, Tensor) else value)
    if tensor.is_leaf and copy.is_leaf and tensor.grad is not None:
        copy.grad = tensor.grad.detach().clone()
