"""Each kernel takes `bug`, and is checked with it and without. The overruns are real ones."""

import functools
import itertools
from functools import partial

import numpy as np
import pytest
import torch

from opvet._core import guard
from tests.support import reports
from tests.support.planted import data, randn
from tests.support.raw_memory import at, flat
from tests.support.reports import codes

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


check = functools.partial(reports.check, only=["memory"])


def padded(count, bug):
    return -(-count // 8) * 8 if bug else count


def overruns_result(bug, x):
    out = torch.empty(x.shape)
    flat(out, padded(x.numel(), bug))[:] = np.resize(x.numpy() * 2, padded(x.numel(), bug))
    return out


def underruns_scratch(bug, x):
    scratch = torch.zeros(7)
    flat(scratch, 1, start=-bug)[:] = 1
    return x * 2


def zeroes_past_input(bug, x):
    flat(x, bug, start=x.numel())[:] = 0
    return x * 2


def adds_past_result(bug, x):
    out = torch.zeros(x.shape)
    flat(out, x.numel() + bug)[:] += 1
    return out


def copies_fence_to_fence(bug, x):
    out = torch.empty(x.shape)
    flat(out, x.numel() + bug)[:] = flat(x, x.numel() + bug)
    return out


def reads_past_input_times_zero(bug, x):
    count = padded(x.numel(), bug)
    return torch.tensor((flat(x, count) * (np.arange(count) < x.numel())).sum())


def reads_before_input(bug, x):
    return torch.tensor(flat(x, x.numel() + bug, start=-bug).sum())


def reads_past_scratch(bug, x):
    squares = torch.empty(x.shape).copy_(x * x)
    return torch.tensor(flat(squares, x.numel() + bug).sum())


def maximum_skips_nan(bug, x):
    return torch.tensor(np.fmax.reduce(flat(x, x.numel() + bug)))


def minimum_skips_nan(bug, x):
    return torch.tensor(np.fmin.reduce(flat(x, x.numel() + bug)))


def leaves_tail(bug, x):
    out = torch.empty_like(x)
    out[: len(x) - bug] = x[: len(x) - bug]
    return out


def accumulates(bug, x):
    return (x.new_empty(1) if bug else x.new_zeros(1)).add_(x.sum())


def scales_by_zero(bug, x):
    return 0 * (torch.empty_like(x) if bug else torch.ones_like(x)) + x


def unwritten_index(bug, x):
    index = torch.empty(3, dtype=torch.int64)
    index[: 3 - bug] = 1
    return x.index_select(0, index)


def unwritten_mask(bug, x):
    keep = torch.empty(x.shape, dtype=torch.bool)
    keep[bug:] = True
    return keep


def reads_freed(bug, x):
    kept = x + 1
    address = (x + 1 if bug else kept).data_ptr()
    return torch.tensor(at(address, x.numel()))


def writes_freed(bug, x):
    kept = x + 1
    at((x + 1 if bug else kept).data_ptr(), x.numel())[:] = 3
    return x * 2


ON_ANY_DEVICE = [
    (overruns_result, "out-of-bounds-write", "forward writes past the end of `result`"),
    (underruns_scratch, "out-of-bounds-write", "before the start of a buffer of 28 bytes"),
    (zeroes_past_input, "out-of-bounds-write", "past the end of `x`"),
    (adds_past_result, "out-of-bounds-write", "past the end of `result`"),
    (copies_fence_to_fence, "out-of-bounds-write", "past the end of `result`"),
    (reads_past_input_times_zero, "out-of-bounds-read", "`result` depends on memory outside `x`"),
    (reads_before_input, "out-of-bounds-read", "outside `x`"),
    (reads_past_scratch, "out-of-bounds-read", "outside a buffer"),
    (maximum_skips_nan, "out-of-bounds-read", "outside `x`"),
    (minimum_skips_nan, "out-of-bounds-read", "outside `x`"),
    (leaves_tail, "unwritten-memory", "1 of the 13 elements of `result` is never written"),
    (accumulates, "unwritten-memory", "depends on memory that nothing has written"),
    (scales_by_zero, "unwritten-memory", "depends on memory that nothing has written"),
    (unwritten_index, "unwritten-memory", "whether it raises"),
    (unwritten_mask, "unwritten-memory", "1 of the 13 elements"),
]
ON_THE_CPU = [
    (reads_freed, "use-after-free", "depends on memory that has been freed"),
    (writes_freed, "use-after-free", "writes to a buffer of 52 bytes after it is freed"),
]


def assert_told_apart(kernel, code, words):
    report = check(partial(kernel, True), data(13))
    assert codes(report) == [("error", code)]
    assert words in report.findings[0].message
    sound = check(partial(kernel, False), data(13))
    assert not sound.findings and sound.results[-1].status == "passed"


@pytest.mark.parametrize(("kernel", "code", "words"), ON_ANY_DEVICE + ON_THE_CPU)
def test_fault_and_twin(kernel, code, words, monkeypatch):
    if kernel is writes_freed:
        # No fence can absorb this one, so the runs outside the memory check are spared it.
        kernel = only_when_inspected(kernel, monkeypatch)
    assert_told_apart(kernel, code, words)


def only_when_inspected(kernel, monkeypatch):
    inspecting, guarded = [False], guard.guarded

    def noting(poison, **options):
        inspecting[0] = options.get("inspect", True)
        return guarded(poison, **options)

    monkeypatch.setattr(guard, "guarded", noting)
    return lambda bug, x: kernel(bug and inspecting[0], x)


@pytest.mark.parametrize(("kernel", "code", "words"), ON_ANY_DEVICE)
def test_fault_and_twin_on_the_path_of_other_devices(kernel, code, words, monkeypatch):
    monkeypatch.setattr(guard, "cpu_as_device", True)
    assert_told_apart(kernel, code, words)


def test_unwritten_memory_on_each_device(opvet_device):
    x = data(13).to(opvet_device)
    assert codes(check(partial(leaves_tail, True), x)) == [("error", "unwritten-memory")]
    assert not check(partial(leaves_tail, False), x).findings


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.complex128, torch.int8])
def test_the_poison_shows_in_any_dtype(dtype):
    report = check(partial(leaves_tail, True), torch.ones(5, dtype=dtype))
    assert codes(report) == [("error", "unwritten-memory")]


