"""Kernels that bypass the dispatcher are one op each way, or are refused. None is dropped."""

import concurrent.futures
import ctypes
import math

import pytest
import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import opvet
from opvet._hooks import functions
from tests.graph.helpers import (
    assert_matches_eager,
    by_data_ptr,
    by_storage,
    launch,
    leaf,
    names,
    raw_sin,
    upstream,
)

both_ways = pytest.mark.parametrize("dynamic", [False, True])
any_address = pytest.mark.parametrize("address", [by_data_ptr, by_storage])


def in_another_thread(fn, *args):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(fn, *args).result()


def opaque(graph):
    return [op.name for op in graph.forward + graph.backward if op.opaque]


@both_ways
@any_address
@pytest.mark.parametrize("allocate", [torch.empty_like, torch.zeros_like, torch.clone])
def test_one_op_in_each_direction(dynamic, address, allocate):
    sin = raw_sin(address, allocate).apply

    def fn(x):
        return sin(x * 2).exp()

    # On zeros, the forward kernel changes no byte of its zeroed or cloned result.
    graph = opvet.backward_graph(fn, (torch.zeros(2, 3, requires_grad=True),), dynamic=dynamic)

    assert names(graph.forward) == ["mul", "Sin.forward", "exp"]
    assert names(graph.backward) == ["ones_like", "mul", "Sin.backward", "mul"]
    assert opaque(graph) == ["Sin.forward", "Sin.backward"]
    assert upstream(graph.gradients[0]) == {*graph.forward, *graph.backward}
    assert graph.forward[0].outputs[0] in graph.saved
    assert_matches_eager(graph, fn, leaf(4, 5) if dynamic else leaf(2, 3))


