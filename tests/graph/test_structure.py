"""What the ops and values of a graph say."""

import copy

import pytest
import torch
from torch import nn

import opvet
from tests.graph.helpers import assert_matches_eager, leaf, names, upstream


def test_one_can_walk_from_a_gradient_to_the_seed():
    graph = opvet.backward_graph(lambda x: x.tanh().mean(), (leaf(2, 3),))

    assert names(graph.forward) == ["tanh", "mean"]
    path = [graph.gradients[0]]
    while path[-1] is not graph.seeds[0]:
        path.append(path[-1].producer.inputs[0])
    first, *between, last = names(value.producer for value in path)
    assert (first, sorted(between), last) == ("tanh_backward", ["div", "expand"], "ones_like")
    assert path[-1].producer.inputs == graph.outputs
    assert (path[0].shape, path[0].dtype) == ((2, 3), torch.float32)
    assert graph.inputs[0].producer is None
    (activation,) = graph.forward[0].outputs
    assert names(activation.users) == ["mean", "tanh_backward"]


def test_each_differentiable_result_is_seeded_with_ones():
    graph = opvet.backward_graph(lambda x: (x.sin(), x.argmax(), 3, {"a": x.sum()}), (leaf(3),))

    first, integer, last = graph.seeds
    assert integer is None
    assert names([first.producer, last.producer]) == ["ones_like"] * 2
    assert first.producer.inputs + last.producer.inputs == graph.outputs[::2]


def test_a_given_seed_is_used_as_it_is():
    x, seed = leaf(3), torch.randn(3)
    graph = opvet.backward_graph(torch.tanh, (x,), grad_outputs=[seed])

    assert names(graph.backward) == ["tanh_backward"]
    assert graph.backward[0].inputs[0] is graph.seeds[0]
    assert graph.seeds[0].producer is None
    assert_matches_eager(graph, torch.tanh, leaf(3), seeds=[seed])


def linear(x, weight, bias):
    return torch.addmm(bias, x, weight)


@pytest.mark.parametrize("no_grad", [[1], ["weight"], "weight", 1, {-2}])
def test_a_frozen_input_has_no_gradient_and_no_op(no_grad):
    args = (leaf(2, 3), leaf(3, 4), leaf(4))
    graph = opvet.backward_graph(linear, args, no_grad=no_grad)

    assert [gradient is None for gradient in graph.gradients] == [False, True, False]
    assert names(graph.backward).count("mm") == 1
    assert set(graph.backward) <= upstream(graph.gradients[0]) | upstream(graph.gradients[2])
    assert [value.name for value in graph.saved] == ["weight"]
    assert graph(*args)[1][1] is None
    assert args[1].requires_grad


def test_with_all_inputs_frozen_backward_is_empty():
    args = (leaf(2, 3), leaf(3, 4), leaf(4))
    graph = opvet.backward_graph(linear, args, no_grad=[0, 1, "bias"])

    assert (graph.backward, graph.saved, graph.gradients) == ([], [], [None] * 3)
    torch.testing.assert_close(graph(*args), ([linear(*args)], [None] * 3))


def test_a_captured_parameter_starts_no_backward():
    weight = leaf(3)
    graph = opvet.backward_graph(lambda x: x * weight, (leaf(3),), no_grad=[0])
    assert (graph.backward, graph.saved) == ([], [])


@pytest.mark.parametrize("by_flag", [False, True])
def test_an_op_upstream_of_all_that_requires_grad_is_not_differentiated(by_flag):
    a = torch.randn(3) if by_flag else leaf(3)
    graph = opvet.backward_graph(
        lambda a, b: (a.relu() * b).relu(), (a, leaf(3)), no_grad=() if by_flag else ["a"]
    )
    assert names(graph.forward).count("relu") == 2
    assert names(graph.backward).count("threshold_backward") == 1


