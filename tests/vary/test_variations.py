"""What each kind of variation derives from an example."""

from typing import Literal

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from opvet._core.case import Change
from opvet._vary import strides
from opvet._vary.kinds import KINDS
from tests.support.planted import randn
from tests.support.trials import by_name, trial_of, variations_of


def derive(kind, fn, *args, fixed=(), seed=0):
    """The steps that `fn` accepts, each with its arguments by name."""
    with trial_of(fn, *args, fixed=fixed, seed=seed) as trial:
        cases = [
            one(trial.case)
            for one in variations_of(trial, kind)
            if Change.FAR not in one.step.change
        ]
        return [(case.steps[0], by_name(case)) for case in cases if trial.executor.attempt(case)]


def described(kind, fn, *args):
    return [step.description for step, _ in derive(kind, fn, *args)]


def test_sizes_reach_each_class():
    lengths = {len(values["x"]) for _, values in derive("sizes", lambda x: x.sum(), randn(32))}
    assert lengths == {0, 1, 31, 33, 64, 160, 1031, 69633}


def test_dimensions_that_match_by_chance_also_change_apart():
    def product(a, b):
        return torch.mm(a, b)

    shapes = [
        (*v["a"].shape, *v["b"].shape)
        for _, v in derive("sizes", product, randn(4, 4), randn(4, 4, seed=1))
    ]
    assert any(m == k == n != 4 for m, k, _, n in shapes)
    assert any(m != k == n for m, k, _, n in shapes)
    assert any(m == k != n for m, k, _, n in shapes)
    assert any(m == n != k for m, k, _, n in shapes)


def trusted_sizes(fn, *args):
    found = [values for step, values in derive("sizes", fn, *args) if not step.doubt]
    assert found
    return found


def test_a_trusted_size_keeps_what_an_unchecking_kernel_assumes():
    for values in trusted_sizes(lambda x, w, n: x * 1, randn(3, 8), randn(8), 8):
        assert values["x"].shape[1] == len(values["w"]) == values["n"]


@settings(max_examples=15)
@given(rows=st.integers(2, 12), count=st.integers(2, 6), seed=st.integers(0, 99))
def test_indices_stay_valid_without_the_operators_help(rows, count, seed):
    index = torch.randint(rows, (count,), generator=torch.Generator().manual_seed(seed))
    for values in trusted_sizes(lambda table, index: table * 1, randn(rows, 13), index):
        if values["index"].numel():
            assert 0 <= values["index"].min() <= values["index"].max() < len(values["table"])


def test_offsets_still_cover_the_tokens():
    offsets = torch.tensor([0, 3, 5, 11], dtype=torch.int32)
    found = derive("sizes", lambda x, offsets: x * 1, randn(11, 2), offsets)
    assert len({len(values["x"]) for _, values in found}) > 4
    for step, values in found:
        if not step.doubt:
            assert values["offsets"][-1] == len(values["x"])
            assert (values["offsets"].diff() >= 0).all()


def test_a_causal_mask_stays_causal():
    mask = torch.ones(5, 5, dtype=torch.bool).tril()
    found = derive("sizes", lambda x, mask: x * mask, randn(5, 5), mask)
    masks = [v["mask"] for _, v in found if v["mask"].dim() == 2 and len({*v["mask"].shape}) == 1]
    assert len(masks) > 4
    assert all(torch.equal(mask, torch.ones_like(mask).tril()) for mask in masks)


def test_a_modules_features_stay_as_they_are():
    found = derive("sizes", torch.nn.Linear(6, 2), randn(6, 6))
    assert {values["input"].shape[-1] for _, values in found} == {6}
    assert {0, 1, 5} <= {len(values["input"]) for _, values in found}


def test_a_rank_is_added_only_where_forward_takes_it_for_a_batch():
    def added(fn):
        return any("one more dimension" in text for text in described("sizes", fn, randn(3, 4)))

    assert added(lambda x: x.softmax(-1))
    assert not added(lambda x: x.softmax(1))


@given(shape=st.lists(st.integers(1, 3), max_size=5), layout=st.sampled_from(strides.OF_COTANGENTS))
def test_a_layout_keeps_the_values_and_has_room_for_a_dense_read(shape, layout):
    tensor = randn(*shape, dtype=torch.complex64, grad=False)
    if (laid := layout.lay(tensor)) is not None:
        assert laid.shape == tensor.shape and laid.isfinite().all()
        assert not layout.same_values or torch.equal(laid, tensor)
        room = laid.untyped_storage().nbytes() - laid.storage_offset() * laid.itemsize
        assert room >= tensor.nbytes


@pytest.mark.parametrize("kind", KINDS)
def test_a_fixed_argument_is_left_alone_by(kind):
    def fn(x, table, flag=True, scale=0.5):
        return x * table * scale, x.cos()

    table = randn(3, 4, seed=1)
    found = derive(kind, fn, randn(3, 4), table, True, 0.5, fixed=["table", "flag", "scale"])
    for _, values in found:
        assert values["table"] is table and (values["flag"], values["scale"]) == (True, 0.5)


def test_grads_freeze_each_input_and_thaw_the_others():
    found = derive("grads", lambda a, b, c: a * b * c, randn(2), randn(2), randn(2, grad=False))
    patterns = {"".join(k for k, t in values.items() if t.requires_grad) for _, values in found}
    assert patterns == {"a", "b", "", "c"}


def test_flags_include_those_left_at_their_default():
    texts = described("flags", lambda x, causal, bias=False: x, randn(2), True)
    assert texts == ["causal is False", "bias is True", "causal is False and bias is True"]


def test_scalars_follow_the_annotations():
    def fn(x, mode: Literal["fast", "exact"] = "fast", limit: float | None = None, seed=7):
        return x

    assert described("scalars", fn, randn(2)) == ["mode is 'exact'", "limit is 0.75"]


def test_an_optional_tensor_is_guessed_only_for_an_operator_that_checks_it():
    def guessed(fn):
        return [text for text in described("defaults", fn, randn(3, 4)) if "is given" in text]

    checking = guessed(lambda x, bias=None: x if bias is None else x + bias)
    assert checking == ["bias is given, as float32[4]"]
    assert not guessed(lambda x, bias=None: x if bias is None else x + bias[:4])


def test_an_ignored_label_is_guessed_only_for_an_operator_that_provides_for_it():
    def tried(fn):
        return "labels is given a -100" in described("values", fn, randn(3, 4), labels)

    labels = torch.tensor([1, 3, 2])
    assert tried(lambda x, labels: F.cross_entropy(x, labels))
    assert not tried(lambda x, labels: x.gather(1, labels[:, None]))


def test_no_other_values_are_trusted():
    found = derive("values", lambda x, w: x * w, randn(3, 4), torch.ones(4))
    assert all(step.doubt for step, _ in found)
    assert any(len(values["w"].unique()) == 4 for _, values in found)
