"""What the check says where it finds nothing, and what it leaves behind."""

import functools
import itertools

import pytest
import torch
from torch import nn

from opvet import _torch_private
from opvet._checks.streams.capture import Capture
from opvet._core.executor import Raised
from tests.faults.kit import kernel
from tests.streams.pairs import PAIRS, data, forked, ints, randn
from tests.support import reports

pytestmark = pytest.mark.filterwarnings("ignore")


check = functools.partial(reports.check, only=["streams"])


def code_names(report):
    return [finding.code for finding in report.findings]


def parts(report):
    return [row.detail for row in report.results[:-1]]


def test_on_the_cpu_it_is_skipped_and_calls_nothing():
    def calls_under(only):
        calls = itertools.count()
        x = torch.randn(4, 8, requires_grad=True)
        report = check(lambda x: (next(calls), x.sin())[1], x, only=only, vary=True, strict=True)
        return next(calls), report.variations, report

    *with_it, report = calls_under(["streams", "alias"])
    assert with_it == list(calls_under(["alias"])[:2])
    assert report.ok
    row = report.results[0]
    assert (row.status, row.detail) == ("skipped", "no tensor is on a CUDA device")


def test_a_pass_says_what_it_covered(two_gpus):
    (row,) = check(nn.Linear(8, 3).cuda(), randn(4, 8)).results
    assert row.status == "passed"
    assert "replayed on new values" in row.detail and "another device" in row.detail


def test_one_gpu_is_enough_for_all_but_the_device(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with torch.cuda.device(0):
        report = check(torch.sin, randn(4, 8), strict=True)
        racy = PAIRS["side_stream_that_is_not_joined"].twin(True).check(only=["streams"])
    assert report.ok and report.results[-1].status == "passed"
    assert parts(report) == ["another current device: there is no second GPU of this kind"]
    assert code_names(racy) == ["unjoined-stream"]


def test_inputs_on_a_device_that_is_not_current(two_gpus, gpu):
    x = torch.randn(4, 8).to(torch.device("cuda", 1 - gpu.index % 2))
    assert check(torch.sin, x).results[-1].status == "passed"
    assert code_names(check(lambda x: x.sin().to("cuda"), x)) == ["missing-device-guard"]


def test_a_default_device_follows_the_inputs(two_gpus):
    x = data(4, 8)
    with torch.device("cuda"):
        assert check(lambda x: x + torch.arange(8), x).results[-1].status == "passed"
        explicit = check(lambda x: x + torch.arange(8, device="cuda"), x)
    assert code_names(explicit) == ["missing-device-guard"]


def refuses_by_itself(x):
    if torch.cuda.is_current_stream_capturing():
        raise ValueError("not in a graph")
    return x * 2


def waits_for_the_device(x):
    torch.cuda.synchronize(x.device)
    return x * 2


def prefetches_for_a_later_call(x):
    with forked(torch.cuda.Stream(), joins=False):
        x.sum()
    return x * 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * x.sum().item(),
        refuses_by_itself,
        waits_for_the_device,
        prefetches_for_a_later_call,
    ],
)
def test_a_refused_capture_is_skipped_and_leaves_no_trace(gpu, fn):
    x, caller = randn(4, 8), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(caller):
        before = torch.cuda.get_rng_state()
        report = check(fn, x, strict=True)
        assert (torch.cuda.current_stream(), torch.cuda.get_sync_debug_mode()) == (caller, 0)
        assert torch.equal(torch.cuda.get_rng_state(), before)
    row = report.results[-1]
    assert report.ok and row.status == "skipped"
    assert row.detail.startswith("it refuses capture in a CUDA graph, with ")
    assert ("not in a graph" in row.detail) == (fn is refuses_by_itself)
    assert check(nn.Dropout(), x).results[-1].status == "passed"


def test_forward_is_captured_alone_if_backward_refuses(gpu):
    def backward(g, x, lengths):
        return g * int(lengths.max())

    sound = check(kernel(lambda x, n: x * n.max(), backward), randn(4, 8), ints(3, 5))
    assert sound.results[-1].status == "passed"
    assert parts(sound)[0].startswith("backward in a CUDA graph: it refuses capture")
    longest = functools.cache(lambda lengths, version: int(lengths.max()))
    frozen = kernel(lambda x, n: x * longest(n, n._version), backward)
    assert code_names(check(frozen, randn(4, 8), ints(3, 5))) == ["graph-mismatch"]
    assert not code_names(check(frozen, randn(4, 8), ints(3, 5), fixed=["n"]))


def test_a_release_that_leaves_a_failed_capture_open_is_cleaned_up(gpu, monkeypatch):
    """Before 2.13, `end_allocating_to_pool` finds the pool still in use, and does not raise."""
    calls, end = [], torch.cuda.CUDAGraph.capture_end
    for name in ("end_allocating_to_pool", "release_pool"):
        monkeypatch.setattr(_torch_private, name, lambda *_, name=name: calls.append(name))
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", lambda g: calls.append(end(g) or "ok"))
    x, stream = data(4), torch.cuda.Stream()
    capture = Capture(stream)
    with torch.cuda.stream(stream), pytest.raises(Raised), capture.ended_after():
        capture.begin()
        prefetches_for_a_later_call(x)
    assert calls == ["end_allocating_to_pool", "release_pool", "ok"]


