"""The usual checks on sharded functions: on whole tensors, and inside the ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch.distributed.tensor import Shard

import opvet
from tests.ranks.kit import (
    P,
    R,
    S,
    check,
    function,
    gathered,
    notes,
    own_rows,
    randn,
    summed,
)
from tests.support.reports import codes, row

both = pytest.mark.parametrize("bug", [False, True])


def test_every_check_runs_on_a_gather_or_says_why_not():
    report = check(function(gathered, own_rows), (S,), (R,), only=None)
    assert codes(report) == []
    ended = {result.check: result.status for result in report.results}
    for name in ("ranks", "mutation", "alias", "memory", "backward", "state", "gradient"):
        assert ended[name] == "passed"
    assert "against one rank" in row(report, "reference").detail
    assert all(result.detail for result in report.results if result.status == "skipped")


def test_a_gradient_of_another_convention_is_told_which_placement_it_fits():
    reduce = function(summed, summed)
    assert codes(check(reduce, (P,), (R,), out_grads=(P,), only=["reference"])) == []
    (finding,) = check(reduce, (P,), (R,), only=["reference"], reference=torch.clone).findings
    assert "Partial() for `result` in out_grad_placements" in notes(finding, "hint")[0]


@both
def test_a_replicated_gradient_that_is_not_reduced(bug):
    def scaled(x, weight):
        return x * (weight if bug else function(torch.clone, summed)(weight))

    report = check(scaled, (S, R), (S,), randn(6, 3), randn(3))
    assert codes(report) == [("error", "replica-mismatch")] * bug
    for finding in report.findings:
        assert "Partial() for `weight` in in_grad_placements" in notes(finding, "hint")[0]


@both
def test_a_replicated_result_may_differ_by_the_order_of_a_sum_that_cancels(bug):
    def total(x):
        terms = gathered(x).roll(dist.get_rank(), 0)
        return (x if bug else terms).cumsum(0)[-1] - terms.double().sum(0).float()

    report = check(total, (S,), (R,), randn(12, 3, grad=False), world=3)
    assert codes(report) == [("error", "replica-mismatch")] * bug


def test_a_write_that_autograd_does_not_see_is_no_differentiable_result():
    doubled = function(lambda x: x.data.mul_(2).clone(), lambda grad: grad * 2)
    x = randn(6, 3) * 1
    with opvet.sharded(doubled, 2, in_placements=(S,), out_placements=(S,)) as op:
        history, expected = x.grad_fn, 2 * x.detach()
        assert torch.equal(op(x), expected) and torch.equal(x, expected) and x.grad_fn is history


def on_rank_1(bug):
    return bug and dist.get_rank() == 1


def writes(bug):
    return function(lambda x: x.data.mul_(1.5).clone() if on_rank_1(bug) else x * 1.5, torch.clone)


def aliases(bug):
    return lambda x: x.data if on_rank_1(bug) else x.clone()


def sends_unwritten_memory(bug):
    def forward(x):
        padding = torch.empty_like(x) if on_rank_1(bug) else torch.zeros_like(x)
        dist.broadcast(padding, 1)
        return x + padding if dist.get_rank() == 0 else x * 1

    return forward


def reduces_its_cotangent(bug):
    def backward(grad):
        dist.all_reduce(total := grad.contiguous() if bug else grad.clone())
        return total

    return function(summed, backward)


def keeps_an_unversioned_tensor(bug):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x if on_rank_1(bug) else x.clone()
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * ctx.x * grad

    return Square


@both
@pytest.mark.parametrize(
    ("make", "name", "code"),
    [
        (writes, "mutation", "undeclared-mutation"),
        (aliases, "alias", "undeclared-alias"),
        (sends_unwritten_memory, "memory", "unwritten-memory"),
        (reduces_its_cotangent, "backward", "cotangent-mutation"),
        (keeps_an_unversioned_tensor, "backward", "unversioned-tensor"),
    ],
)
def test_what_shows_only_inside_a_rank(make, name, code, bug):
    report = check(make(bug), (S,), (S,), randn(6, 3, grad=name == "backward"), only=[name])
    assert codes(report) == [("error", code)] * bug
    assert all(notes(finding, "rank") for finding in report.findings)
    assert bug or row(report, name).detail.startswith("in each rank: ")


def test_a_waived_finding_in_one_rank_hides_no_other():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x if on_rank_1(True) else x.clone()
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * ctx.x * grad.mul_(3) / 3

    report = check(Square, (S,), (S,), only=["backward"], ignore=["cotangent-mutation"])
    assert codes(report) == [("error", "unversioned-tensor")]


@both
def test_three_ranks_show_what_two_hide_even_at_sizes_that_are_powers_of_two(bug):
    def from_the_previous(x):
        step = 1 if bug else -1
        return own_rows(gathered(x).roll(-step * len(x), 0))

    def reference(x):
        return x.roll(4, 0)

    x = randn(8, 3, grad=False)
    options = {"reference": reference, "only": ["reference"], "vary": ["ranks"]}
    report = check(lambda x: from_the_previous(x), (S,), (S,), x, **options)
    when = [text for finding in report.findings for text in notes(finding, "when")]
    assert any(text.startswith("the world size is 3, and x is [12, 3]") for text in when) == bug


def test_a_constant_that_holds_the_world_size_keeps_it_from_being_varied():
    world_size = 2
    x = randn(6, 3, grad=False)
    report = check(
        lambda x: summed(x) * dist.get_world_size() / world_size, (P,), (R,), x, vary=["ranks"]
    )
    assert "`world_size` fixes it" in report.variations[0].detail


@both
def test_one_rank_is_the_reference_and_only_an_inferred_one(bug):
    def centred(x):
        return x - (x.mean(0) if bug else gathered(x).mean(0))

    report = check(centred, (S,), (S,), randn(6, 3, grad=False), only=["reference"])
    assert codes(report) == [("warning", "reference-mismatch")] * bug


@both
def test_an_offset_that_needs_equal_shards_is_a_warning(bug):
    def weighted(x):
        widths = gathered(torch.tensor([x.shape[1]]))
        start = dist.get_rank() * x.shape[1] if bug else widths[: dist.get_rank()].sum()
        return x * (torch.arange(x.shape[1]) + start)

    options = {"reference": lambda x: x * torch.arange(x.shape[1]), "only": ["reference"]}
    x = randn(3, 8, grad=False)
    report = check(weighted, (Shard(1),), (Shard(1),), x, vary=["ranks"], **options)
    assert codes(report) == [("warning", "uneven-shards")] * bug


def test_a_flag_that_changes_the_placements_is_no_fault():
    def linear(x, weight, gather_output=True):
        y = function(torch.clone, summed)(x) @ weight.T
        return function(gathered, own_rows)(y.T).T if gather_output else y

    args = (randn(5, 3), randn(4, 3))
    options = {"reference": lambda x, weight, gather_output=True: x @ weight.T}
    report = check(linear, (R, S), (R,), *args, vary=["flags"], only=["reference"], **options)
    assert codes(report) == [] and [one.status for one in report.variations] == ["tried"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_reduce_operation_is_varied():
    """PyTorch's own backward reduces the upstream gradients by MAX too."""

    def reference(tensor, op=dist.ReduceOp.SUM, group=None):
        reduce = {"SUM": torch.sum, "AVG": torch.mean, "MAX": torch.amax, "MIN": torch.amin}
        return reduce[op.name](tensor.unflatten(0, (-1, 2)), 0)

    options = {"out_grads": (P,), "only": ["reference"], "vary": ["ranks"], "reference": reference}
    (finding,) = check(differentiable.all_reduce, (S,), (R,), randn(4, 3), **options).findings
    assert (finding.argument, notes(finding, "when")) == ("tensor", ["op is ReduceOp.MAX"])


@both
def test_a_sharded_function_inside_another_callable(bug):
    placed = {"in_placements": (S,), "out_placements": (S,)}
    with opvet.sharded(reduces_its_cotangent(bug), 2, **placed) as op:
        options = {"only": ["backward"], "vary": False, "raise_exception": False}
        report = opvet.check(lambda x: op(x.sin()) * 2, (randn(6, 3),), **options)
    assert codes(report) == [("error", "cotangent-mutation")] * bug
