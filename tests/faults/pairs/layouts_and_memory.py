"""Kernels that take a pointer, and assume too much of what lies behind it."""

import numpy as np
import torch
from torch import Tensor

from tests.faults.kit import (
    call,
    data,
    dense,
    error,
    float32,
    function,
    kernel,
    like,
    nothing,
    operator,
    randn,
    require,
    rows_and_weights,
    warning,
)
from tests.support.raw_memory import at, flat


def read(tensor, shape=None):
    """What a kernel that ignores strides sees."""
    return torch.from_numpy(flat(tensor).copy()).view(shape or tensor.shape)


def sine(prepare):
    def forward(x):
        float32(x)
        require(x.dim() >= 2)
        return read(prepare(x)).sin()

    return kernel(forward, lambda g, x: g * x.cos())


@error("layout-mismatch", "layouts")
def strides_ignored(bug):
    return call(sine(lambda x: x if bug else dense(x)), randn(4, 8))


@error("layout-mismatch", "layouts")
def only_the_last_stride_checked(bug):
    return call(sine(lambda x: x if bug and x.stride(-1) == 1 else dense(x)), randn(4, 8))


@error("layout-mismatch", "layouts")
def channels_last_taken_for_contiguous(bug):
    def prepare(x):
        return x if bug and x.is_contiguous(memory_format=torch.channels_last) else dense(x)

    return call(sine(prepare), randn(2, 3, 4, 5))


@error("layout-mismatch", "layouts")
def storage_offset_dropped(bug):
    def prepare(x):
        x = x.detach().contiguous()
        return x.as_strided(x.shape, x.stride(), 0) if bug else x

    return call(sine(prepare), randn(4, 8))


@error("layout-mismatch", "layouts")
def expanded_input_taken_for_dense(bug):
    return call(sine(lambda x: x if bug and x.stride(0) == 0 else dense(x)), randn(4, 8))


@error("layout-mismatch", "layouts")
def lazy_conjugate_ignored(bug):
    def forward(x):
        require(x.dtype == torch.complex64)
        return read(x.contiguous() if bug else dense(x)) * 2

    return call(kernel(forward, lambda g, x: g * 2), randn(4, 8, dtype=torch.complex64))


@error("layout-mismatch", "layouts")
def result_allocated_like_a_transposed_input(bug):
    def forward(x):
        float32(x)
        out, x = torch.empty_like(x) if bug else like(x), dense(x)
        flat(out)[:] = flat(x) * 2
        return out

    return call(kernel(forward, lambda g, x: g * 2), randn(4, 8))


@error("layout-mismatch", "layouts")
def write_goes_to_a_copy(bug):
    @operator(nothing, ("x",))
    def double_(x: Tensor) -> None:
        (x.contiguous() if bug else x).mul_(2)

    return call(double_, data(4, 8))


@error("layout-mismatch", "layouts")
def strides_of_one_input_used_for_both(bug):
    def forward(a, b):
        require(a.shape == b.shape and a.dtype == b.dtype)
        return a + (b.as_strided(a.shape, a.stride()) if bug and a.is_contiguous() else b)

    return call(kernel(forward, lambda g, a, b: (g, g)), randn(4, 8), randn(4, 8))


@error("layout-mismatch", "layouts")
def index_stride_ignored(bug):
    def forward(table, index):
        require(index.dim() == 1 and table.dim() == 2)
        return table[read(index) if bug else index]

    def backward(g, table, index):
        return torch.zeros_like(table).index_put((index,), g, accumulate=True)

    return call(kernel(forward, backward), randn(9, 3), torch.tensor([1, 7, 3, 2]))


@error("layout-mismatch", "cotangents")
def second_cotangent_not_made_dense(bug):
    def forward(x):
        float32(x)
        return x * 2, x * 3

    op = kernel(forward, lambda a, b, x: a * 2 + read(b if bug else dense(b)) * 3)
    return call(op, randn(4, 8))