def adds_in_any_order(x):
    """As atomics do. The order comes from no generator that opvet knows of."""
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(next(_orders)))
    return functools.reduce(torch.add, (x[row] for row in order.tolist()))


_orders = itertools.count()


class InitialisedByItsFirstCall(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.ready = nn.Buffer(torch.zeros(8)), False

    def forward(self, x):
        if not self.ready:
            self.shift.copy_(x.detach().mean(0))
            self.ready = True
        return x - self.shift


def through_the_default_stream(x):
    with forked(torch.cuda.default_stream()):
        return x * 2


def lazily_sets_the_device(x):
    torch.cuda.set_device(x.device)
    return x + torch.ones(8, device="cuda")


def demands_the_current_device(x):
    assert x.device.index == torch.cuda.current_device()
    return x * 2


def adding(table):
    return lambda x: x + table


SOUND = {
    "atomics": lambda: (adds_in_any_order, randn(6, 8)),
    "batch norm": lambda: (nn.BatchNorm1d(8).cuda(), randn(4, 8)),
    "first call": lambda: (InitialisedByItsFirstCall().cuda(), randn(4, 8)),
    "in place": lambda: (lambda x: x.mul_(2).unsqueeze_(0), randn(4, 8)),
    "views of one storage": lambda: (torch.mul, *randn(4, 8).chunk(2, 1)),
    "expanded": lambda: (torch.mul, randn(1, 8).expand(4, 8), randn(4, 8)),
    "a scalar on the host": lambda: (torch.mul, randn(4, 8), torch.tensor(2.0)),
    "to the host": lambda: (lambda x: x.to("cpu", non_blocking=True), data(4, 8)),
    "a shape that follows the values": lambda: (lambda x: x[x > 0], randn(4, 8)),
    "sizes of parts": lambda: (
        lambda x, n: x.repeat_interleave(n, 0, output_size=9),
        randn(3, 2),
        ints(1, 6, 2),
    ),
    "ends of segments": lambda: (
        lambda x, ends: x * torch.repeat_interleave(ends.diff(prepend=ends[:1] * 0), output_size=9),
        randn(9),
        ints(1, 7, 9),
    ),
    "a table in a closure": lambda: (adding(data(8)), data(4, 8)),
    "a device by name": lambda: (torch.Tensor.to, data(4, 8), "cuda", torch.float64),
    "the current device's generator": lambda: (
        lambda x: x + torch.rand(8, device="cuda").to(x),
        data(4, 8),
    ),
    "a generator of its own": lambda: (
        lambda x, generator: x * torch.rand(8, device=x.device, generator=generator),
        randn(4, 8),
        torch.Generator("cuda"),
    ),
    "ordered with the default stream": lambda: (through_the_default_stream, randn(4, 8)),
    "sets the device": lambda: (lazily_sets_the_device, data(4, 8)),
    "demands the device": lambda: (demands_the_current_device, data(4, 8)),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_operators(gpu, name):
    report = check(*SOUND[name](), strict=True)
    assert report.ok and "the same answer on a busy stream" in report.results[-1].detail
    assert torch.cuda.current_device() == gpu.index


def unwritten_row(x):
    out = torch.empty_like(x)
    torch.mul(x[:-1], 2, out=out[:-1])
    return out


def counting():
    calls = itertools.count(1)
    return lambda x: x * next(calls)


def cached_by_identity():
    total = functools.cache(torch.Tensor.sum)
    return lambda x: x * total(x)


@pytest.mark.parametrize(
    ("make", "other", "code"),
    [
        (lambda: unwritten_row, "memory", "unwritten-memory"),
        (cached_by_identity, "state", "stale-cache"),
        (counting, "state", "unrepeatable-result"),
    ],
)
def test_another_checks_fault_is_not_reported_twice(any_timing, make, other, code):
    assert code_names(check(make(), data(4, 8), only=["streams", other])) == [code]


def test_a_counter_outside_the_module_is_frozen_too(gpu):
    assert code_names(check(counting(), data(4, 8))) == ["frozen-host-state"]


def test_a_fault_of_graphs_hides_no_other(gpu):
    call = PAIRS["longest_length_from_the_warm_up"].twin(True)
    report = check(call.fn, *call.args, only=["streams", "reference"], reference=lambda x, n: x)
    assert code_names(report) == ["graph-mismatch", "reference-mismatch"]


def test_a_right_answer_in_a_recycled_block_hides_no_race(any_timing):
    def forward(x):
        with forked(torch.cuda.Stream(), joins=False):
            return x * 2

    x = data(4, 8)
    for _ in range(64):  # Leaves the right answer in a block of each stream of the pool.
        forward(x)
    assert code_names(check(forward, x)) == ["unjoined-stream"]
