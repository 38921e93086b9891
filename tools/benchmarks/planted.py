"""Sound operators of a few thousand elements, and faults to plant in their backward."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Operator = Callable[[Tensor], Tensor]
Fault = Callable[[Tensor], Tensor]

SIDE = 64


def operators(dtype: torch.dtype) -> dict[str, Operator]:
    """Functions of one square matrix. Those from relu on have kinks."""
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    other, vector, kernel = randn(SIDE, SIDE), randn(SIDE), randn(4, 4, 3, 3) / 6
    weight = other / SIDE**0.5
    index = torch.randperm(SIDE, generator=generator)
    future = torch.ones(SIDE, SIDE, dtype=torch.bool).triu(1)

    def image(x: Tensor) -> Tensor:
        return x.reshape(1, 4, 32, -1)

    def heads(x: Tensor) -> Tensor:
        return x.reshape(1, 4, -1, 16)

    return {
        "sin": torch.sin,
        "exp": torch.exp,
        "tanh": torch.tanh,
        "sigmoid": torch.sigmoid,
        "erf": torch.erf,
        "square": torch.square,
        "gelu": F.gelu,
        "silu": F.silu,
        "softplus": F.softplus,
        "mish": F.mish,
        "glu": F.glu,
        "mul": lambda x: x * other,
        "swiglu": lambda x: F.silu(x) * other,
        "rotary": lambda x: x * other.cos() + x.roll(SIDE // 2, -1) * other.sin(),
        "linear": lambda x: F.linear(x, weight, vector),
        "linear weight": lambda w: F.linear(weight, w),
        "gram": lambda x: x @ x.T,
        "conv2d": lambda x: F.conv2d(image(x), kernel, padding=1),
        "avg_pool2d": lambda x: F.avg_pool2d(image(x), 2),
        "interpolate": lambda x: F.interpolate(image(x), scale_factor=2, mode="bilinear"),
        "softmax": lambda x: x.softmax(-1),
        "causal softmax": lambda x: x.masked_fill(future, -torch.inf).softmax(-1),
        "log_softmax": lambda x: x.log_softmax(-1),
        "logsumexp": lambda x: x.logsumexp(-1),
        "layer_norm": lambda x: F.layer_norm(x, (SIDE,), vector),
        "rms_norm": lambda x: F.rms_norm(x, (SIDE,), vector),
        "group_norm": lambda x: F.group_norm(image(x), 2),
        "normalize": F.normalize,
        "attention": lambda x: F.scaled_dot_product_attention(
            heads(x), heads(other), heads(weight)
        ),
        "row sum": lambda x: x.sum(-1),
        "variance": lambda x: x.var(-1),
        "cumsum": lambda x: x.cumsum(-1),
        "embedding": lambda x: F.embedding(index, x),
        "cross_entropy": lambda x: F.cross_entropy(x, index, reduction="none"),
        "mse_loss": lambda x: F.mse_loss(x, other),
        "relu": torch.relu,
        "leaky_relu": F.leaky_relu,
        "abs": torch.abs,
        "hardswish": F.hardswish,
        "max_pool2d": lambda x: F.max_pool2d(image(x), 2),
    }


def example(dtype: torch.dtype, seed: int) -> Tensor:
    values = torch.randn(SIDE, SIDE, generator=torch.Generator().manual_seed(seed + 1))
    return values.to(dtype).requires_grad_()


FAULTS: dict[str, Fault] = {
    "2% scale": lambda g: g * 1.02,
    "last row lost": lambda g: torch.cat([g[:-1], torch.zeros_like(g[-1:])]),
    "15% leak": lambda g: g + 0.15 * g.roll(1, -1),
}


def planted(operator: Operator, fault: Fault) -> Operator:
    """The same forward, with `fault` applied to the gradient that leaves its backward."""

    class Spoil(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return x.clone()

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> Tensor:
            return fault(gradient)

    return lambda x: operator(Spoil.apply(x))
