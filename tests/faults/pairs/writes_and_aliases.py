"""Writes and aliases that forward does not declare."""

import numpy as np
import torch
from torch import Tensor, nn

from tests.faults.kit import (
    call,
    data,
    dense,
    error,
    float32,
    function,
    kernel,
    library_operator,
    like,
    nothing,
    operator,
    randn,
    require,
    warning,
)


@error("undeclared-mutation")
def one_ulp_written(bug):
    @operator(like)
    def double(x: Tensor) -> Tensor:
        float32(x)
        out = dense(x * 2)
        if bug:
            corner = x.numpy()[-1:, -1:]
            corner[:] = np.nextafter(corner, np.float32(np.inf))
        return out

    return call(double, data(4, 8))


@error("undeclared-mutation")
def parameter_clamped_through_data(bug):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(data(8))

        def forward(self, x):
            if bug:
                self.weight.data.numpy().clip(-1, 1, out=self.weight.data.numpy())
            return x * self.weight.clamp(-1, 1)

    return call(Layer(), randn(4, 8))


@error("undeclared-mutation")
def mark_dirty_left_out(bug):
    def forward(ctx, x):
        if bug:
            return x.mul_(2)
        ctx.mark_dirty(x)
        return x.mul_(2)

    return call(function(forward, lambda ctx, g: g * 2), randn(4, 8))


@error("undeclared-mutation", "dtypes")
def upcast_returns_the_input(bug):
    def forward(x):
        return x.to(torch.float32, copy=not bug).mul_(3).to(x.dtype).clone()

    return call(kernel(forward, lambda g, x: g * 3), randn(4, 8, dtype=torch.bfloat16))


@error("undeclared-mutation", "flags")
def written_behind_a_flag(bug):
    def centre(x, subtract=False):
        if subtract:
            x = x.sub_(1) if bug else x - 1
        return dense(x * 2)

    op = library_operator("(Tensor x, bool subtract=False) -> Tensor", centre, like)
    return call(op, data(4, 8))


@error("undeclared-mutation")
def second_list_is_written_too(bug):
    def step(params, grads):
        require(len(params) == len(grads))
        for p, g in zip(params, grads, strict=True):
            require(p.shape == g.shape)
        for p, g in zip(params, [g if bug else g.clone() for g in grads], strict=True):
            p.sub_(g.mul_(0.1))

    op = library_operator("(Tensor(a!)[] params, Tensor[] grads) -> ()", step, nothing)
    return call(op, [data(3), data(5)], [data(3), data(5)])


@error("undeclared-mutation")
def shape_changed_in_place(bug):
    def forward(ctx, x, scale):
        require(x.dim() == 2 and scale.shape == x.shape[:1] and not scale.requires_grad)
        column = scale.unsqueeze_(1) if bug else scale.unsqueeze(1)
        ctx.save_for_backward(column)
        return x * column

    op = function(forward, lambda ctx, g: (g * ctx.saved_tensors[0], None))
    return call(op, randn(4, 8), data(4))


@warning("undeclared-mutation", "values")
def padding_labels_zeroed_in_place(bug):
    def forward(logits, labels):
        require(logits.dim() == 2 and labels.shape == logits.shape[:1])
        keep = labels != -100
        safe = labels.masked_fill_(~keep, 0) if bug else labels * keep
        return logits.gather(1, safe[:, None].long())[:, 0] * keep

    def backward(g, logits, labels):
        keep = labels != -100
        index = (labels * keep)[:, None].long()
        return torch.zeros_like(logits).scatter(1, index, (g * keep)[:, None])

    return call(kernel(forward, backward), randn(4, 8), torch.tensor([1, 7, 3, 2]))


@warning("undeclared-mutation", "values")
def outliers_clamped_in_place(bug):
    def squash(x):
        return dense((x.clamp_(-20, 20) if bug else x.clamp(-20, 20)).sigmoid())

    return call(library_operator("(Tensor x) -> Tensor", squash, like), data(4, 8))


@warning("overdeclared-mutation")
def read_only_argument_declared_written(bug):
    @operator(nothing, ("out", "x") if bug else ("out",))
    def double(out: Tensor, x: Tensor) -> None:
        require(out.shape == x.shape)
        out.copy_(x * 2)

    return call(double, torch.zeros(4, 8), data(4, 8))


@error("undeclared-alias")
def view_from_a_functional_schema(bug):
    def flatten(x):
        return x.contiguous().view(-1) if bug else dense(x).view(-1)

    op = library_operator("(Tensor x) -> Tensor", flatten, lambda x: x.new_empty(x.numel()))
    return call(op, data(4, 8))


@error("undeclared-alias")
def alias_through_numpy(bug):
    def forward(x):
        float32(x)
        return torch.from_numpy(x.numpy(force=True)) if bug else x.clone()

    return call(kernel(forward, lambda g, x: g), randn(4, 8))


@error("undeclared-alias")
def two_results_in_one_buffer(bug):
    def twice(x):
        out = dense(x * 2)
        return out, out if bug else out.clone()

    op = library_operator("(Tensor x) -> (Tensor, Tensor)", twice, lambda x: (like(x), like(x)))
    return call(op, data(4, 8))


@warning("undeclared-alias", "scalars")
def shortcut_returns_the_input(bug):
    @operator(like)
    def scale(x: Tensor, factor: float) -> Tensor:
        return x if bug and factor == 1 else dense(x * factor)

    return call(scale, data(4, 8), 0.5)


@warning("undeclared-alias", "scalars")
def no_padding_returns_the_input(bug):
    def pad(x, count):
        require(x.dim() == 2 and count >= 0)
        return x if bug and not count else dense(nn.functional.pad(x, (0, count)))

    def fake(x, count):
        return x.new_empty(x.shape[0], x.shape[1] + count)

    return call(library_operator("(Tensor x, int count) -> Tensor", pad, fake), data(4, 8), 3)


@error("undeclared-alias", "dtypes")
def cast_returns_the_input(bug):
    def cast(x):
        return x.contiguous().to(torch.bfloat16, copy=not bug)

    def fake(x):
        return x.new_empty(x.shape, dtype=torch.bfloat16)

    return call(library_operator("(Tensor x) -> Tensor", cast, fake), data(4, 8))


@error("undeclared-alias", "sizes")
def transpose_of_one_row_is_not_copied(bug):
    def transpose(x):
        require(x.dim() == 2 and x.is_contiguous())
        return x.t().contiguous() if bug else dense(x.t())

    op = library_operator("(Tensor x) -> Tensor", transpose, lambda x: x.new_empty(x.shape[::-1]))
    return call(op, data(4, 8))


@error("same-tensor-twice", "twice")
def gradients_keyed_by_address(bug):
    def forward(a, b):
        require(a.shape == b.shape)
        return a * b.sin()

    def backward(g, a, b):
        if bug and a.data_ptr() == b.data_ptr():
            return g * b.sin(), None
        return g * b.sin(), g * a * b.cos()

    return call(kernel(forward, backward), randn(4, 8), randn(4, 8))


@warning("same-tensor-twice", "twice")
def output_cleared_before_the_input_is_read(bug):
    @operator(nothing, ("out",))
    def shift(out: Tensor, x: Tensor) -> None:
        require(out.shape == x.shape)
        x = x if bug else x.clone()
        out.zero_().add_(x)

    return call(shift, torch.empty(4, 8).zero_(), data(4, 8))
