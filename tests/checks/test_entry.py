"""What `opvet.check` takes, what it refuses, and how it chooses among checks and variations."""

import dataclasses
import functools
import json
import subprocess
import sys

import pytest
import torch
from torch import Tensor, nn

import opvet
from opvet._checks.registry import CHECKS
from tests.support.planted import planted, randn

QUICK = {"only": ["mutation", "alias", "backward", "gradient"], "vary": False}


def statuses(report):
    return {result.check: result.status for result in report.results}


def code_names(report):
    return [finding.code for finding in report.findings]


def steep_sin(x):
    return planted(torch.sin, lambda gradient: gradient * 1.5)(x)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x * factor

    @staticmethod
    def backward(ctx, g):
        return g * 3, None


class ScaleWithSetup(Scale):
    @staticmethod
    def forward(x, factor):
        return x * factor

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


@torch.library.custom_op("opvet_entry::scale", mutates_args=())
def scale(x: Tensor, factor: float) -> Tensor:
    return x * factor


scale.register_autograd(lambda ctx, g: (g * 3, None))


class Layer(nn.Module):
    def forward(self, x, factor):
        return Scale.apply(x, factor)


class Caller:
    def __call__(self, x, factor):
        return Scale.apply(x, factor)


KINDS_OF_FN = {
    "Function": Scale,
    "apply": Scale.apply,
    "setup_context": ScaleWithSetup,
    "custom_op": scale,
    "packet": torch.ops.opvet_entry.scale,
    "overload": torch.ops.opvet_entry.scale.default,
    "module": Layer(),
    "method": Layer().forward,
    "object": Caller(),
    "lambda": lambda x, factor: scale(x, factor),
    "partial": functools.partial(Layer()),
}


@pytest.mark.parametrize("kind", KINDS_OF_FN)
def test_every_kind_of_fn(kind):
    """Backward is right for a factor of 3 alone."""
    fn, x = KINDS_OF_FN[kind], randn(5)
    assert set(statuses(opvet.check(fn, (x, 3.0), **QUICK)).values()) == {"passed"}
    (finding,) = opvet.check(fn, (x, 2.0), raise_exception=False, **QUICK).findings
    assert finding.code == "gradient-mismatch"
    assert finding.argument == ("args[0]" if kind == "partial" else "x")


def test_nested_arguments_and_results_are_named_by_their_path():
    @dataclasses.dataclass
    class Batch:
        features: list
        label: str

    def fn(batch, *, state):
        return {"loss": steep_sin(state["h"]) + batch.features[0], "label": batch.label}

    batch, state = Batch([randn(3)], "a"), {"h": randn(3, seed=1)}
    report = opvet.check(fn, (batch,), {"state": state}, raise_exception=False, **QUICK)
    assert [finding.argument for finding in report.findings] == ["state['h']"]


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"fn": 3}, TypeError, "fn must be a callable, not int"),
        ({"args": torch.ones(2)}, TypeError, r"args must be a tuple, as in \(x,\)"),
        ({"kwargs": {1: 2}}, TypeError, "kwargs must be a dict"),
        ({"reference": "sin"}, TypeError, "reference must be a callable"),
        ({"only": ["gradients"]}, ValueError, "Did you mean 'gradient'.*Known: ranks, streams"),
        ({"only": []}, ValueError, "only names no check"),
        ({"only": 3}, TypeError, "only takes a list of names"),
        ({"ignore": ["mismatch"]}, ValueError, "unknown check or code 'mismatch'"),
        ({"vary": ["size"]}, ValueError, "Did you mean 'sizes'"),
        ({"vary": None}, TypeError, "vary takes a list of names"),
        ({"fixed": ["y"]}, ValueError, "unknown argument 'y'.*Known: x"),
        ({"fixed": [1]}, ValueError, "fixed has position 1"),
        ({"max_bytes": 0}, ValueError, "max_bytes must be positive"),
        ({"max_bytes": 1e6}, TypeError, "max_bytes must be an int"),
        ({"seed": -1}, ValueError, "seed must be from 0"),
        ({"seed": "1"}, TypeError, "seed must be an int"),
    ],
)
def test_a_bad_argument_is_called_one(options, kind, words):
    with pytest.raises(kind, match=f"bad argument to opvet.check: .*{words}"):
        opvet.check(**{"fn": lambda x: x.sin(), "args": (randn(2),)} | options)


def test_a_rejected_example_is_the_operators_doing():
    with pytest.raises(ValueError, match="matmul itself rejected the example") as caught:
        opvet.check(torch.matmul, (randn(2, 3), randn(4, 5)))
    assert isinstance(caught.value.__cause__, RuntimeError)
    assert "bad argument" not in str(caught.value)


