"""Sound operators that are hard to measure get no finding, and a verdict where one is possible."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.support.planted import randn

CHECK = "gradient"
NOISE = random.Random(0)  # opvet restores the global generators before each call, and not this.
FUTURE = torch.ones(12, 12, dtype=torch.bool).triu(1)


def noisy_sum(x):
    """Adds in another order each time, as atomics do."""
    order = list(range(len(x)))
    NOISE.shuffle(order)
    return sum(x[i] for i in order)


def refuses_negative(x):
    if (x < 0).any():
        raise ValueError("negative")
    return x.sqrt()


# The operator, and what makes an example of normal values.
SOUND = {
    "relu on zeros": (torch.relu, lambda x: x * (x > 0.5)),
    "abs": (torch.abs, None),
    "clamp": (lambda x: x.clamp(-0.5, 0.5), None),
    "top-k": (lambda x: x.topk(2), None),
    "floor": (torch.floor, None),
    "frac": (torch.frac, None),
    "threshold": (lambda x: F.threshold(x, 0.1, 5), None),
    "log": (torch.log, torch.abs),
    "log of both signs": (torch.log, None),
    "acos": (torch.acos, lambda x: 0.99 * x.tanh()),
    "refuses negative": (refuses_negative, lambda x: x.abs() + 0.01),
    "reciprocal": (torch.reciprocal, None),
    "infinite mask": (lambda x: x.softmax(-1), lambda x: x.masked_fill(FUTURE, -torch.inf)),
    "large mask": (lambda x: x.softmax(-1), lambda x: x.masked_fill(FUTURE, -1e4)),
    "constant": (lambda x: x.softmax(-1).sum(-1), None),
    "independent": (lambda x: 0 * x + 1, None),
    "all zeros": (torch.sin, torch.zeros_like),
    "all ones": (torch.log, torch.ones_like),
    "tiny values": (torch.sinh, lambda x: x * 1e-3),
    "one element": (torch.exp, lambda x: x[0, 0]),
    "in place": (lambda x: x.mul_(2).sin_(), None),
    "dropout": (F.dropout, None),
    "python random": (lambda x: x * random.uniform(1, 2), None),
    "nondeterministic sum": (noisy_sum, None),
    "hidden bfloat16": (lambda x: x.bfloat16().tanh().to(x.dtype), None),
    "selected by value": (lambda x: x[FUTURE] * 2, None),
    "transposed": (torch.sin, lambda x: x.T),
    "expanded": (lambda x: x.cumsum(0), lambda x: x[:1].expand(12, 12)),
}
UNDECIDABLE_IN_16_BITS = {
    "saturated": (torch.tanh, lambda x: x + 12),
    "cancelling": (lambda x: (1 + (-x).exp()).log(), lambda x: x + 30),
    "large offset": (lambda x: 1000 + 1e-3 * x, None),
    "fine staircase": (lambda x: x.round(decimals=3), None),
    "fine sawtooth": (lambda x: x.fmod(0.01), lambda x: 5 * x),
    "fast wave": (lambda x: (300 * x).sin(), None),
    "max with ties": (lambda x: x.amax(-1), torch.round),
    "sum of a staircase and a slope": (lambda x: (x.floor() + x).sum(-1), None),
    "sort": (lambda x: x.flatten().sort(), None),
}


def example(make, dtype, device="cpu", seed=0):
    x = randn(12, 12, dtype=dtype, grad=False, seed=seed)
    return (make(x) if make else x).to(device).requires_grad_()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SOUND)
def test_decided(check, name, dtype):
    operator, make = SOUND[name]
    report = check(operator, example(make, dtype))
    assert not report.findings, report
    assert report.results[-1].status == "passed", report


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", UNDECIDABLE_IN_16_BITS)
def test_no_false_alarm(check, name, dtype):
    operator, make = UNDECIDABLE_IN_16_BITS[name]
    report = check(operator, example(make, dtype))
    assert not report.findings, report


@pytest.mark.parametrize("seed", range(12))
def test_kinks_under_many_seeds(check, opvet_device, seed):
    x = example(None, torch.bfloat16, opvet_device, seed)
    weight = randn(12, 12, dtype=torch.bfloat16, device=opvet_device, grad=False)
    assert not check(lambda x: (x @ weight).relu().amax(-1).mean(), x, seed=seed).findings


def test_cholesky_is_checked_among_symmetric_matrices(check):
    a = randn(5, 5, grad=False)
    report = check(torch.linalg.cholesky, (a @ a.T + torch.eye(5)).requires_grad_())
    assert report.results[-1].status == "passed"
    assert "symmetric" in report.results[-1].detail


def test_float16_gradient_below_the_normal_range(check):
    report = check(lambda x: x.mean(), randn(512, 512, dtype=torch.float16))
    assert not report.findings


@pytest.mark.parametrize(
    ("fn", "x", "status", "words"),
    [
        (torch.sin, randn(3, grad=False), "skipped", "no input requires grad"),
        (torch.argmax, randn(3), "skipped", "no result requires grad"),
        (torch.sin, randn(0, 3), "skipped", "empty"),
        (lambda x: 1000 + 1e-3 * x, randn(8, dtype=torch.bfloat16), "inconclusive", "too little"),
        (lambda x: x.to(torch.float8_e4m3fn), randn(8), "inconclusive", "float8"),
        (lambda x: x * NOISE.gauss(0, 1), randn(8), "inconclusive", "noise"),
    ],
)
def test_what_is_not_checked_does_not_pass(check, fn, x, status, words):
    result = check(fn, x).results[-1]
    assert result.status == status
    assert words in result.detail