def test_work_for_a_frozen_input_is_shown_if_it_really_runs():
    class Careless(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return grad @ weight.T, x.T @ grad

    graph = opvet.backward_graph(Careless, (leaf(2, 3), leaf(3, 4)), no_grad=["weight"])

    assert graph.gradients[1] is None
    products = [op for op in graph.backward if op.name == "aten::mm"]
    assert [op in upstream(graph.gradients[0]) for op in products] == [True, False]


def test_the_cotangents_of_a_split_are_concatenated():
    def fn(x):
        a, b = x.split(2)
        return a.sin(), b.cos()

    graph = opvet.backward_graph(fn, (leaf(4),))

    assert names(graph.forward) == ["split", "sin", "cos"]
    assert len(graph.forward[0].outputs) == 2
    cat = graph.gradients[0].producer
    assert (cat.name, len(cat.inputs)) == ("aten::cat", 2)
    assert_matches_eager(graph, fn, leaf(4))


@pytest.mark.parametrize("fn", [lambda x: x.sin() * x, lambda x: torch.cat([x, x]).exp()])
def test_the_gradients_of_two_uses_are_added_once(fn):
    graph = opvet.backward_graph(fn, (leaf(3),))

    assert [name for name in names(graph.backward) if name.startswith("add")] == ["add"]
    assert graph.gradients[0].producer.name == "aten::add"
    assert_matches_eager(graph, fn, leaf(3))


@pytest.mark.parametrize("dynamic", [False, True])
def test_reductions_and_division_by_a_scalar_tensor(dynamic):
    def fn(x, scale):
        return x.sum(0) / scale, x.mean(1, keepdim=True) / x.amax(), x.var(), x.max(1)

    graph = opvet.backward_graph(fn, (leaf(3, 4), leaf()), dynamic=dynamic)

    assert graph.gradients[1].shape == ()
    assert_matches_eager(graph, fn, leaf(5, 2) if dynamic else leaf(3, 4), leaf())


@pytest.mark.parametrize("dynamic", [False, True])
def test_tracing_noise_is_left_out(dynamic):
    def fn(x):
        values, _ = x.sort()
        return values.exp() * x.detach()[...] / x.size(0)

    graph = opvet.backward_graph(fn, (leaf(3),), dynamic=dynamic)

    assert names(graph.forward) == ["sort", "exp", "mul", "div"]
    assert graph.forward[2].inputs[1] is graph.inputs[0]
    assert "detach" not in names(graph.backward)


def test_values_go_by_identity():
    x = leaf(3)
    graph = opvet.backward_graph(lambda a, b: (a.sin(), a.sin(), b), (x, x))
    one, other, _ = graph.outputs

    assert one != other
    assert len(set(graph.inputs)) == 2
    both = {one} | {other, one}
    assert both == copy.copy(both) == {one, other}
    table = {one: 1}
    table.update({other: 2, graph.forward[0].outputs[0]: 3})
    assert (table.copy().pop(one), table.pop(other), len(table)) == (3, 2, 1)


def test_a_write_makes_a_new_value_also_of_the_base():
    def fn(x):
        out = torch.zeros(2, 3)
        out[0] = x.sin()
        return out.exp_()

    graph = opvet.backward_graph(fn, (leaf(3),))

    assert upstream(graph.outputs[0]) == set(graph.forward)
    assert_matches_eager(graph, fn, leaf(3))


@pytest.mark.parametrize("dynamic", [False, True])
def test_saved_counts_bytes_and_each_storage_once_and_whole(dynamic):
    def fn(x):
        hidden = x + 1
        return hidden[0].sin() + hidden[1].sin()

    graph = opvet.backward_graph(fn, (leaf(8, 4, dtype=torch.float64),), dynamic=dynamic)

    assert [(v.producer.name, v.nbytes) for v in graph.saved] == [("aten::select", 32)] * 2
    assert graph.saved_bytes == 8 * 4 * 8


def test_saved_includes_what_backward_never_reads():
    class Hoarder(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.exp())
            ctx.spare = x.cos()
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    graph = opvet.backward_graph(Hoarder.apply, (leaf(3),))
    assert names(value.producer for value in graph.saved) == ["exp", "cos"]


def test_checkpointing_saves_the_input_alone():
    def fn(x):
        return torch.utils.checkpoint.checkpoint(lambda a: a.sin().exp(), x, use_reentrant=False)

    graph = opvet.backward_graph(fn, (leaf(3),))
    assert graph.saved == graph.inputs
    assert "sin" in names(graph.backward)


def test_a_module_has_its_parameters_for_inputs_and_submodules_freeze():
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
    graph = opvet.backward_graph(model, (torch.randn(5, 3),), no_grad=["0", "2.bias"])

    found = {v.name: g is not None for v, g in zip(graph.inputs, graph.gradients, strict=True)}
    assert list(found) == ["input", "0.weight", "0.bias", "2.weight", "2.bias"]
    assert [name for name in found if found[name]] == ["2.weight"]
    assert "threshold_backward" not in names(graph.backward)


def test_nested_arguments_are_named_and_freeze_in_part_or_whole():
    def fn(pair, scale, *, extra):
        return pair[0] * pair[1] * scale * extra["w"]

    call = (fn, ([leaf(3), leaf(3)], 2.0), {"extra": {"w": leaf(3)}})
    graph = opvet.backward_graph(*call, no_grad=["pair[1]", "extra", "scale"])

    assert [value.name for value in graph.inputs] == ["pair[0]", "pair[1]", "extra['w']"]
    assert [gradient is None for gradient in graph.gradients] == [False, True, True]


def test_a_custom_operator_is_one_op():
    @torch.library.custom_op("graph_structure::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return torch.tensor([value**3 for value in x.tolist()])

    cube.register_autograd(
        lambda ctx, grad: 3 * grad * ctx.saved_tensors[0] ** 2,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    for dynamic in (False, True):  # It has no fake kernel.
        graph = opvet.backward_graph(cube, (leaf(3),), dynamic=dynamic)
        assert [(op.name, op.opaque) for op in graph.forward] == [("graph_structure::cube", False)]
        assert_matches_eager(graph, cube, leaf(6 if dynamic else 3))


def test_a_long_chain_needs_no_recursion():
    def fn(x):
        for _ in range(1250):
            x = x.tanh()
        return x

    graph = opvet.backward_graph(fn, (leaf(2),))

    assert len(upstream(graph.gradients[0])) == 2501
    assert graph.to_dot().count("aten::tanh_backward") == str(graph).count("_backward") == 1250
    assert_matches_eager(graph, fn, leaf(2))