def test_a_failure_is_an_assertion_that_carries_the_report():
    with pytest.raises(AssertionError, match=r"error\[gradient-mismatch\]") as caught:
        opvet.check(steep_sin, (randn(4),), **QUICK)
    assert isinstance(caught.value, opvet.CheckFailed)
    assert statuses(caught.value.report)["gradient"] == "failed"


def test_every_check_has_a_result_and_a_skip_says_why():
    report = opvet.check(torch.neg, (randn(3, grad=False),), vary=False)
    assert ["ranks", *statuses(report)] == list(CHECKS)
    assert statuses(report)["gradient"] == "skipped"
    assert all(result.detail for result in report.results)


@pytest.mark.parametrize("ignored", ["gradient", "gradient-mismatch"])
def test_what_is_ignored_has_not_passed(ignored):
    report = opvet.check(steep_sin, (randn(4),), ignore=[ignored], **QUICK)
    assert not report.findings
    assert statuses(report)["gradient"] == "skipped"


def test_strict_fails_on_a_warning():
    options = {"only": ["reference"], "vary": ["values"]}
    args = (randn(3, 4, grad=False),)
    report = opvet.check(lambda x: x.exp() / x.exp().sum(), args, **options)
    assert report.ok and code_names(report) == ["numeric-breakdown"]
    with pytest.raises(opvet.CheckFailed):
        opvet.check(lambda x: x.exp() / x.exp().sum(), args, strict=True, **options)


def wrong_at_odd_lengths(x):
    return steep_sin(x) if len(x) % 2 else x.sin()


def test_the_replay_shows_the_same_finding():
    fn, args = wrong_at_odd_lengths, (randn(4),)
    (finding,) = opvet.check(fn, args, seed=7, raise_exception=False).findings
    assert "x is [3] (varied from [4])" in dict(finding.notes)["when"]
    with pytest.raises(opvet.CheckFailed) as caught:
        eval(finding.replay, {"opvet": opvet, "fn": fn, "args": args})
    assert caught.value.report.findings == [finding]


@pytest.mark.parametrize("fixed", [["x"], [0], "x"])
def test_a_fixed_argument_is_not_varied(fixed):
    assert not opvet.check(wrong_at_odd_lengths, (randn(4),), fixed=fixed).findings


def test_the_same_seed_gives_the_same_report():
    def report():
        torch.rand(3)
        options = {"vary": ["sizes"], "only": ["gradient"], "seed": 5}
        return json.loads(opvet.check(nn.functional.dropout, (randn(4),), **options).to_json())

    assert report() == report()


def test_a_refused_variation_is_listed_with_the_reason():
    def even_only(x):
        if len(x) % 2:
            raise ValueError("the length must be even")
        return x * 2

    report = opvet.check(even_only, (randn(4),), vary=["sizes"], only=["alias"])
    refused = [attempt for attempt in report.variations if attempt.status == "refused"]
    assert refused and all("the length must be even" in attempt.detail for attempt in refused)
    assert any(attempt.status == "tried" for attempt in report.variations)
    assert not report.findings


def test_no_call_goes_over_max_bytes():
    seen = []

    def outer(x):
        result = x[..., :, None] * x[..., None, :]
        seen.append(x.nbytes + result.nbytes)
        return result

    report = opvet.check(outer, (randn(8, grad=False),), max_bytes=2000, only=["alias", "layout"])
    assert 300 < max(seen) <= 2000
    assert any("over the budget of 2000 bytes" in attempt.detail for attempt in report.variations)


def test_a_wrapper_answers_for_the_function_that_it_calls():
    class Hides(torch.autograd.Function):
        @staticmethod
        def forward(ctx, temporary):
            return temporary.data.mul_(2).clone()

    report = opvet.check(lambda x: Hides.apply(x + 1), (torch.ones(3),), raise_exception=False)
    (finding,) = report.findings
    assert (finding.code, finding.subject) == ("undeclared-mutation", "Hides")
    assert finding.argument == "temporary"


CRASH = """
import ctypes, resource, torch, opvet
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
def fragile(x):
    if not x.is_contiguous():
        ctypes.string_at(0)
    return x * 2
opvet.check(fragile, (torch.ones(2, 3).T,), only=["layout"])
"""


def test_a_crash_says_what_was_running():
    run = subprocess.run([sys.executable, "-c", CRASH], capture_output=True, text=True, check=False)
    assert run.returncode < 0
    assert "forward of fragile on the example" in run.stderr
