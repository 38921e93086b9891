"""Capture and replay."""

import gc

import pytest
import torch

from tests.simulated_gpu.helpers import filled, launch, needs_simulator, value_of
from tools import simulated_gpu

pytestmark = needs_simulator


@pytest.fixture
def graph():
    # torch.cuda.graph does not put the stream back when a capture fails.
    with torch.cuda.stream(torch.cuda.default_stream()):
        yield torch.cuda.CUDAGraph()
    torch.cuda.synchronize()


def test_a_capture_runs_nothing_and_a_replay_reads_new_values(graph):
    x, calls = filled(1), filled(0)
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        calls.add_(1)
        y = launch("twice", x + 1)
    assert not torch.cuda.is_current_stream_capturing()
    assert value_of(calls) == 0
    before = simulated_gpu.counts()
    graph.replay()
    assert simulated_gpu.counts().since(before) == (0, 1, 0, 0)
    assert value_of(y) == 4
    x.fill_(4)
    graph.replay()
    assert (value_of(y), value_of(calls)) == (10, 2)


def test_host_values_are_frozen_in(graph):
    x, factor = filled(1), torch.tensor(2.0)
    with torch.cuda.graph(graph):
        y = x * factor
    factor.fill_(5)
    graph.replay()
    assert value_of(y) == 2


def test_work_on_the_default_stream_escapes_the_capture(graph):
    x, out = filled(1), filled(0)
    with pytest.warns(UserWarning, match="Graph is empty"), torch.cuda.graph(graph):
        launch("twice", x, out, stream=torch.cuda.default_stream())
    x.fill_(4)
    graph.replay()
    assert value_of(out) == 2


@pytest.mark.parametrize("joins_in_time", [False, True])
def test_a_forked_stream_is_captured_and_runs_as_late_as_it_may(graph, joins_in_time):
    x, side = filled(1), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        origin = torch.cuda.current_stream()
        side.wait_stream(origin)
        with torch.cuda.stream(side):
            x.add_(1)
        if joins_in_time:
            origin.wait_stream(side)
        y = x.clone()
        origin.wait_stream(side)
    graph.replay()
    assert (value_of(x), value_of(y)) == (2, 2 if joins_in_time else 1)


def test_a_stream_that_is_not_joined_fails_the_capture(graph):
    x, side = filled(1), torch.cuda.Stream()
    with pytest.raises(torch.AcceleratorError, match="unjoined work"), torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)
    assert not side.is_capturing()
    assert value_of(x) == 1
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()


NOT_PERMITTED = "not permitted when stream is capturing"
REFUSALS = {
    "item": (lambda x: x.sum().item(), NOT_PERMITTED),
    "nonzero": (torch.nonzero, NOT_PERMITTED),
    "mask": (lambda x: x[x > 0], NOT_PERMITTED),
    "device": (lambda x: torch.cuda.synchronize(), NOT_PERMITTED),
    "query": (lambda x: torch.cuda.current_stream().query(), NOT_PERMITTED),
    "other stream": (lambda x: torch.cuda.default_stream().synchronize(), NOT_PERMITTED),
    "event": (lambda x: torch.cuda.current_stream().record_event().query(), "last recorded in"),
    "outside work": (
        lambda x: torch.cuda.current_stream().wait_stream(torch.cuda.default_stream()),
        "dependency created on uncaptured work",
    ),
    "legacy stream": (
        lambda x: torch.cuda.default_stream().wait_stream(torch.cuda.current_stream()),
        "legacy stream",
    ),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_spoils_the_capture_and_not_the_context(graph, name):
    x, (call, message) = filled(1), REFUSALS[name]
    with pytest.raises(RuntimeError, match="previous error during capture"):  # noqa: SIM117
        with torch.cuda.graph(graph):
            with pytest.raises(RuntimeError, match=message):
                call(x)
            with pytest.raises(RuntimeError, match="previous error during capture"):
                x.add_(1)
    assert value_of(x + 1) == 2


def test_a_relaxed_capture_may_wait_for_another_stream(graph):
    x = filled(1)
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        x.add_(1)
        with torch.cuda.stream(torch.cuda.default_stream()):
            assert value_of(x) == 1


def test_only_pinned_memory_can_be_copied_and_a_replay_reads_it_again(graph):
    x, pinned = filled(0), torch.ones(4).pin_memory()
    with torch.cuda.graph(graph):
        x.copy_(pinned, non_blocking=True)
        with pytest.raises(RuntimeError, match="unless the CPU tensor is pinned"):
            torch.tensor([1.0], device="cuda")
    pinned.fill_(3)
    graph.replay()
    assert value_of(x) == 3


def test_the_default_stream_cannot_be_captured(graph):
    with pytest.raises(RuntimeError, match="non-default stream"):
        graph.capture_begin()


def test_each_replay_draws_what_an_eager_call_would(graph):
    with torch.cuda.graph(graph):
        noise = torch.rand(8, device="cuda")
        with pytest.raises(RuntimeError, match="during CUDA graph capture"):
            torch.cuda.manual_seed(torch.cuda.initial_seed() + 1)
    torch.manual_seed(5)
    eager = [torch.rand(8, device="cuda").tolist() for _ in range(2)]
    torch.manual_seed(5)
    assert [graph.replay() or noise.tolist() for _ in range(2)] == eager
    assert eager[0] != eager[1]


def test_a_graphs_temporaries_are_kept_from_other_work(graph):
    x, stream = filled(1), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=stream):
        address = (x + 1).data_ptr()
    with torch.cuda.stream(stream):
        assert torch.empty_like(x).data_ptr() != address
    gc.collect()
    torch.cuda.empty_cache()
    with_graph = torch.cuda.memory_reserved()
    graph.reset()
    torch.cuda.empty_cache()
    assert with_graph - torch.cuda.memory_reserved() == 2 << 20


def test_a_backward_pass_is_captured_from_autograds_thread(graph):
    x = filled(1).requires_grad_()
    with torch.cuda.graph(graph):
        (gradient,) = torch.autograd.grad((x * x).sum(), x)
    x.detach().fill_(4)
    graph.replay()
    assert value_of(gradient) == 8


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
def test_make_graphed_callables_trains_a_module():
    module = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()).cuda()
    x = torch.randn(2, 4, device="cuda", requires_grad=True)
    expected = torch.autograd.grad(module(x).sum(), x)
    graphed = torch.cuda.make_graphed_callables(module, (torch.zeros_like(x).requires_grad_(),))
    torch.testing.assert_close(torch.autograd.grad(graphed(x).sum(), x), expected)