@pytest.mark.parametrize(
    "square",
    [
        lambda x: torch.tensor([value * value for value in x.tolist()]),
        lambda x: torch.tensor([value.item() ** 2 for value in x]),
        lambda x: in_another_thread(torch.square, x.detach()),
    ],
)
def test_either_method_makes_both_opaque(square):
    class InForward(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return square(x)

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    class InBackward(Function):
        @staticmethod
        def forward(x):
            return x**3 / 3

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def vjp(ctx, grad):
            return grad * square(ctx.saved_tensors[0])

    for cls in (InForward, InBackward):
        graph = opvet.backward_graph(cls, (leaf(3),))
        assert opaque(graph) == [f"{cls.__name__}.forward", f"{cls.__name__}.backward"]
        assert len(graph.forward) == 1
        assert_matches_eager(graph, cls.apply, leaf(3))


@both_ways
def test_numpy_and_what_it_leaves_on_ctx(dynamic):
    numpy = pytest.importorskip("numpy")

    class Exp(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.array = numpy.exp(x.detach().numpy())
            return torch.from_numpy(ctx.array.copy())

        @staticmethod
        def backward(ctx, grad):
            return grad * torch.from_numpy(ctx.array)

    graph = opvet.backward_graph(Exp, (leaf(3),), dynamic=dynamic)
    assert_matches_eager(graph, Exp.apply, leaf(5 if dynamic else 3))


@both_ways
def test_all_that_ctx_offers(dynamic):
    seen = []

    class Scale(Function):
        @staticmethod
        def forward(ctx, x, weight, shape, factor):
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(x.clone() if weight.requires_grad else None, weight)
            ctx.factor, ctx.ones = factor, torch.ones(shape)
            launch(lambda a, b: a * b * factor, x, x, weight)
            ctx.mark_dirty(x)
            ctx.mark_non_differentiable(sign := x.sign())
            return x, sign, x * 0, "label"

        @staticmethod
        @once_differentiable
        def backward(ctx, grad, _, unused, __):
            x, weight = ctx.saved_tensors
            seen.append((ctx.needs_input_grad, x is None, unused))
            grad = grad * ctx.factor * ctx.ones
            return grad * weight, None if x is None else grad * x, None, None

    def fn(x, weight):
        x = x + 1
        _, sign, _, label = Scale.apply(x, weight, x.shape, x.shape[0])
        return x * len(label), sign

    size = 5 if dynamic else 3
    for trains in (False, True):
        example = (leaf(3), leaf(3).requires_grad_(trains))
        graph = opvet.backward_graph(fn, example, dynamic=dynamic)
        seen.clear()
        assert graph.seeds[1] is None
        assert_matches_eager(graph, fn, leaf(size), leaf(size).requires_grad_(trains))
        assert seen == [((True, trains, False, False), not trains, None)] * 2


def test_only_the_innermost_function_is_opaque():
    sin = raw_sin(by_storage)

    class Outer(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return sin.apply(x).neg()

        @staticmethod
        def backward(ctx, grad):
            return -grad * ctx.saved_tensors[0].cos()

    graph = opvet.backward_graph(Outer, (leaf(3),))
    assert names(graph.forward) == ["Sin.forward", "neg"]
    assert_matches_eager(graph, Outer.apply, leaf(3))


@both_ways
def test_under_checkpointing_with_a_kernel_that_draws(dynamic):
    class Noisy(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(noise := torch.rand_like(x))
            return launch(lambda a, b: a * b, torch.empty_like(x), x, noise)

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    def fn(x):
        return checkpoint(lambda a: Noisy.apply(a.sin()).exp(), x, use_reentrant=False)

    graph = opvet.backward_graph(fn, (leaf(3),), dynamic=dynamic)
    assert opaque(graph) == ["Noisy.forward", "Noisy.forward", "Noisy.backward"]
    assert_matches_eager(graph, fn, leaf(5 if dynamic else 3))


def test_the_kernel_sees_autocast_as_it_did():
    class Asks(Function):
        @staticmethod
        def forward(ctx, x):
            factor = 2 if torch.is_autocast_enabled("cpu") else 3
            return launch(lambda value: value * factor, torch.empty_like(x), x)

        @staticmethod
        def backward(ctx, grad):
            return grad

    fn = torch.autocast("cpu")(lambda x: Asks.apply(x))
    assert_matches_eager(opvet.backward_graph(fn, (leaf(3),)), fn, leaf(3))


@both_ways
def test_a_second_order_through_a_raw_forward(dynamic):
    class Exp(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := launch(math.exp, torch.empty_like(x), x))
            return y

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    def fn(x):
        (slope,) = torch.autograd.grad(Exp.apply(x).sum(), x, create_graph=True)
        return slope.square()

    graph = opvet.backward_graph(fn, (leaf(3),), dynamic=dynamic)
    assert_matches_eager(graph, fn, leaf(5 if dynamic else 3))


@both_ways
def test_a_custom_operator_whose_backward_launches_a_kernel(dynamic):
    @torch.library.custom_op(f"graph_opaque::sin_{dynamic}", mutates_args=())
    def sin(x: torch.Tensor, factor: float) -> torch.Tensor:
        return launch(lambda value: factor * math.sin(value), torch.empty_like(x), x)

    def setup_context(ctx, inputs, output):
        ctx.x, ctx.factor = inputs

    def backward(ctx, grad):
        slope = launch(math.cos, torch.empty_like(ctx.x), ctx.x)
        return grad * slope * ctx.factor, None

    sin.register_autograd(backward, setup_context=setup_context)
    graph = opvet.backward_graph(sin, (leaf(3), 2.0), dynamic=dynamic)

    assert names(graph.forward) == [f"graph_opaque::sin_{dynamic}"]
    assert opaque(graph) == [f"graph_opaque::sin_{dynamic}.backward"]
    assert_matches_eager(graph, sin, leaf(5 if dynamic else 3), 2.0)


def test_a_kernel_leaves_what_it_captures_as_it_was():
    calls = torch.zeros(1)

    class Counting(raw_sin()):
        @classmethod
        def forward(cls, ctx, x):
            launch(lambda count: count + 1, calls, calls)
            return super().forward(ctx, x)

    graph = opvet.backward_graph(Counting, (leaf(3),))
    assert calls.item() == 0
    assert opaque(graph) == ["Counting.forward", "Counting.backward"]


def test_tracing_while_the_function_hooks_listen():
    sin, heard = raw_sin(), []
    with functions.listening(heard.append):
        graph = opvet.backward_graph(sin, (leaf(3),))
        sin.apply(leaf(3))
    assert opaque(graph) == ["Sin.forward", "Sin.backward"]
    assert len(heard) == 1


def _first(x, address):
    return ctypes.c_float.from_address(address(x)).value


def _swallowing(x, address):
    try:
        launch(math.sin, x, x, address=address)
        return x + 1
    except RuntimeError:
        return x


def _in_a_hook(x, address):
    y = x * 2
    y.register_hook(lambda grad: launch(math.sin, grad.clone(), grad, address=address))
    return y * 3


@any_address
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, address: x * launch(math.sin, torch.empty_like(x), x, address=address),
        lambda x, address: launch(abs, y := x.exp(), y, address=address),  # It changes no byte.
        lambda x, address: x * _first(x.exp(), address),
        lambda x, address: raw_sin().apply(launch(abs, y := x + 1, y, address=address)),
        _swallowing,
        _in_a_hook,
    ],
)
def test_a_kernel_outside_a_function_is_refused(fn, address):
    with pytest.raises(RuntimeError, match=r"bypasses the dispatcher.*autograd\.Function"):
        opvet.backward_graph(fn, (leaf(3), address))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x * sum(x.tolist()), r"test_opaque.py:\d+ calls Tensor.tolist\(\)"),
        (lambda x: x * torch.from_dlpack(x.detach()), "calls Tensor.__dlpack__"),
        (lambda x: x * in_another_thread(torch.sin, x.detach()), "no operator made"),
    ],
)
def test_other_ways_around_the_dispatcher_are_refused(fn, message):
    with pytest.raises(RuntimeError, match=message):
        opvet.backward_graph(fn, (leaf(3),))


