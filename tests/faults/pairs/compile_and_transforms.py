"""Fake kernels, traced graphs, and the rules for torch.func."""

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
    operator,
    randn,
    require,
    warning,
)


def no_forward_mode():
    if torch.autograd.forward_ad._current_level >= 0:
        raise NotImplementedError("forward mode")


@error("fake-mismatch", "sizes")
def fake_is_right_for_squares(bug):
    @operator(lambda x: x.new_empty(x.shape if bug else x.shape[::-1]))
    def transpose(x: Tensor) -> Tensor:
        return dense(x.t())

    return call(transpose, data(6, 6))


@error("fake-mismatch", "dtypes")
def fake_statistic_follows_the_input_dtype(bug):
    @operator(lambda x: x.new_empty(x.shape[:-1], dtype=x.dtype if bug else torch.float32))
    def total(x: Tensor) -> Tensor:
        return dense(x.float().sum(-1))

    return call(total, data(4, 8))


@error("fake-mismatch", "flags")
def fake_ignores_keepdim(bug):
    @operator(lambda x, keepdim=False: x.new_empty([*x.shape[:-1], *[1] * (keepdim and not bug)]))
    def total(x: Tensor, keepdim: bool = False) -> Tensor:
        return dense(x.sum(-1, keepdim=keepdim))

    return call(total, data(4, 8))


@warning("fake-mismatch", "values")
def fake_assumes_every_element_is_selected(bug):
    def fake(x, keep):
        return x.new_empty(x.numel() if bug else torch.library.get_ctx().new_dynamic_size())

    @operator(fake)
    def select(x: Tensor, keep: Tensor) -> Tensor:
        require(x.shape == keep.shape)
        return dense(x[keep])

    return call(select, data(8), torch.ones(8, dtype=torch.bool))


@warning("fake-mismatch", "sizes")
def fake_assumes_a_matrix(bug):
    @operator(lambda x: x.new_empty(x.shape[:1] if bug else x.shape[:-1]))
    def total(x: Tensor) -> Tensor:
        return dense(x.sum(-1))

    return call(total, data(4, 8))


@warning("missing-fake")
def no_fake_kernel(bug):
    @operator(None if bug else like)
    def double(x: Tensor) -> Tensor:
        return dense(x * 2)

    return call(double, data(4, 8))


@warning("trace-failure")
def backward_reads_a_value(bug):
    @operator(like)
    def scale(x: Tensor, factor: Tensor) -> Tensor:
        no_forward_mode()
        require(factor.dim() == 0 and not factor.is_floating_point())
        return dense(x * factor)

    def backward(ctx, g):
        (factor,) = ctx.saved_tensors
        return g * (factor.numpy().item() if bug else factor), None

    scale.register_autograd(
        backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1])
    )
    return call(scale, randn(4, 8), torch.tensor(3))


@error("trace-mismatch")
def backward_takes_another_path_when_traced(bug):
    @operator(like)
    def double(x: Tensor) -> Tensor:
        no_forward_mode()
        return dense(x * 2)

    double.register_autograd(lambda ctx, g: g if bug and type(g) is not Tensor else g * 2)
    return call(double, randn(4, 8))


def sine(**methods):
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    def backward(ctx, g):
        return g * ctx.saved_tensors[0].cos()

    return function(lambda x: x.sin(), backward, once=False, setup_context=setup_context, **methods)


@error("transform-mismatch")
def jvp_is_another_derivative(bug):
    def jvp(ctx, t):
        return t * (ctx.saved_tensors[0].sin() if bug else ctx.saved_tensors[0].cos())

    return call(sine(jvp=jvp), randn(4, 8))


@error("transform-mismatch")
def vmap_rule_assumes_the_batch_is_first(bug):
    def vmap(info, in_dims, x):
        return x.sin(), 0 if bug else in_dims[0]

    return call(sine(vmap=vmap), randn(4, 8))


@warning("dropped-derivative")
def opaque_backward_is_not_marked(bug):
    def forward(x):
        float32(x)
        return x.sin()

    def backward(g, x):
        return torch.from_numpy((g * x.cos()).numpy(force=True))

    return call(kernel(forward, backward, once=not bug), randn(4, 8))
