"""Large examples and long lists: what keeps them cheap must not hide their faults."""

import collections

import pytest
import torch

import opvet
from opvet._gradcheck import joint
from tests.support.planted import planted, randn
from tests.support.trials import trial_of

pytestmark = pytest.mark.filterwarnings("ignore")
LARGE = (520, 512)


def check(fn, args, **options):
    return opvet.check(fn, args, raise_exception=False, **options)


def with_gradient(x, change):
    """The identity, with `change` applied to its gradient."""
    return planted(lambda y: y, change)(x)


def was_shrunk(report):
    return any("smaller copy" in line for line in report.domain)


def test_most_calls_are_made_on_a_smaller_copy_and_the_report_says_so():
    calls = collections.Counter()

    def counted(x):
        calls[x.shape == LARGE] += 1
        return x.sin()

    report = check(counted, (randn(*LARGE),), only=["state"], vary=["sizes"], max_cases=4)
    assert not report.findings
    assert "x is [72, 16] (varied from [520, 512])" in "".join(report.domain)
    assert calls[True] < 5 < calls[False]


def test_a_builder_is_called_with_smaller_sizes():
    def inputs(rows=520, width=512):
        return (torch.randn(rows, width),)

    report = check(torch.sin, inputs, only=["mutation"], vary=["sizes"], max_cases=2)
    assert "inputs(rows=72, width=16)" in "".join(report.domain)


def refusing(x):
    if x.shape != LARGE:
        raise ValueError("one shape only")
    return x.sin()


def branching(x):
    if x.numel() < 2**18:
        return x.sin()
    return x.cos()


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (refusing, {}),
        (branching, {}),
        (torch.sin, {"fixed": [0]}),
        (torch.sin, {"vary": ["grads"]}),
    ],
)
def test_an_example_whose_size_matters_or_may_not_vary_is_not_shrunk(fn, options):
    options = {"only": ["mutation"], "vary": ["sizes"], "max_cases": 1} | options
    assert not was_shrunk(check(fn, (randn(*LARGE),), **options))


def test_a_finding_on_the_copy_names_its_size_and_replays():
    def reads_as_dense(x):
        return x.as_strided(x.shape, (x.shape[1], 1)).sin()

    args = (randn(*LARGE, grad=False),)
    options = {"only": ["layout"], "vary": ["layouts", "sizes"], "max_cases": 2}
    (finding,) = check(reads_as_dense, args, **options).findings
    assert "on a smaller copy: x is [72, 16]" in str(finding)
    assert 'vary=["sizes", "layouts"]' in finding.replay


def test_a_layout_is_also_tried_at_the_full_size():
    def dense_if_large(x):
        strides = (x.stride(), (x.shape[-1], 1))[x.shape == LARGE]
        return x.as_strided(x.shape, strides).sin()

    args = (randn(*LARGE, grad=False),)
    report = check(dense_if_large, args, only=["layout"], vary=["layouts", "sizes"])
    (finding,) = report.findings
    assert was_shrunk(report)
    assert "at the example's full size" in str(finding)
    assert "smaller copy" not in str(finding)


def negated(tensors, *_):
    return [-tensor for tensor in tensors]


def many(count=20, **options):
    return [randn(3, seed=seed, **options) for seed in range(count)]


def test_long_lists_are_cut_alike_for_most_calls():
    calls = collections.Counter()

    def scaled(tensors, scales, pair):
        calls[len(tensors)] += 1
        return [t * scale * pair[1] for t, scale in zip(tensors, scales, strict=True)]

    args = (many(), [0.5] * 20, (1.0, 2.0))
    report = check(scaled, args, only=["state"], vary=["sizes"], max_cases=4)
    assert not report.findings
    assert "the first 4 of 20 in tensors and scales" in "".join(report.domain)
    assert calls[20] < 5 < calls[4]


def test_further_arguments_are_cut_to_a_number_that_is_accepted():
    def in_threes(scale, *tensors):
        return [scale * a * b + c for a, b, c in zip(*[iter(tensors)] * 3, strict=True)]

    report = check(in_threes, (2.0, *many(36)), only=["mutation"], vary=["sizes"], max_cases=1)
    assert "the first 6 of 36 in the further arguments" in "".join(report.domain)


def test_a_cut_list_keeps_one_element_of_each_kind():
    tensors = many(40)
    tensors[7] = randn(3, dtype=torch.float64)
    report = check(negated, (tensors,), only=["mutation"], vary=["sizes"], max_cases=1)
    assert "the first 8 of 40" in "".join(report.domain)


def test_a_list_of_large_tensors_is_cut_and_then_shrunk():
    args = ([randn(300, 256, grad=False)[:] for _ in range(16)],)
    report = check(negated, args, only=["mutation"], vary=["sizes"], max_cases=1)
    assert "the first 4 of 16 in tensors; tensors[0] is [76, 16]" in "".join(report.domain)


