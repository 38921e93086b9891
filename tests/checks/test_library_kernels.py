"""What kernel libraries do, and must not be blamed for. The operators stand in for theirs."""

import re

import pytest
import torch

import opvet
from opvet._core import interpreter
from tests.support.planted import planted, randn


@pytest.mark.parametrize(
    "boxes",
    [[[0, 0.5, 1.5], [2, 1.25, 3.5]], [[0, 1, 4], [2, 2, 5]], [[2, 0.5, 1.5]]],
    ids=["fractional", "whole", "one box"],
)
def test_an_index_that_is_held_in_a_float_stays_in_range(boxes):
    seen = []

    def pool(images, boxes):
        if boxes.dim() != 2 or boxes.shape[1] != 3 or images.dim() != 2:
            raise ValueError("boxes must be [K, 3]")
        seen.extend((index, len(images)) for index in boxes[:, 0].tolist())
        return images[boxes[:, 0].long()] * boxes[:, 1:2].detach()

    args = (randn(4, 7), torch.tensor(boxes, dtype=torch.float32))
    opvet.check(pool, args, only=["gradient", "state"], vary=["sizes", "values"])
    assert {1, 3, 4} <= {count for _, count in seen}
    assert [(index, count) for index, count in seen if not 0 <= index < count] == []


def breakdowns(fn, x):
    report = opvet.check(fn, (x,), only=["reference"], vary=["values"])
    return [finding.code for finding in report.findings]


def test_a_ramp_down_to_zero_is_no_overflow():
    """As the overlap of two boxes ends when they move apart."""
    x = torch.tensor([[1.8, 1.9], [1.95, 1.85]])
    assert breakdowns(lambda x: (32 - x).clamp_min(0), x) == []
    assert breakdowns(lambda x: x / x.square().sum(-1, True).sqrt(), x.half()) == [
        "numeric-breakdown"
    ]


def test_a_size_that_changes_alone_names_the_tensor_that_stays():
    report = opvet.check(torch.mul, (randn(3, 12), randn(3, 12)), only=["alias"], vary=["sizes"])
    tried = [v.description for v in report.variations if v.status == "tried"]
    assert tried and all(re.search(r"\b1\b", text) for text in tried if "still" in text)
    args = (randn(3, 12), randn(3, 12))
    report = opvet.check(lambda a, b: a @ b.T, args, only=["alias"], vary=["sizes"])
    described = [variation.description for variation in report.variations]
    assert "a is [5, 12] (varied from [3, 12]), b is still [3, 12]" in described


def test_two_inputs_that_lack_a_gradient_for_one_cause_are_one_finding():
    fn = planted(torch.clone, lambda gradient: None)
    args = (randn(3, 4, grad=False), randn(3, 4, seed=1, grad=False))
    options = {"only": ["backward", "gradient"], "vary": ["grads"]}
    report = opvet.check(lambda a, b: fn(a * b), args, **options)
    assert [finding.code for finding in report.findings] == ["missing-gradient"]


def launch(x):
    """It has the two faults of a launch under Triton's interpreter."""

    def restore():
        return restore, result

    result = x.detach().clone()
    return planted(torch.sin, torch.neg if x.dtype == torch.bfloat16 else torch.positive)(x)


@pytest.fixture(params=[False, True], ids=["compiled", "interpreted"])
def interpreted(request, monkeypatch):
    """A release that opvet does not know, and whose own interpreter therefore runs."""
    monkeypatch.setattr(interpreter.private, "version", lambda: "2.0" if request.param else None)
    monkeypatch.setenv("TRITON_INTERPRET", str(int(request.param)))
    return request.param


def test_a_backward_that_the_interpreter_cannot_run_is_not_proved_wrong(interpreted):
    source = "def run(): raise type('InterpreterError', (Exception,), {})('no attribute')"
    runtime = {"__name__": "triton.runtime.interpreter"}
    exec(compile(source, "/packages/triton/runtime/interpreter.py", "exec"), runtime)
    fn = planted(torch.sin, lambda gradient: runtime["run"]())
    report = opvet.check(fn, (randn(4),), only=["backward"], vary=False, raise_exception=False)
    (finding,) = report.findings
    assert (finding.code, report.ok) == ("backward-error", interpreted)
    assert finding.location.path.endswith("test_library_kernels.py")


def test_the_faults_of_tritons_interpreter_are_not_the_kernels(interpreted):
    options = {"only": ["memory", "gradient"], "vary": ["dtypes"], "raise_exception": False}
    report = opvet.check(launch, (randn(4, 6),), **options)
    codes = {finding.code for finding in report.findings}
    assert codes == (set() if interpreted else {"memory-leak", "gradient-mismatch"}), str(report)
    skipped = [v.description for v in report.variations if "interpreter" in v.detail]
    assert skipped == ["x is bfloat16"] * interpreted
