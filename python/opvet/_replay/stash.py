"""Copies of a call's tensors, as small as their layouts allow, and off the accelerator."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from opvet import _torch_private
from opvet._hooks import tree
from opvet._schema import wrappers
from opvet._subject.copies import bytes_of, is_plain

# A copy starts at a multiple of this, so that a kernel finds the same alignment. It is what CUDA's
# allocations guarantee.
_ALIGNMENT = 256


class Unfit(Exception):
    """The tensors cannot be copied. The message says why."""


@dataclass(eq=False)
class _Span:
    """Bytes of one storage that some tensors lie in. A batch must not cost its data set."""

    device: torch.device
    start: int
    end: int
    data: Tensor = field(init=False)


@dataclass(frozen=True)
class _View:
    span: _Span
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]
    conjugate: bool
    negative: bool

    def of(self, storage: torch.UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=self.span.device)
        tensor.set_(storage, self.offset, self.shape, self.strides)
        if self.conjugate:
            tensor = tensor.conj()
        return (_torch_private.neg_view(tensor) if self.negative else tensor).detach()


@dataclass(frozen=True)
class _Kept:
    values: _View | Tensor
    kind: type[Tensor]
    requires_grad: bool
    attributes: dict[str, Any]


class Stash:
    """The arguments of one call. Containers are rebuilt, and other objects are shared.

    Raises:
        Unfit: A tensor has no memory, or the copies would take more than `room` bytes.
    """

    def __init__(self, arguments: Any, room: int) -> None:
        named, self._rebuild = tree.flatten(arguments, "")
        tensors = {id(leaf): leaf for _, leaf in named if isinstance(leaf, Tensor)}
        with _unnoticed():
            for tensor in tensors.values():
                _require_memory(tensor)
            spans = _spans(filter(is_plain, tensors.values()))
            self.bytes = sum(span.end - span.start for span in set(spans.values()))
            self.bytes += sum(_bytes(t) for key, t in tensors.items() if key not in spans)
            if self.bytes > room:
                raise Unfit(
                    f"its arguments take {size_text(self.bytes)}, and {size_text(room)} of the "
                    "budget was left"
                )
            kept = {key: _keep(tensor, spans.get(key)) for key, tensor in tensors.items()}
        self._leaves = [kept.get(id(leaf), leaf) for _, leaf in named]

    def arguments(self, differentiable: bool) -> Any:
        """On their devices again. Tensors that overlapped still do."""
        storages: dict[_Span, torch.UntypedStorage] = {}
        restored: dict[int, Tensor] = {}
        for leaf in self._leaves:
            if isinstance(leaf, _Kept) and id(leaf) not in restored:
                restored[id(leaf)] = _restore(leaf, storages, differentiable)
        return self._rebuild(restored.get(id(leaf), leaf) for leaf in self._leaves)


def size_text(size: int) -> str:
    unit = min((size.bit_length() - 1) // 10, 3)
    return f"{size / 1024**unit:.4g} {' KMG'[unit]}iB" if unit > 0 else f"{size} bytes"


@contextlib.contextmanager
def _unnoticed() -> Iterator[None]:
    """A mode would count the copies among the program's calls, or trace them into its graph."""
    if torch.jit.is_tracing():
        raise Unfit("it was called while torch.jit.trace was recording")
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise Unfit("it was called while a CUDA graph was being captured")
    with (
        _torch_private.DisableTorchFunction(),
        _torch_private.disable_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def _require_memory(tensor: Tensor) -> None:
    if torch.func.debug_unwrap(tensor) is not tensor:
        raise Unfit("it was called on the wrapped tensors of a torch.func transform")
    dispatches = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if tensor.is_meta or (dispatches and not hasattr(tensor, "__tensor_flatten__")):
        kind = type(tensor).__name__ if dispatches else "meta tensor"
        raise Unfit(f"it was called on a {kind}, which has no values to copy")
    if dispatches:
        for inner, _ in wrappers.opened(tensor).values():
            if inner is not tensor:
                _require_memory(inner)
    elif is_plain(tensor) and _reach(tensor)[1] > tensor.untyped_storage().nbytes():
        raise Unfit("it was called on a tensor whose storage had been freed")


def _reach(tensor: Tensor) -> tuple[int, int]:
    """The first byte of its storage that a copy needs, and the one after the last."""
    if not tensor.numel():
        return 0, 0
    first = int(tensor.storage_offset())
    last = first + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.itemsize // _ALIGNMENT * _ALIGNMENT, (last + 1) * tensor.itemsize


def _spans(tensors: Iterable[Tensor]) -> dict[int, _Span]:
    """By the id of each tensor."""
    spans, latest = {}, dict[tuple[torch.device, int], _Span]()
    for tensor in sorted(tensors, key=_reach):
        start, end = _reach(tensor)
        key = (tensor.device, tensor.untyped_storage().data_ptr())
        if key not in latest or latest[key].end <= start:
            latest[key] = _Span(tensor.device, start, end)
        latest[key].end = max(latest[key].end, end)
        spans[id(tensor)] = latest[key]
    return spans


def _bytes(tensor: Tensor) -> int:
    """Of one that is not plain. A sparse tensor has at most an int64 for each entry and axis."""
    total = 0
    for inner, _ in wrappers.opened(tensor).values():
        if "sparse" in str(inner.layout):
            values = _torch_private.attribute(inner, "_values" if inner.is_sparse else "values")()
            total += values.nbytes + 8 * inner.dim() * values.numel()
        else:
            total += inner.numel() * inner.itemsize
    return total


def _keep(tensor: Tensor, span: _Span | None) -> _Kept:
    if span is None:
        return _Kept(tensor.detach().clone(), type(tensor), tensor.requires_grad, {})
    if not hasattr(span, "data"):
        span.data = bytes_of(tensor.untyped_storage())[span.start : span.end].to("cpu", copy=True)
    offset = int(tensor.storage_offset()) - span.start // tensor.itemsize if tensor.numel() else 0
    layout = (offset, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    view = _View(span, tensor.dtype, *layout)
    return _Kept(view, type(tensor), tensor.requires_grad, dict(vars(tensor)))


def _restore(
    kept: _Kept, storages: dict[_Span, torch.UntypedStorage], differentiable: bool
) -> Tensor:
    wanted = kept.requires_grad and differentiable
    if isinstance(kept.values, Tensor):
        return kept.values.detach().requires_grad_(wanted)
    span = kept.values.span
    if span not in storages:
        storages[span] = span.data.to(span.device).untyped_storage()
    tensor = kept.values.of(storages[span])
    if issubclass(kept.kind, nn.Parameter):
        tensor = nn.Parameter(tensor, wanted)
    elif kept.kind is not Tensor:
        tensor = tensor.as_subclass(kept.kind)
    vars(tensor).update(kept.attributes)
    return tensor.requires_grad_(wanted)