@pytest.mark.parametrize(
    ("fn", "args", "options"),
    [
        (negated, (many(), 20), {}),
        (negated, (many(), randn(60)), {}),
        (negated, (many(), torch.tensor([19, 0])), {}),
        (negated, (many(),), {"fixed": ["tensors[9]"]}),
        (lambda *tensors: negated(tensors), (*many(), randn(4)), {}),
        (lambda tensors: negated(tensors, tensors[19]), (many(),), {}),
    ],
    ids=["count", "flat buffer", "indices", "fixed", "unlike arguments", "refused"],
)
def test_a_list_whose_length_may_matter_is_not_cut(fn, args, options):
    report = check(fn, args, only=["mutation"], vary=["sizes"], max_cases=1, **options)
    assert not report.findings and not was_shrunk(report)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_gradient_that_is_wrong_at_another_size_is_found_in_a_cut_list(is_faulty, untraced):
    def each(tensors):
        factor = 1 + (is_faulty and len(tensors[0]) > 3)
        return [with_gradient(t, lambda grad: grad * factor).sin() for t in tensors]

    report = check(each, (many(),), only=["gradient"], vary=["sizes"], max_cases=3)
    assert ["the first 4 of 20" in str(f) for f in report.findings] == [True] * is_faulty


@pytest.fixture
def untraced(monkeypatch):
    """Tracing a wrong gradient to its element and its cause takes most of the time."""

    def finding(derivative, _):
        return derivative.trial.finding("gradient-mismatch", "warning", "", argument=derivative.key)

    monkeypatch.setattr("opvet._checks.gradient.mismatch_finding", finding)


@pytest.mark.parametrize("where", [(-1, slice(None)), (slice(None), -1)])
def test_the_short_survey_of_a_large_input_sees_a_lost_edge(where, untraced):
    def lose(grad):
        grad[where] = 0
        return grad

    args = (randn(*LARGE, dtype=torch.bfloat16),)
    report = check(lambda x: with_gradient(x, lose).sin(), args, only=["gradient"], vary=False)
    assert [finding.code for finding in report.findings] == ["gradient-mismatch"]


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.float32, 1.5), (torch.bfloat16, 1.5), (torch.bfloat16, 1)], ids=str
)
def test_one_wrong_gradient_among_many_is_named_though_its_effect_is_small(dtype, factor, untraced):
    calls = collections.Counter()

    def total(tensors):
        calls["forward"] += 1
        faint = with_gradient(tensors[17], lambda grad: grad * factor) / 16
        return torch.stack([*tensors[:17], faint, *tensors[18:]]).sin()

    tensors = [randn(4, 8, dtype=dtype, seed=seed) for seed in range(40 if factor == 1 else 20)]
    report = check(total, (tensors,), only=["gradient"], vary=False)
    assert [f.argument for f in report.findings] == ([] if factor == 1 else ["tensors[17]"])
    if factor == 1:
        assert report.results[-1].status == "passed"
        assert calls["forward"] < 20 * len(tensors)


def test_results_that_do_not_depend_on_an_input_do_not_blur_its_gradient():
    tensors = [randn(4, 8, seed=seed, grad=True) for seed in range(36)]
    report = check(lambda ts: [t.tanh() for t in ts], (tensors,), only=["gradient"], vary=False)
    assert [result.status for result in report.results] == ["passed"]


def test_no_law_is_tested_on_a_huge_case_grown_along_a_second_axis():
    sizes = set()

    def counted(x):
        sizes.add(x.numel())
        return x.sin()

    report = check(counted, (randn(32, 128, grad=False),), only=["laws"], vary=["sizes"])
    assert not report.findings
    assert 2**16 < max(sizes) < 2**19


@pytest.mark.parametrize(("count", "is_tried"), [(2, True), (40, False)])
def test_a_huge_size_is_left_out_if_too_many_tensors_would_have_it(count, is_tried):
    args = ({i: randn(4, grad=False, seed=i, dtype=torch.complex128) for i in range(count)},)
    report = check(lambda named: negated(named.values()), args, only=["stability"], vary=["sizes"])
    assert any("[69633]" in attempt.description for attempt in report.variations) == is_tried
    assert any("past 2^15" in attempt.description for attempt in report.variations) != is_tried


@pytest.mark.parametrize(("factor", "status"), [(1, "clean"), (1.5, "suspicious")])
def test_hundreds_of_results_that_do_not_move_hide_no_input(factor, status):
    def tanh_of_each(first, *others):
        return [with_gradient(first, lambda g: g * factor).tanh(), *map(torch.tanh, others)]

    with trial_of(tanh_of_each, *(randn(4, 8, seed=seed) for seed in range(400))) as trial:
        group = list(trial.case.differentiable)[:14]
        assert joint._screened(trial, group, gross=False).status == status
