"""Functions in both styles, and ways to look at their records."""

import contextlib

import torch
from torch.autograd import Function

from opvet._hooks.functions import listening


class Square(Function):
    @staticmethod
    def forward(ctx, x, scale=1.0, write=False):
        if write:
            x.data.add_(1)
        ctx.save_for_backward(x)
        ctx.scale = scale
        return x * x * scale

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 2 * ctx.scale * x * grad, None, None


class Cube(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, write=False):
        if write:
            x.add_(1)
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad, None


@contextlib.contextmanager
def heard():
    calls = []
    with listening(calls.append):
        yield calls


def kinds(calls):
    return [f"{call.name}.{call.kind}" for call in calls]


def hidden_writes(calls):
    return [w.argument for call in calls for w in call.effects.writes if not w.declared]


def activation():
    return torch.arange(1.0, 5.0, requires_grad=True).clone()
