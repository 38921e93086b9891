"""Every case keeps the relations of the example, though the operator checks none of them."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from opvet._vary import size_targets
from tests.support.planted import data
from tests.support.reports import check
from tests.support.trials import by_name, trial_of, variations_of

SOME = settings(max_examples=2, phases=[Phase.generate])


@pytest.fixture(autouse=True, scope="module")
def _without_the_costliest_sizes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(size_targets, "huge", lambda *_: ())
        yield


def cases(fn, *args):
    """The arguments of each case whose errors would be errors."""
    with trial_of(fn, *args) as trial:
        found = [one for kind in ("sizes", "values") for one in variations_of(trial, kind)]
        return [trial_case(trial, one) for one in found if not one.step.doubt]


def trial_case(trial, variation):
    case = variation(trial.case)
    return by_name(case) | dict(zip(case.argument_names, case.arguments()[0], strict=False))


def drawn(seed):
    return {"generator": torch.Generator().manual_seed(seed)}


def sizes(found, name, dim=0):
    return {case[name].shape[dim] for case in found}


@SOME
@given(tokens=st.integers(5, 13), seed=st.integers(0, 99))
def test_a_permutation_and_its_inverse(tokens, seed):
    order = torch.randperm(tokens * 2, **drawn(seed))
    args = data(tokens * 2, 3), order.view(tokens, 2), order.argsort(), data(tokens, 2)
    found = cases(lambda y, rows, inverse, weights: y * 1, *args)
    assert len(sizes(found, "rows")) > 3
    for case in found:
        everything = torch.arange(len(case["y"]))
        assert case["inverse"][case["rows"].flatten()].equal(everything)


@SOME
@given(lengths=st.lists(st.integers(3, 9), min_size=2, max_size=4, unique=True))
def test_offsets_with_their_longest_segment_and_positions(lengths):
    offsets = torch.tensor([0, *lengths]).cumsum(0).int()
    positions = torch.cat([torch.arange(length) for length in lengths])
    args = data(sum(lengths), 37), offsets, max(lengths), positions
    found = cases(lambda x, offsets, max_seqlen, positions: x * 1, *args)
    assert len(sizes(found, "x")) > 3
    for case in (case for case in found if len(case["x"])):
        parts = case["offsets"].diff().tolist()
        assert case["offsets"][0] == 0 and sum(parts) == len(case["x"]) and min(parts) > 0
        assert case["max_seqlen"] == max(parts)
        assert case["positions"].tolist() == [i for part in parts for i in range(part)]


@SOME
@given(seed=st.integers(0, 99))
def test_counts_and_an_order_that_follow_from_the_chosen_experts(seed):
    chosen = torch.rand(9, 5, **drawn(seed)).topk(2).indices
    counts, order = chosen.flatten().bincount(minlength=5), chosen.flatten().argsort(stable=True)
    args = data(9, 7), data(5, 7, 7), chosen, counts, order
    found = cases(lambda x, weight, chosen, counts, order: x * 1, *args)
    assert {1, 8} <= sizes(found, "x")
    for case in (case for case in found if case["chosen"].numel()):
        chosen, experts = case["chosen"], len(case["weight"])
        assert chosen.max() < experts and chosen.sort(1).values.diff(dim=1).all()
        assert case["counts"].equal(chosen.flatten().bincount(minlength=experts))
        assert case["order"].equal(chosen.flatten().argsort(stable=True))


def test_counts_in_a_list():
    found = cases(lambda x, weight, counts: x * 1, data(14, 6), data(3, 6, 5), [4, 7, 3])
    assert len({len(case["counts"]) for case in found}) > 2
    assert any(0 in case["counts"] and len(case["x"]) == 14 for case in found)
    for case in found:
        assert (sum(case["counts"]), len(case["counts"])) == (len(case["x"]), len(case["weight"]))


@SOME
@given(seed=st.integers(0, 99))
def test_a_block_table_has_room_for_its_lengths(seed):
    lengths, table = torch.tensor([5, 30, 17]), torch.randperm(14, **drawn(seed))[:12].view(3, 4)
    table[torch.arange(4) * 8 >= lengths[:, None]] = -1
    args = data(3, 64), data(14, 8, 64), table, lengths
    found = cases(lambda q, cache, table, lengths: q * 1, *args)
    assert len(sizes(found, "cache", 1)) > 2
    assert any(case["lengths"].tolist() == [1, 2, 3] for case in found)
    for case in (case for case in found if len(case["q"])):
        table, (blocks, block, _) = case["table"], case["cache"].shape
        used = table[table >= 0]
        assert len(used.unique()) == len(used) and used.max() < blocks
        assert (case["lengths"] > 0).all() and (
            case["lengths"] <= (table >= 0).sum(1) * block
        ).all()


def test_slots_stay_in_whole_pages():
    slots = (torch.tensor([[5, 0, 2], [7, 3, 8]])[..., None] * 4 + torch.arange(4)).flatten(1)
    found = cases(lambda cache, slots: cache * 1, data(9, 4, 70), slots)
    assert len(found) > 5
    for case in (case for case in found if len(case["slots"])):
        page = case["cache"].shape[1]
        assert (case["slots"] % page == torch.arange(case["slots"].shape[1]) % page).all()


def test_a_cache_has_room_for_the_new_rows():
    args = data(2, 3, 5), data(2, 16, 5), torch.tensor([9, 12])
    found = cases(lambda new, cache, at: new * 1, *args)
    assert len(sizes(found, "new", 1)) > 2
    for case in (case for case in found if len(case["at"])):
        assert case["at"].max() + case["new"].shape[1] <= case["cache"].shape[1]


def test_coordinates_keep_their_own_bounds_and_stay_distinct():
    pairs = torch.tensor([[0, 0, 1, 2, 3, 3, 6], [0, 8, 2, 1, 4, 8, 1]])
    found = cases(lambda x, pairs: x * 1, data(11, 9), pairs)
    assert len(sizes(found, "pairs", 1)) > 2
    for case in (case for case in found if case["pairs"].numel()):
        rows, columns = pairs = case["pairs"]
        assert rows.max() < len(case["x"]) and columns.max() < case["x"].shape[1]
        assert pairs.unique(dim=1).shape == pairs.shape


def test_probabilities_and_running_sums():
    args = data(4, 6).softmax(1), data(4, 6, seed=1).log_softmax(1), -data(4, 6).abs().cumsum(1)
    found = cases(lambda p, log_p, decay: p * 1, *args)
    assert len(sizes(found, "p", 1)) > 3
    for case in found:
        ones = torch.ones(len(case["p"]))
        torch.testing.assert_close((case["p"].sum(1), case["log_p"].exp().sum(1)), (ones, ones))
        assert (case["decay"].diff(dim=1) <= 0).all()


def test_a_table_for_codes_keeps_its_length():
    codes = torch.randint(256, (6, 10), dtype=torch.uint8)
    found = cases(lambda codes, table: codes * 1, codes, data(256))
    assert sizes(found, "table") == {256} and len(sizes(found, "codes")) > 3


def test_a_choice_that_equals_the_batch_by_chance_stays():
    found = cases(lambda x, top_k: x * 1, data(2, 9), 2)
    assert len(sizes(found, "x")) > 3 and {case["top_k"] for case in found} == {2}


@pytest.mark.parametrize("fixed", [[], ["offsets"]])
def test_the_report_says_what_was_inferred_and_what_could_not_be_kept(fixed):
    def total(x, offsets):
        return x * 1

    args = data(11, 2), torch.tensor([0, 3, 5, 11])
    report = check(total, *args, only=["memory"], vary=["sizes"], fixed=fixed)
    assert "`offsets` holds the offsets of segments that add up to x.shape[0]" in report.domain
    assert report.domain[-1] in str(report) and '"domain": [' in report.to_json()
    resized = [
        a.description for a in report.variations if a.description.startswith("x is [10, 2]")
    ][:1]
    assert resized == (
        [] if fixed else ["x is [10, 2] (varied from [11, 2]), offsets holds [0, 2, 5, 10]"]
    )
    assert fixed or any("`offsets` would no longer hold" in a.detail for a in report.variations)
