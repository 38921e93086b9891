"""Bad arguments to backward_graph, and runs that a trace does not cover."""

import re

import pytest
import torch
from torch import nn

import opvet
from tests.graph.helpers import assert_matches_eager, leaf


def pair(x, k=2.0):
    return x.sum(0), x * k


def refused(kind, message):
    return pytest.raises(kind, match=re.escape(message))


@pytest.mark.parametrize("shape", [[3], [1, 3], [], [2, 1], [1, 2, 3], [3, 2]])
def test_a_seed_of_the_wrong_shape_is_refused_even_if_it_would_broadcast(shape):
    message = f"grad_outputs[1] has shape {shape}, but result 1 has shape [2, 3]"
    with refused(ValueError, message):
        opvet.backward_graph(pair, (leaf(2, 3),), grad_outputs=[None, torch.ones(shape)])


def test_a_seed_is_held_to_its_shape_with_nothing_to_differentiate():
    with refused(ValueError, "grad_outputs[0] has shape [], but result 0 has shape [3]"):
        opvet.backward_graph(torch.sin, (torch.ones(3),), grad_outputs=torch.ones(()))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"grad_outputs": [torch.ones(3)]}, ValueError, "that is returned: 2, not 1"),
        ({"grad_outputs": []}, ValueError, "that is returned: 2, not 0"),
        ({"grad_outputs": [None] * 3}, ValueError, "that is returned: 2, not 3"),
        ({"grad_outputs": [None, 1.0]}, TypeError, "grad_outputs[1] must be a tensor or None"),
        ({"grad_outputs": 1.0}, TypeError, "grad_outputs must be a tuple"),
        ({"no_grad": [1]}, ValueError, "no position 1 among 1 arguments"),
        ({"no_grad": ["xx"]}, ValueError, "unknown input 'xx'. Did you mean 'x'?"),
        ({"no_grad": [True]}, TypeError, "positions and names, not bool"),
        ({"no_grad": torch.ones(3)}, TypeError, "positions and names, not Tensor"),
        ({"dynamic": "no"}, TypeError, "dynamic must be True or False"),
        ({"args": torch.ones(3)}, TypeError, "args must be a tuple, as in (x,), not Tensor"),
        ({"kwargs": [1]}, TypeError, "kwargs must be a dict"),
        ({"fn": 3}, TypeError, "fn must be a callable"),
    ],
)
def test_bad_arguments(options, kind, message):
    with refused(kind, message):
        opvet.backward_graph(**{"fn": pair, "args": (leaf(2, 3),), **options})


def test_the_error_of_the_function_comes_through():
    with refused(RuntimeError, "shapes cannot be multiplied"):
        opvet.backward_graph(torch.mm, (leaf(2, 3), leaf(2, 3)))


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((torch.ones(4, 3), 2.0), {}, "`x` has shape [4, 3], not [2, 3]. Trace with dynamic=True"),
        ((torch.ones(1, 3), 2.0), {}, "`x` has shape [1, 3], not [2, 3]"),
        ((torch.ones(6), 2.0), {}, "`x` has shape [6], not [2, 3]"),
        (
            (torch.ones(2, 3).double(), 2.0),
            {},
            "`x` is torch.float64 on cpu, but was torch.float32",
        ),
        ((torch.ones(2, 3, device="meta"), 2.0), {}, "`x` is"),
        ((torch.ones(2, 3).to_sparse(), 2.0), {}, "layout torch.sparse_coo, but was a plain"),
        ((torch.ones(2, 3), 3.0), {}, "`k` is 3.0, but was 2.0 in the trace"),
        ((torch.ones(2, 3), 2), {}, "`k` is 2, but was 2.0 in the trace"),
        ((torch.ones(2, 3), torch.tensor(2.0)), {}, "`k` is a plain tensor, but was 2.0"),
        ((None, 2.0), {}, "`x` is None, but was a plain tensor"),
        (([torch.ones(2, 3)], 2.0), {}, "`x` is missing"),
        ((torch.ones(2, 3), 2.0), {"other": 1}, "`other` was not in the trace"),
        ((torch.ones(2, 3), 2.0), {"grad_outputs": [torch.ones(3), None]}, "[0] was not given"),
    ],
)
def test_a_run_that_the_trace_does_not_cover(args, kwargs, message):
    graph = opvet.backward_graph(pair, (leaf(2, 3), 2.0))
    with refused(ValueError, message):
        graph(*args, **kwargs)


def test_a_run_with_too_few_arguments():
    with refused(TypeError, "as were traced: 2, not 1"):
        opvet.backward_graph(pair, (leaf(2, 3), 2.0))(leaf(2, 3))


def test_a_dict_in_another_order_is_refused():
    graph = opvet.backward_graph(lambda d: torch.sub(*d.values()), ({"a": leaf(), "b": leaf()},))
    with refused(ValueError, "the arguments hold"):
        graph({"b": leaf(), "a": leaf()})


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_python_branch_on_data_holds_only_while_it_goes_the_same_way(dynamic):
    def fn(x):
        return x.sin() if x.sum() > 0 else x.cos()

    graph = opvet.backward_graph(fn, (torch.ones(3, requires_grad=True),), dynamic=dynamic)

    assert_matches_eager(graph, fn, torch.rand(3, requires_grad=True))
    with pytest.raises(ValueError, match=r"test_arguments.py:\d+ took the value True .* False"):
        graph(-torch.ones(3))


@pytest.mark.parametrize("dynamic", [False, True])
def test_lengths_read_from_a_tensor_are_verified(dynamic):
    def fn(x, lengths):
        return [part.sum() ** 2 for part in x.split(lengths.tolist())]

    graph = opvet.backward_graph(fn, (leaf(5), torch.tensor([2, 3])), dynamic=dynamic)

    assert_matches_eager(graph, fn, leaf(5), torch.tensor([2, 3]))
    with refused(
        ValueError, "took the value [2, 3] from a tensor into Python, and now it is [3, 2]"
    ):
        graph(leaf(5), torch.tensor([3, 2]))


def test_a_size_that_depends_on_data_is_verified():
    graph = opvet.backward_graph(lambda x: x[x > 0].mean(), (torch.ones(3, requires_grad=True),))
    with refused(ValueError, "a result of aten::index has shape [2], not [3]"):
        graph(torch.tensor([1.0, -1.0, 1.0]))


def test_a_module_in_another_mode_is_refused():
    model = nn.Sequential(nn.Dropout())
    graph = opvet.backward_graph(model, (leaf(3),))
    model.eval()
    with refused(ValueError, "was in training mode in the trace"):
        graph(leaf(3))


def test_inputs_that_are_written_must_share_memory_as_they_did():
    graph = opvet.backward_graph(lambda a, b: b.sin() + a.mul_(2), (leaf(3), leaf(3)))
    x = leaf(3)
    with refused(ValueError, "other ones share memory than in the trace"):
        graph(x, x)


def test_an_expanded_example_does_not_cover_a_dense_tensor():
    graph = opvet.backward_graph(torch.sin, (leaf(1).expand(3),))
    with refused(ValueError, "overlapped in the trace"):
        graph(leaf(3))
