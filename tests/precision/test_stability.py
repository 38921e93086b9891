"""NaN and infinity are findings where a better kernel would have given a number."""

import functools

import pytest
import torch

from tests.precision.quantised import E4M3
from tests.support import reports
from tests.support.planted import data

check = functools.partial(reports.check, only=["stability"])


def softmax(x):
    return x.exp() / x.exp().sum(-1, True)


def hidden_first_row(x):
    return x.masked_fill(torch.ones(x.shape, dtype=torch.bool).triu(), -torch.inf).softmax(-1)


WITH_A_ZERO = torch.tensor([[0.0, 0.3, 0.7], [0.2, 0.3, 0.5]])


@pytest.mark.parametrize(
    ("fn", "x", "severity", "says"),
    [
        (softmax, 10 * data(4, 8, dtype=torch.float16), "error", "wider dtype"),
        (lambda p: (p * p.log()).sum(1), WITH_A_ZERO, "warning", "all around"),
        (hidden_first_row, data(4, 4), "warning", "any values"),
        (
            lambda x: (
                (300 * x).to(E4M3).view(torch.uint8).bitwise_or(127 * (x > 1).byte()).view(E4M3)
            ),
            data(32),
            "warning",
            "clamp",
        ),
    ],
)
def test_on_the_example(fn, x, severity, says):
    (finding,) = check(fn, x).findings
    assert (finding.code, finding.severity) == ("nonfinite-result", severity)
    assert says in str(finding)


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: 1 / x - 1 / x**2, WITH_A_ZERO),
        (lambda x: x.log() + 1, WITH_A_ZERO),
        (lambda x: x.sqrt() + 1, data(16)),
        (lambda x: x.acosh() + 1, data(16).tanh()),
        (lambda x: x.exp() + 1, 20 * data(16, dtype=torch.float16)),
        (lambda x: x.masked_fill(x < 0, -torch.inf), data(16)),
        (lambda x: x + 1, torch.tensor([torch.nan, 1.0])),
    ],
    ids=["pole", "log of zero", "root", "acosh", "true overflow", "mask", "given"],
)
def test_what_is_singular_in_any_precision(fn, x):
    report = check(fn, x)
    assert not report.findings and "not finite" in report.results[-1].detail


def test_on_other_sizes():
    def windowed(guard):
        def pool(x):
            blocks = x.split(16, 1)
            live = [
                torch.arange(16 * i, 16 * i + p.shape[1]) >= x.shape[1] - 8
                for i, p in enumerate(blocks)
            ]
            weights = [mask.sum().clamp_min(guard) for mask in live]
            means = [(p * m).sum(1) / w for p, m, w in zip(blocks, live, weights, strict=True)]
            return sum(mean * m.sum() for mean, m in zip(means, live, strict=True)) / 8

        return pool

    (finding,) = check(windowed(0), data(3, 12), vary=["sizes"]).findings
    assert finding.code == "nonfinite-result" and "varied from" in str(finding)
    assert not check(windowed(1), data(3, 12), vary=["sizes"]).findings


@pytest.mark.filterwarnings("ignore")
def test_the_variance_of_one_value_and_a_long_product():
    assert not check(
        lambda x: (x.var(1) + 1, (1 + x.abs()).prod(1)), data(3, 6), vary=["sizes"]
    ).findings


def test_the_reference_check_alone_still_reports_a_breakdown():
    report = check(softmax, data(4, 8), only=["reference"], vary=["values"])
    assert [finding.code for finding in report.findings] == ["numeric-breakdown"]
    assert [result.check for result in report.results] == ["reference"]
    quiet = check(
        softmax, data(4, 8), only=["reference", "stability"], ignore=["reference"], vary=["values"]
    )
    assert not quiet.findings
