"""Symbolic sizes, and torch.cond."""

import re

import pytest
import torch
from torch import nn

import opvet
from tests.graph.helpers import assert_matches_eager, leaf, names, upstream


def test_a_run_at_other_sizes_does_not_call_the_function():
    calls = []

    def fn(x, w):
        calls.append(None)
        return (x @ w).flatten().mean() / x.shape[0] + torch.arange(w.shape[1]) * x.shape[1] ** -0.5

    # Equal sizes in the example must not tie the dimensions together.
    graph = opvet.backward_graph(fn, (leaf(4, 4), leaf(4, 4)), dynamic=True)
    calls.clear()

    assert graph.gradients[1].shape == (4, 4)
    assert "w: float32[s1, s2]" in str(graph)
    for m, k, n in [(2, 3, 5), (9, 2, 2)]:
        assert_matches_eager(graph, fn, leaf(m, k), leaf(k, n))
    assert len(calls) == 2  # Those of the reference.


def test_a_convolutional_network():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2))
    graph = opvet.backward_graph(model, (leaf(2, 2, 8, 8),), dynamic=True)
    assert_matches_eager(graph, model, leaf(3, 2, 10, 12))


def test_a_size_that_depends_on_data_may_change():
    def fn(x):
        return x[x > 0].square().mean()

    graph = opvet.backward_graph(
        fn, (torch.tensor([1.0, -1, 2], requires_grad=True),), dynamic=True
    )
    assert_matches_eager(graph, fn, leaf(20))
    with pytest.raises(ValueError, match=r"aten::index.*shape\[0\] is 1\. Broadcasting"):
        graph(torch.tensor([1.0, -1, -2]))


@pytest.mark.parametrize(
    ("fn", "traced", "run", "message"),
    [
        (torch.mul, [(3,), (3,)], [(4,), (5,)], "args[0].shape[0] is 4 and args[1].shape[0] is 5"),
        (torch.sin, [(3,)], [(3, 3)], "has shape [3, 3], not [3]"),
        (lambda x: x / len(x), [(3,)], [(4,)], "only if x.shape[0] == 3, but x.shape[0] is 4"),
        (lambda x: x if x.shape[0] > 4 else -x, [(3,)], [(5,)], "only if x.shape[0] <= 4"),
        (lambda x: x.view(2, -1), [(6,)], [(7,)], "x.shape[0] is 7"),
    ],
)
def test_sizes_that_the_trace_does_not_cover(fn, traced, run, message):
    graph = opvet.backward_graph(fn, [leaf(*shape) for shape in traced], dynamic=True)
    with pytest.raises(ValueError, match=re.escape(message)):
        graph(*(leaf(*shape) for shape in run))


@pytest.mark.parametrize(
    ("traced", "run"),
    [
        ([(3, 2), (3, 2)], [(4, 2), (1, 2)]),
        ([(3, 2), (3, 2)], [(1, 1), (1, 1)]),
        ([(3, 2), (3, 2)], [(0, 5), (0, 5)]),
        ([(1, 2), (1, 2)], [(4, 3), (4, 3)]),
    ],
)
def test_sizes_0_and_1_get_the_ops_that_they_need(traced, run):
    def fn(x, w):
        return (x * w).squeeze().sin()

    graph = opvet.backward_graph(fn, [leaf(*shape) for shape in traced], dynamic=True)
    assert_matches_eager(graph, fn, *(leaf(*shape) for shape in run))


def test_size_1_keeps_what_was_frozen_and_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        graph = opvet.backward_graph(torch.mm, (leaf(2, 3), leaf(3, 4)), None, [1], dynamic=True)
    (output,), (of_x, of_w) = graph(torch.ones(1, 3), leaf(3, 4))
    assert (output.dtype, of_x.shape, of_w) == (torch.bfloat16, (1, 3), None)


def test_a_given_seed_must_fit_the_new_size():
    graph = opvet.backward_graph(torch.sin, (leaf(3),), grad_outputs=[torch.ones(3)], dynamic=True)
    message = "grad_outputs[0] has shape [3], but result 0 has shape [5]"
    with pytest.raises(ValueError, match=re.escape(message)):
        graph(leaf(5))


def test_a_function_that_needs_plain_sizes_is_refused():
    def fn(x):
        if type(x.shape[0]) is not int:
            raise TypeError("no int")
        return x

    with pytest.raises(RuntimeError, match="not with symbolic sizes: TypeError: no int"):
        opvet.backward_graph(fn, (leaf(3),), dynamic=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_cond_holds_both_branches_and_differentiates_the_one_taken(dynamic):
    def fn(x, w):
        early = w.exp()
        return torch.cond(x.sum() > 0, lambda a: a.tanh() * early, lambda a: a.sigmoid(), (x,))

    graph = opvet.backward_graph(fn, (leaf(3), leaf(3)), dynamic=dynamic)

    cond = graph.outputs[0].producer
    assert cond.name == "higher_order::cond"
    assert [names(branch) for branch in cond.branches] == [["tanh", "mul"], ["sigmoid"]]
    assert {"tanh_backward", "sigmoid_backward"} <= set(names(graph.backward))
    assert {"tanh_backward", "sigmoid_backward"} <= set(names(upstream(graph.gradients[0])))
    assert "    true\n      %3" in str(graph)
    assert graph.to_dot().count("subgraph cluster_false") == 2
    size = 5 if dynamic else 3
    x, w = torch.rand(size, requires_grad=True), leaf(size)
    assert_matches_eager(graph, lambda x, w: x.tanh() * w.exp(), x, w)
    assert_matches_eager(graph, lambda x, w: x.sigmoid() + 0 * w, -x, w)


def test_nested_conds_and_a_branch_that_would_raise_on_the_example():
    def fn(x, index):
        def pick(x, index):
            return torch.cond(x.sum() > 0, lambda: x[index] * 2, lambda: x[index] * 3)

        return torch.cond(index[0] < 3, pick, lambda x, _: x[:1].sin(), (x, index))

    x = torch.rand(3, requires_grad=True)
    graph = opvet.backward_graph(fn, (x, torch.tensor([7])))

    assert_matches_eager(graph, lambda x, index: x[index] * 2, x, torch.tensor([1]))
    assert_matches_eager(graph, lambda x, index: x[index] * 3, -x, torch.tensor([2]))
    assert_matches_eager(graph, lambda x, _: x[:1].sin(), x, torch.tensor([5]))


def test_another_higher_order_operator_is_refused():
    def fn(x):
        return torch.ops.higher_order.while_loop(
            lambda a: a.sum() < 9, lambda a: (a + 1,), (x,), ()
        )

    with pytest.raises(RuntimeError, match=r"calls while_loop\. .* only torch\.cond"):
        opvet.backward_graph(fn, (torch.zeros(3),))