def test_printing_a_tensor_is_no_bypass():
    graph = opvet.backward_graph(lambda x: x.sin() if repr(x.detach()) else x, (leaf(3),))
    assert names(graph.forward) == ["sin"]


def test_a_tensor_smuggled_into_or_out_of_an_opaque_op_is_refused():
    box = {}

    class Smuggler(Function):
        @staticmethod
        def forward(ctx, x):
            box["out"] = x.exp()
            return launch(math.sin, torch.empty_like(x), box.get("in", x))

        @staticmethod
        def backward(ctx, grad):
            return grad

    with pytest.raises(RuntimeError, match=r"Smuggler\.forward made, and neither returned nor"):
        opvet.backward_graph(lambda x: Smuggler.apply(x) * box["out"], (leaf(3),))
    with pytest.raises(RuntimeError, match="none of its arguments"):
        opvet.backward_graph(lambda x: box.update({"in": x * 2}) or Smuggler.apply(x), (leaf(3),))


def test_a_kernel_that_returns_other_things_in_a_run_is_refused():
    class Fickle(Function):
        @staticmethod
        def forward(ctx, x):
            positive = sum(value > 0 for value in x.tolist())
            return (x * 2, positive) if positive else (x, 0)

        @staticmethod
        def backward(ctx, grad, _):
            return grad

    graph = opvet.backward_graph(Fickle, (torch.ones(2, requires_grad=True),))
    with pytest.raises(ValueError, match=r"took the value 2 .* now it is 1"):
        graph(torch.tensor([1.0, -1.0]))
    with pytest.raises(ValueError, match="returned or saved other tensors"):
        graph(-torch.ones(2))