def test_a_finding_names_the_line_that_allocates():
    finding = check(partial(leaves_tail, True), data(13)).findings[0]
    assert finding.location.line == leaves_tail.__code__.co_firstlineno + 1


def test_an_overrun_is_measured_in_elements():
    finding = check(partial(overruns_result, True), data(13)).findings[0]
    assert ("extent", "up to 3 elements out") in finding.notes


def test_a_write_into_the_gaps_of_a_view():
    def fill(bug, out):
        out.fill_(1)
        flat(out, bug, start=1)[:] = 1

    view = torch.zeros(12)[::2]
    assert "between the elements of `out`" in check(partial(fill, True), view).findings[0].message
    assert not check(partial(fill, False), view).findings


def test_two_views_of_one_storage_may_both_be_written():
    def fill(a, b):
        a.fill_(1), b.fill_(2)

    both = torch.zeros(4, 6)
    assert not check(fill, both[:, :3], both[:, 3:]).findings


def with_backward(kernel):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, g):
            return kernel(g).expand_as(g)

    return Double.apply


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (overruns_result, "backward writes past the end of the gradient of `x`"),
        (zeroes_past_input, "backward writes past the end of the cotangent of `result`"),
        (reads_before_input, "depends on memory outside the cotangent of `result`"),
        (leaves_tail, "of the gradient of `x` is never written"),
    ],
)
def test_backward(kernel, words):
    [finding] = check(with_backward(partial(kernel, True)), randn(13)).findings
    assert finding.severity == "error" and words in finding.message
    assert not check(with_backward(partial(kernel, False)), randn(13)).findings


def test_a_workspace_that_was_sized_by_an_earlier_call():
    def make(bug):
        workspaces = {}

        def kernel(x):
            workspace = workspaces.setdefault(0 if bug else x.numel(), torch.zeros(x.numel()))
            flat(workspace, x.numel())[:] = x.flatten().numpy()
            return x * 2

        return kernel

    [finding] = check(make(True), data(8), vary=["sizes"]).findings
    assert finding.code == "out-of-bounds-write" and "from an earlier call" in finding.message
    assert not check(make(False), data(8), vary=["sizes"]).findings


