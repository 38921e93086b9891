"""Copies of the user's tensors that an operator cannot tell from the originals."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from opvet import _torch_private
from opvet._core import far
from opvet._numerics.structure import is_plain

_K = TypeVar("_K")

# A copy starts at a multiple of this, so that a kernel finds the same alignment. It is what CUDA's
# allocations guarantee.
_ALIGNMENT = 256


class Copy(NamedTuple):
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


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def extent(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((size - 1) * stride for size, stride in steps)
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def copy_all(
    tensors: Mapping[_K, Tensor], ready: Mapping[int, torch.UntypedStorage] | None = None
) -> dict[_K, Copy]:
    """Keeps strides, offsets, lazy bits and attributes, and which tensors share a storage.

    A copy that requires grad is no leaf, so that the operator may write to it, as it could to an
    activation. A Parameter stays one. `ready` has storages to use, by the address of the original.
    """
    storages = dict(ready or {})
    copies = {}
    for key, tensor in tensors.items():
        if _clones_exactly(tensor) and (address := address_of(tensor)) not in storages:
            leaf = tensor.detach().requires_grad_() if tensor.requires_grad else None
            copy = (tensor if leaf is None else leaf).clone()
            storages[address] = copy.untyped_storage()
            copies[key] = Copy(copy, copy if leaf is None else leaf)
            continue
        copy = leaf = _copy_data(tensor, storages)
        if isinstance(tensor, nn.Parameter):
            copy = leaf = as_like(tensor, copy)
        elif tensor.requires_grad:
            leaf = tensor.detach().requires_grad_()
            copy = _Attach.apply(leaf, [copy]) if is_plain(tensor) else leaf.clone()
        if is_plain(tensor):
            _copy_attributes(tensor, copy)
        copies[key] = Copy(copy, leaf)
    return copies


def _clones_exactly(tensor: Tensor) -> bool:
    """Whether clone() gives all that `copy_all` promises, which it does for most tensors."""
    return (
        type(tensor) is Tensor
        and is_plain(tensor)
        and tensor.is_contiguous()
        and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()
        and not (tensor.is_conj() or tensor.is_neg() or vars(tensor))
        and (tensor.requires_grad or tensor.grad is None)
    )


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


def with_values(model: Tensor, values: Tensor) -> Tensor:
    """`as_like`, and in the layout of `model` where that can hold them."""
    if not is_plain(model) or model.shape != values.shape:
        return as_like(model, values)
    whole = model.is_contiguous() and model.untyped_storage().nbytes() == model.nbytes
    if not whole and overlaps_itself(model):
        return as_like(model, values)
    if whole or model.dtype != values.dtype:
        return as_like(model, values.contiguous() if model.is_contiguous() else values)
    return as_like(model, _copy_data(model, {}).copy_(values))


def dense(tensor: Tensor) -> Tensor:
    """The values in fresh, row-major memory."""
    fresh = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return fresh.copy_(tensor.detach())


def overlaps_itself(tensor: Tensor) -> bool:
    """False only if each stride clears all the smaller ones."""
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False


def backup(tensor: Tensor) -> Callable[[], bool]:
    """A function that puts the bytes of its storage back, and says whether they had changed."""
    storage = tensor.untyped_storage()
    copy = bytes_of(storage).clone()

    def restore() -> bool:
        present = bytes_of(storage)[: len(copy)]
        if changed := len(present) == len(copy) and not torch.equal(present, copy):
            present.copy_(copy)
        return changed

    return restore


def autograd_backup(tensor: Tensor) -> Callable[[], bool]:
    """As `backup`, for its version and `grad`. A moved version makes a pending backward raise."""
    version = None if tensor.is_inference() else _torch_private.preserve_version(tensor)
    accumulates = tensor.is_leaf and tensor.requires_grad
    grad = tensor.grad if accumulates else None

    def restore() -> bool:
        if version:
            version.__exit__()
        if accumulates:
            tensor.grad = grad
        return False

    return restore


@dataclass(eq=False)
class _Span:
    source: Tensor  # The bytes of a storage.
    start: int
    end: int


class Spans:
    """The parts of their storages that plain tensors lie in. A batch must not cost its data set.

    A storage of up to `whole_up_to` bytes is taken whole.
    """

    def __init__(self, tensors: Iterable[Tensor], whole_up_to: int = 0) -> None:
        def reach(tensor: Tensor) -> tuple[int, int]:
            if (size := tensor.untyped_storage().nbytes()) <= whole_up_to:
                return 0, size
            first = int(tensor.storage_offset()) * tensor.itemsize if tensor.numel() else 0
            return first // _ALIGNMENT * _ALIGNMENT, first + extent(tensor)

        self._spans: dict[int, tuple[Tensor, _Span]] = {}
        latest: dict[tuple[torch.device, int], _Span] = {}
        for tensor in sorted(tensors, key=reach):
            (start, end), storage = reach(tensor), (tensor.device, address_of(tensor))
            if storage not in latest or latest[storage].end <= start:
                latest[storage] = _Span(bytes_of(tensor.untyped_storage()), start, end)
            latest[storage].end = max(latest[storage].end, end)
            self._spans[id(tensor)] = tensor, latest[storage]

    @property
    def nbytes(self) -> int:
        return sum(span.end - span.start for span in {span for _, span in self._spans.values()})

    def copies(self, device_of: Callable[[Tensor], torch.device]) -> dict[int, Tensor]:
        """By the id of each tensor, its bare values in its layout. Those that overlap still do."""
        storages, copies = {}, {}
        for key, (tensor, span) in self._spans.items():
            if span not in storages:
                part = span.source[span.start : span.end].to(device_of(tensor), copy=True)
                storages[span] = part.untyped_storage()
            offset = int(tensor.storage_offset()) - span.start // tensor.itemsize
            copies[key] = _view(tensor, storages[span], offset if tensor.numel() else 0)
        return copies


def _view(model: Tensor, storage: torch.UntypedStorage, offset: int) -> Tensor:
    view = torch.empty(0, dtype=model.dtype, device=storage.device)
    view.set_(storage, offset, model.shape, model.stride())
    if model.is_conj():
        view = view.conj().detach()
    return _torch_private.neg_view(view).detach() if model.is_neg() else view


def cloned(tensor: Tensor) -> Tensor:
    """A quantised subclass is put together from its parts, since its own clone may round anew."""
    detached: Any = tensor.detach()
    if tensor.is_nested or not hasattr(detached, "__tensor_flatten__"):
        return tensor.detach().clone()
    names, context = detached.__tensor_flatten__()
    parts = {name: cloned(getattr(detached, name)) for name in names}
    copy: Tensor = type(detached).__tensor_unflatten__(
        parts, context, tensor.shape, tensor.stride()
    )
    return copy


def _copy_data(tensor: Tensor, storages: dict[int, torch.UntypedStorage]) -> Tensor:
    if not is_plain(tensor):
        return cloned(tensor)
    storage = tensor.untyped_storage()
    if is_far := far.is_far(tensor):
        storages.setdefault(storage.data_ptr(), far.reserved(storage.nbytes(), tensor.device))
    elif storage.data_ptr() not in storages or storage.nbytes() == 0:
        # storage.clone() would go round the installed allocator, and so get no fences.
        storages[storage.data_ptr()] = bytes_of(storage).clone().untyped_storage()
    copy = _view(tensor, storages[storage.data_ptr()], int(tensor.storage_offset()))
    if is_far:
        own = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
        copy[own] = tensor.detach()[own]
    if type(tensor) is not Tensor and not isinstance(tensor, nn.Parameter):
        copy = copy.as_subclass(type(tensor))
    return copy


def _copy_attributes(tensor: Tensor, copy: Tensor) -> None:
    """Kernels accumulate into attributes such as `weight.main_grad`, and optimisers read `grad`."""
    for name, value in vars(tensor).items():
        setattr(copy, name, value.detach().clone() if isinstance(value, Tensor) else value)
    if tensor.is_leaf and copy.is_leaf and tensor.grad is not None:
        copy.grad = tensor.grad.detach().clone()
