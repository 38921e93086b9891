"""The backward graph holds each worked operator as one op, and a run of it matches eager."""

import pytest
import torch

import opvet
from csrc.ops.gated_delta_rule.ops import gated_delta_rule
from csrc.ops.rms_norm.ops import fused_add_rms_norm, rms_norm
from opvet._graph.waste import note_on_waste
from tests.ops.helpers import assert_equal, gated_delta_rule_inputs, norm_inputs
from tests.support.trials import trial_of

both_ways = pytest.mark.parametrize("dynamic", [False, True])


def names(ops):
    return [op.name for op in ops]


def assert_matches(run, results, args):
    """Bit for bit: the same kernels get the same numbers."""
    gradients = torch.autograd.grad(results, args, [torch.ones_like(r) for r in results])
    assert_equal(run, (results, gradients))


@both_ways
def test_rms_norm(opvet_device, dynamic):
    graph = opvet.backward_graph(rms_norm, norm_inputs(1, 3, 8, opvet_device), dynamic=dynamic)

    assert names(graph.forward) == ["opvet_ops::rms_norm"]
    assert names(graph.backward) == ["aten::ones_like", "opvet_ops::rms_norm_backward"]
    assert graph.saved == graph.inputs
    args = norm_inputs(1, *((5, 6) if dynamic else (3, 8)), opvet_device)
    assert_matches(graph(*args), [rms_norm(*args)], args)


@both_ways
@pytest.mark.parametrize("training", [False, True])
def test_the_norm_that_works_in_place(opvet_device, training, dynamic):
    example = norm_inputs(2, 3, 8, opvet_device, training)
    graph = opvet.backward_graph(fused_add_rms_norm, example, dynamic=dynamic)
    args = norm_inputs(2, *((5, 6) if dynamic else (3, 8)), opvet_device, training)
    run = graph(*args)

    written = [args[0].clone(), args[1].clone()]
    fused_add_rms_norm(*written, args[2])
    if training:
        assert_matches(run, written, args)
    else:
        assert names(graph.forward) == ["opvet_ops::fused_add_rms_norm"]
        assert_equal(run, (written, [None] * 3))


@both_ways
def test_gated_delta_rule(opvet_device, dynamic):
    def fn(q, k, v, g, beta, state):
        return gated_delta_rule(q, k, v, g, beta, initial_state=state, output_final_state=True)

    sizes = (2, 5, 3, 4, 6)
    graph = opvet.backward_graph(fn, gated_delta_rule_inputs(sizes, opvet_device), dynamic=dynamic)

    assert names(graph.forward) == ["opvet_ops::gated_delta_rule_forward"]
    assert names(graph.backward)[2:] == ["opvet_ops::gated_delta_rule_backward"]
    args = gated_delta_rule_inputs((3, 7, 2, 5, 4) if dynamic else sizes, opvet_device)
    assert_matches(graph(*args), fn(*args), args)


def test_freezing_an_input_of_rms_norm_saves_no_work(opvet_device):
    with trial_of(rms_norm, *norm_inputs(1, 3, 8, opvet_device)) as trial:
        note = note_on_waste(trial.executor, trial.case)
    assert note == "freezing `x` or `weight` saves none of backward's work"