@pytest.mark.parametrize("kernel", [overruns_result, reads_past_input_times_zero])
def test_a_fault_that_needs_another_size(kernel):
    assert not check(partial(kernel, True), data(16)).findings
    [finding] = check(partial(kernel, True), data(16), vary=["sizes"]).findings
    assert finding.severity == "error"
    assert not check(partial(kernel, False), data(16), vary=["sizes"]).findings


def test_deterministic_mode_does_not_hide_the_poison():
    torch.use_deterministic_algorithms(True)
    try:
        assert not check(partial(leaves_tail, True), data(13)).ok
        assert torch.empty(1).isnan().all()
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_fault_shows_through_an_operators_own_noise():
    def noisy(bug, x):
        return leaves_tail(bug, x) + torch.tensor(generator.normal(size=len(x)))

    generator = np.random.default_rng(0)
    assert codes(check(partial(noisy, True), data(13))) == [("error", "unwritten-memory")]
    assert not check(partial(noisy, False), data(13)).findings


def cycling(period):
    calls = itertools.count()
    return lambda x: x + next(calls) % period


def refuses_a_long_storage(x):
    if x.untyped_storage().nbytes() != x.nbytes:
        raise ValueError("x must fill its storage")
    return x * 2


def discards_what_it_overreads(x):
    return torch.tensor(np.where(np.arange(16) < len(x), flat(x, 16), 0).sum())


def ctc(x):
    targets = torch.tensor([[1, 2], [1, 0]])
    return torch.ops.aten._ctc_loss(x.log_softmax(-1), targets, [6, 4], [2, 1])


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (torch.empty_like, (data(5),)),
        (torch.Tensor.new_empty, (data(5), (3, 3))),
        (torch.ops.aten.resize_.default, (data(5), [20])),
        (lambda x, out: torch.sin(x, out=out), (data(5), torch.empty(0))),
        (lambda x: torch.addmm(torch.empty(4, 4), x, x, beta=0), (randn(4, 4),)),
        (lambda x: x.as_strided((4, 3), (1, 1)), (randn(6),)),
        (lambda x: x.as_strided((4,), (1,), 0) * 2, (data(9)[5:],)),
        (lambda x: x.conj() * 2, (randn(3, dtype=torch.complex64).conj().expand(2, 3),)),
        (lambda x: torch.sparse.mm(x.to_sparse(), x), (randn(3, 3),)),
        (torch.sgn, (randn(3),)),
        (torch.nn.Dropout(0.5), (randn(9),)),
        (torch.nn.LSTM(3, 4), (randn(5, 2, 3),)),
        (ctc, (randn(6, 2, 3),)),
        (refuses_a_long_storage, (data(5),)),
        (discards_what_it_overreads, (data(13),)),
        *((cycling(period), (data(3),)) for period in (2, 3, 4, 7)),
    ],
)
def test_sound_operators_that_come_close(fn, args):
    report = check(fn, *args)
    assert not report.findings and report.results[-1].status == "passed"


def test_a_placeholder_result_is_a_warning_only():
    report = check(lambda x: (x * 2, torch.empty(4)), data(3, 4), vary=True)
    assert codes(report) == [("warning", "unwritten-memory")]


def test_a_result_that_an_early_return_leaves_unwritten_is_an_error():
    def row_sums(x):
        return x.sum(1) if x.shape[1] > 1 else x.new_empty(len(x))

    assert codes(check(row_sums, data(3, 4), vary=["sizes"])) == [("error", "unwritten-memory")]


def test_a_permutation_that_a_variation_breaks_gives_no_error():
    def unpermute(x, order):
        return torch.empty_like(x).index_copy_(0, order, x)

    assert check(unpermute, data(4, 3), torch.tensor([2, 0, 3, 1]), vary=True).ok


def test_memory_that_cannot_be_fenced_is_not_passed():
    assert check(torch.sin, torch.empty(3, device="meta")).results[-1].status == "skipped"
