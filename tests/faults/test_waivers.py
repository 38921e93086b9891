"""Waiving one argument's finding hides no other."""

import pytest
import torch

import opvet
from tests.faults.kit import kernel
from tests.support.planted import randn

SURROGATE = {"code": "gradient-mismatch", "argument": "x", "reason": "straight-through"}


def quantised(blocks):
    """The gradient of `weight` is summed over whole blocks of rows only."""

    def backward(g, x, weight):
        return g * weight, (g * x.round())[: len(x) // blocks * blocks].sum(0)

    return kernel(lambda x, weight: x.round() * weight, backward)


def plain(x, weight):
    return x.round() * weight


def check(fn, rows, ignore, only="gradient", **options):
    args = torch.linspace(1.1, 4.1, rows)[:, None].requires_grad_(), torch.ones(1).requires_grad_()
    options = {"vary": False, "raise_exception": False} | options
    return opvet.check(fn, args, only=[only], ignore=ignore, **options)


def test_a_fault_that_only_a_variation_shows_is_found_past_the_waiver():
    report = check(quantised(4), 4, [SURROGATE], vary=["sizes"], max_cases=1)
    assert [(f.code, f.argument) for f in report.findings] == [("gradient-mismatch", "weight")]
    assert [(w.finding.argument, w.reason) for w in report.waived] == [("x", "straight-through")]


def test_the_other_arguments_pass_under_strict():
    report = check(quantised(1), 1, SURROGATE, strict=True)
    assert report.ok and "`weight`" in report.results[0].detail and "waived: 1" in str(report)


def test_the_reference_goes_on_past_a_waived_gradient():
    waiver = {"code": "reference-mismatch", "argument": "x"}
    report = check(quantised(4), 6, [waiver], only="reference", reference=plain)
    assert [finding.argument for finding in report.findings] == ["weight"]


def test_the_watch_takes_tables():
    writes = kernel(lambda x, y: x.data.mul_(2) + y.data.mul_(2), lambda g, x, y: (g, g))
    with opvet.watch(ignore=[{"argument": "x"}], raise_exception=False) as watch:
        writes(randn(3), randn(3))
    assert [finding.argument for finding in watch.report.findings] == ["y"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"arg": "x"}, "entry 1: unknown key 'arg'"),
        ({"reason": "why"}, "must have a code, an operator, an argument or a path"),
        ({"code": "gradient"}, "unknown code 'gradient'"),
        ({"argument": 0}, "must be a string"),
    ],
)
def test_a_bad_table_is_named(entry, message):
    with pytest.raises(ValueError, match=f"bad argument to opvet.check: ignore.*{message}"):
        check(plain, 4, [entry])


def test_a_failure_has_the_findings_and_one_line_of_totals():
    with pytest.raises(opvet.CheckFailed) as failed:
        opvet.check(quantised(1), (randn(1, 1), randn(1)), only=["alias", "gradient"], vary=False)
    (finding,) = failed.value.report.findings
    assert str(failed.value) == f"{finding}\n\nFAILED: 1 error; checks: 1 failed, 1 passed"


def test_a_strict_failure_names_the_check_that_is_inconclusive():
    results = [
        opvet.Result("f", "alias", "passed", "a"),
        opvet.Result("f", "state", "inconclusive", "b"),
    ]
    lines = str(opvet.CheckFailed(opvet.Report([], results, strict=True))).splitlines()
    assert lines[:2] == ["f", "  state  inconclusive  b"] and len(lines) == 4


def test_a_sound_custom_op_passes_strict():
    @torch.library.custom_op("opvet_test_waivers::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x.contiguous() * 2

    double.register_fake(lambda x: x.new_empty(x.shape))
    double.register_autograd(lambda ctx, grad: grad * 2)
    for fn in (double, lambda x: double(x) + x):
        report = opvet.check(fn, (randn(3, 4),), vary=False, strict=True)
        assert any("forward_ad" in r.detail for r in report.results if r.status == "skipped")
