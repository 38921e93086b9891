"""Eager autograd as the reference, and kernels that bypass the dispatcher."""

import ctypes
import math

import torch
from torch import nn

from opvet._hooks import tree


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def names(ops):
    return [op.name.removeprefix("aten::") for op in ops]


def upstream(value):
    """All the ops that a value comes from."""
    found, pending = set(), [value]
    while pending:
        if (op := pending.pop().producer) is not None and op not in found:
            found.add(op)
            pending += op.inputs
    return found


def assert_matches_eager(graph, fn, *args, seeds=None, **kwargs):
    torch.manual_seed(1)
    outputs, gradients = graph(*args, **kwargs)
    state_after = torch.get_rng_state()
    torch.manual_seed(1)
    results = list(tree.tensors_in(fn(*args, **kwargs), "result").values())
    inputs = list(tree.tensors_in((args, kwargs), "args").values())
    if isinstance(fn, nn.Module):
        inputs += [*fn.parameters(), *fn.buffers()]
    seeds = seeds or [torch.ones_like(result) for result in results]
    live = [pair for pair in zip(results, seeds, strict=True) if pair[0].requires_grad]
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    ends, cotangents = zip(*live, strict=True)
    found = iter(torch.autograd.grad(ends, wanted, cotangents, allow_unused=True))
    torch.testing.assert_close(outputs, results)
    torch.testing.assert_close(
        gradients, [next(found) if t.requires_grad else None for t in inputs]
    )
    assert torch.equal(state_after, torch.get_rng_state())


def by_data_ptr(tensor):
    """As Triton and ctypes launches get an address."""
    return tensor.data_ptr()


def by_storage(tensor):
    """As a pybind11 kernel does: through the storage in C++, and no method of torch.Tensor."""
    return tensor.untyped_storage().data_ptr() + tensor.storage_offset() * tensor.element_size()


def launch(formula, out, *inputs, address=by_data_ptr):
    """An elementwise kernel on contiguous float32."""
    assert all(tensor.is_contiguous() for tensor in (out, *inputs))
    array = ctypes.c_float * out.numel()
    target, *sources = (array.from_address(address(tensor)) for tensor in (out, *inputs))
    target[:] = [formula(*elements) for elements in zip(*sources, strict=True)]
    return out


def raw_sin(address=by_data_ptr, allocate=torch.empty_like):
    class Sin(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            x = x.contiguous()
            ctx.save_for_backward(x)
            return launch(math.sin, allocate(x), x, address=address)

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            grad = grad.contiguous()
            return launch(lambda g, v: g * math.cos(v), allocate(x), grad, x, address=address)

    return Sin
