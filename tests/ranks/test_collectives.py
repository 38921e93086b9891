"""Each fault between ranks, beside its sound twin."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

import opvet
from tests.ranks.kit import P, R, S, check, function, gathered, notes, randn, summed
from tests.support.reports import codes


def first():
    return dist.get_rank() == 0


def kind(x, bug):
    gathered(x) if bug and first() else summed(x)


def order(x, bug):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups[::-1] if bug and first() else groups:
        summed(x, group=group)


def size(x, bug):
    summed(x[: 2 if bug and first() else 3])


def dtype(x, bug):
    summed(x.int() if bug and first() else x)


def reduction(x, bug):
    summed(x, dist.ReduceOp.MAX if bug and first() else dist.ReduceOp.SUM)


def root(x, bug):
    dist.broadcast(x.clone(), dist.get_rank() if bug else 1)


def splits(x, bug):
    sent = [1, 2] if first() else [0, 3]
    received = [1, 0] if first() else [1, 3] if bug else [2, 3]
    dist.all_to_all_single(x.new_empty(sum(received), 3), x.clone(), received, sent)


def less_than_one_each(x, bug):
    part = x.flatten()[: dist.get_rank() if bug else 2]
    dist.all_to_all_single(torch.empty_like(part), part)


def functional_size(x, bug):
    funcol.all_reduce(x[: 2 if bug and first() else 3], "sum", dist.group.WORLD).sum()


def both_send_first(x, bug):
    peer = 1 - dist.get_rank()
    steps = [lambda: dist.send(x, peer), lambda: dist.recv(torch.empty_like(x), peer)]
    for step in steps if bug or first() else steps[::-1]:
        step()


def received_size(x, bug):
    dist.send(x, 1) if first() else dist.recv(x.new_empty(2 if bug else 3, 3))


def skipped(x, bug):
    if first() or not bug:
        summed(x)


def other_tag(x, bug):
    work = dist.isend(x, 1, tag=int(bug)) if first() else dist.irecv(x.clone(), 0)
    work.wait()


def read_early(x, bug):
    work = dist.all_reduce(total := x.clone(), async_op=True)
    torch.empty_like(total.view(-1)), x.sin()
    if not bug:
        work.wait()
    total.sum()
    work.wait()


def sent_buffer_reused(x, bug):
    buffer = x.clone()
    work = dist.isend(buffer, 1) if first() else dist.irecv(buffer, 0)
    if first():
        buffer.zero_() if bug else buffer.sum()
    work.wait()


def functional_unwaited(x, bug):
    ops = torch.ops._c10d_functional
    total = ops.all_reduce(x, "sum", dist.group.WORLD.group_name)
    (total if bug else ops.wait_tensor(total)).sum()


def batch_unwaited(x, bug):
    with dist._coalescing_manager(device=x.device, async_ops=True) as batch:
        dist.broadcast(buffer := x.clone(), 0, async_op=True)
    if not bug:
        batch.wait()
    buffer.sum()


def dropped_handle(x, bug):
    work = dist.all_reduce(x.clone(), async_op=True)
    if not bug:
        work.wait()


def covered_by_a_later_wait(x, bug):
    early = x.clone()
    works = [dist.all_reduce(t, async_op=True) for t in (early, x.clone())]
    for work in works[bug:]:
        work.wait()
    early.sum()


MISMATCH, UNWAITED = ("error", "collective-mismatch"), ("error", "unwaited-collective")
FAULTS = {
    kind: (MISMATCH, "differ in kind or order: all_gather of float32[3, 3] against all_reduce"),
    order: (MISMATCH, "differ in order"),
    size: (MISMATCH, "differ in size"),
    dtype: (MISMATCH, "differ in dtype"),
    reduction: (MISMATCH, "all_reduce(MAX) of float32[3, 3] against all_reduce(SUM)"),
    root: (MISMATCH, "differ in root"),
    splits: (MISMATCH, "differ in size"),
    less_than_one_each: (MISMATCH, "differ in size"),
    functional_size: (MISMATCH, "differ in size"),
    both_send_first: (MISMATCH, "rank 0 in send of float32[3, 3] to rank 1"),
    received_size: (MISMATCH, "differ in size"),
    other_tag: (MISMATCH, "with tag 1"),
    skipped: (("error", "missing-collective"), "since rank 1 never takes part"),
    read_early: (UNWAITED, "`sum` uses a buffer"),
    sent_buffer_reused: (UNWAITED, "`zero_` uses a buffer while its send"),
    functional_unwaited: (UNWAITED, "`sum` uses a buffer"),
    batch_unwaited: (UNWAITED, "on rank 1, `sum` uses a buffer"),
    dropped_handle: (("warning", "unwaited-collective"), "by the end of backward"),
    covered_by_a_later_wait: (("warning", "unwaited-collective"), "`sum` uses a buffer"),
}


def run_named(x, name, bug, phase):
    def maybe(here, tensor):
        if here == phase:
            globals()[name](tensor.contiguous(), bug)
        return tensor * 2

    return function(lambda x: maybe("forward", x), lambda grad: maybe("backward", grad))(x)


@pytest.fixture(scope="module")
def op():
    """One set of ranks outlasts all these faults."""
    with opvet.sharded(run_named, 2, in_placements=(S,), out_placements=(S,)) as op:
        yield op


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_fault_is_found_and_its_twin_passes(op, fault, phase):
    def report(bug):
        args = (randn(6, 3), fault.__name__, bug, phase)
        return opvet.check(op, args, only=["ranks"], vary=False, raise_exception=False)

    sound, faulty = report(False), report(True)
    assert codes(sound) == [] and sound.results[0].status == "passed"
    (finding,) = faulty.findings
    verdict, words = FAULTS[fault]
    assert (finding.severity, finding.code) == verdict and words in finding.message
    assert finding.location.path.endswith(("test_collectives.py", "kit.py"))


def test_the_finding_lists_each_ranks_collectives_whichever_check_was_asked_for():
    def backward(grad):
        summed(grad)
        return summed(grad) if first() else grad

    report = check(function(torch.neg, backward), (S,), (S,), only=["gradient"])
    (finding,) = report.findings
    assert [len(notes(finding, f"rank {rank}")) for rank in (0, 1)] == [2, 1]
    assert notes(finding, "rank 0")[1].startswith("2. all_reduce(SUM) of float32[3, 3], at ")
    assert "kit.py:" in notes(finding, "rank 1")[0]
    assert report.results[-1].detail == "not run until missing-collective is fixed"


@pytest.mark.parametrize("bug", [False, True])
def test_a_result_that_is_returned_before_its_wait(bug):
    def reduce(x):
        work = dist.all_reduce(total := x.clone(), async_op=True)
        return (total, None) if bug else (total, work)

    assert codes(check(reduce, (P,), (R, None), randn(4, grad=False))) == [UNWAITED] * bug


@pytest.mark.parametrize("bug", [False, True])
@pytest.mark.parametrize("when", ["grads", "results", "ranks"])
def test_a_rank_that_skips_a_collective_only_in_a_variation(when, bug):
    tied = function(lambda x: x * 1, lambda grad: grad + 0 * summed(grad.sum()))

    def two_branches(x, y):
        if bug and when == "ranks" and not len(x):
            return x * 1, y * 1
        if bug and when != "ranks" and first():
            x, y = y, x  # So this rank has the node behind the other input, and the other result.
            return y * 1, tied(x)
        return tied(x), y * 1

    args = (randn(6, 3), randn(6, 3) + 1)
    report = check(two_branches, (S, S), (S, S), *args, vary=[when])
    assert codes(report) == [("error", "missing-collective")] * bug
    said = {"grads": "frozen", "results": "not used", "ranks": "empty shard"}[when]
    assert all(said in notes(finding, "when")[0] for finding in report.findings)


@pytest.mark.parametrize("bug", [False, True])
@pytest.mark.parametrize(
    ("choice", "when"),
    [
        (torch.arange(6) % 2 > 0, "choice is False throughout on the last rank"),
        (torch.arange(6) % 2, "choice is 0 throughout"),
        (torch.tensor([[0, 2], [3, 1]]).repeat(3, 1), "choice counts from 0 in every row"),
        (torch.tensor([[0.0, 1], [1, 0.5], [0, 2]]).repeat(2, 1), "nearly the same in every row"),
    ],
)
def test_a_rank_that_skips_a_collective_when_it_gets_no_tokens(choice, when, bug):
    def routed(choice):
        assert len(choice), "an empty shard would show it too"
        if choice.is_floating_point():
            target = choice.argmax(1)
        else:
            target = choice.long().flatten() // choice.dim() % 2
        sent = torch.bincount(target, minlength=2)
        dist.all_to_all_single(counts := torch.empty_like(sent), sent)
        tokens = target.new_empty(int(counts.sum()))
        dist.all_to_all_single(tokens, target, counts.tolist(), sent.tolist())
        if not bug or (choice.any() if choice.dtype == torch.bool else len(tokens)):
            dist.barrier()
        return choice.clone()

    world_size = 2  # Which is then not varied.
    options = {"reference": torch.clone, "vary": ["ranks"]}
    report = check(lambda choice: world_size and routed(choice), (S,), (S,), choice, **options)
    assert codes(report) == [("error", "missing-collective")] * bug
    assert all(when in notes(finding, "when")[0] for finding in report.findings)