@warning("out-of-bounds-read", "dtypes")
def narrow_indices_read_as_wide(bug):
    def forward(x, shift):
        require(shift.shape == x.shape and x.dim() == 1)
        shift = dense(shift if bug else shift.long())
        return x + torch.from_numpy(at(shift.data_ptr(), len(x), np.int64).copy())

    return call(kernel(forward, lambda g, x, shift: g), randn(6), torch.arange(6))


@error("out-of-bounds-write", "sizes")
def last_store_unmasked(bug):
    def forward(x):
        float32(x)
        out, count = like(x), -(-x.numel() // 8) * 8 if bug else x.numel()
        flat(out, count)[:] = np.resize(x.numpy(force=True) * 2, count)
        return out

    return call(kernel(forward, lambda g, x: g * 2), randn(4, 8))


@error("out-of-bounds-write", "sizes")
def workspace_sized_by_rounding_down(bug):
    def backward(g, x):
        blocks = -(-len(x) // 4)
        partial = torch.zeros(max(len(x) // 4, 1) if bug else blocks)
        flat(partial, blocks)[:] = 1
        return g * 2

    return call(kernel(lambda x: x * 2, backward), randn(8, 3))


@error("out-of-bounds-read", "sizes")
def tail_masked_by_multiplying(bug):
    def forward(x):
        float32(x)
        x, padded = dense(x), -(-x.numel() // 8) * 8
        count = padded if bug else x.numel()
        return torch.tensor((flat(x, count) * (np.arange(count) < x.numel())).sum())

    return call(kernel(forward, lambda g, x: g.expand_as(x)), randn(16))


@error("unwritten-memory")
def accumulator_from_empty(bug):
    def forward(x, w):
        rows_and_weights(x, w)
        return x * w

    def backward(g, x, w):
        return g * w, (torch.empty_like(w) if bug else torch.zeros_like(w)).add_((g * x).sum(0))

    return call(kernel(forward, backward), randn(4, 8), randn(8))


@error("unwritten-memory", "sizes")
def empty_batch_returns_early(bug):
    def forward(x, w):
        rows_and_weights(x, w)
        return x * w

    def backward(g, x, w):
        return g * w, torch.empty_like(w) if bug and not len(x) else (g * x).sum(0)

    return call(kernel(forward, backward), randn(4, 8), randn(8))


@warning("unwritten-memory", "values")
def masked_row_never_written(bug):
    def forward(x, keep):
        require(x.shape == keep.shape and x.dim() == 2)
        out, rows = like(x) if bug else torch.zeros_like(x), keep.any(1)
        out[rows] = (x * keep)[rows]
        return out

    op = kernel(forward, lambda g, x, keep: g * keep)
    return call(op, randn(5, 5), torch.ones(5, 5, dtype=torch.bool).tril())


@warning("unwritten-memory", "sizes")
def rows_past_the_length_never_written(bug):
    def forward(x, lengths):
        require(x.dim() == 2 and lengths.shape == x.shape[:1])
        return x * (torch.arange(x.shape[1]) < lengths[:, None])

    def backward(g, x, lengths):
        dx, live = like(x) if bug else torch.zeros_like(x), forward(torch.ones_like(x), lengths) > 0
        dx[live] = g[live]
        return dx

    return call(kernel(forward, backward), randn(3, 6), torch.tensor([6, 6, 6]))


@error("use-after-free")
def pointer_to_a_temporary(bug):
    def forward(x):
        float32(x)
        kept = dense(x)
        address = dense(x).data_ptr() if bug else kept.data_ptr()
        return torch.from_numpy(at(address, x.numel()) * 2).view(x.shape)

    return call(kernel(forward, lambda g, x: g * 2), randn(4, 8))


@error("memory-leak")
def result_kept_on_ctx(bug):
    def forward(ctx, x):
        out = x * 2
        ctx.out = out if bug else None
        return out

    return call(function(forward, lambda ctx, g: g * 2), randn(4, 8))
