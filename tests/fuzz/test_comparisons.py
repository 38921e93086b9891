"""Each comparison with eager, against a stage that is wrong in that way alone."""

import dataclasses

import pytest
import torch

from opvet._fuzz import execute, script, symptoms
from opvet._fuzz.model import render
from opvet._fuzz.program import Module, Program, Statement

pytestmark = pytest.mark.filterwarnings("ignore")  # torch.export's own.

CHILD = Module(
    (Statement("read", operand="parameter"), Statement("read"), Statement("update")), called=True
)
PROGRAM = Program((Module(), CHILD), frozenset({"calls", "buffers", "parameters"}), preserve="all")


@pytest.fixture
def judge(monkeypatch, tmp_path):
    def run(stage, lines, program=PROGRAM):
        monkeypatch.setitem(script.STAGES, stage, lines)
        written = script.write(program, render(program, None), stage)
        raised = execute._run(written.text, tmp_path / "program.py").raised
        return raised and (symptoms.refusal(raised) or symptoms.of_exception(written, raised))

    return run


def after(expression):
    return f"staged.register_forward_hook(lambda module, args, result: {expression})"


@pytest.mark.parametrize(
    ("line", "subject"),
    [
        ("pass", None),
        (after("result + 1e-6"), None),
        (after("result + 1e-3"), "wrong values"),
        (after("result + (call == 2)"), "wrong values"),
        (after("result.double()"), "wrong values"),
        (after("(result,)"), "wrong values"),
        (after("[args[0].detach().add_(1), result][1]"), "wrong values"),
        (after("[module.m1.buf.add_(call == 2), result][1]"), "wrong values"),
        (after("2 * result - result.detach()"), "wrong gradients"),
        ("staged.m1.weight.register_hook(lambda gradient: 2 * gradient)", "wrong gradients"),
        ("staged.m1.register_buffer('buf', staged.m1.buf, persistent=False)", "missing keys"),
        ("staged.register_buffer('more', torch.ones(1))", "extra keys"),
        ("nn.Dropout(2)", "ValueError in __init__"),
    ],
)
def test_against_an_eager_copy(judge, line, subject):
    symptom = judge("compile", ["staged = Model()", line])
    assert (symptom and symptom.subject) == (subject and f"compile: {subject}")


@pytest.mark.parametrize(
    ("lines", "subject"),
    [
        ([], None),
        # The two faults cancel in the whole model.
        (
            [
                "staged.m1.register_forward_hook(lambda module, args, result: result + 1)",
                after("result - 1"),
            ],
            "unflatten: wrong after a swap",
        ),
    ],
)
def test_a_submodule_swapped_for_the_original(judge, lines, subject):
    program = dataclasses.replace(PROGRAM, families=frozenset({"calls", "buffers"}))
    stage = "; ".join(["staged = torch.export.unflatten(ep)", *lines])
    symptom = judge("unflatten", [stage], program)
    assert (symptom and symptom.subject) == subject


def test_a_submodule_called_alone(judge, monkeypatch):
    def unflatten(ep, real=torch.export.unflatten):
        staged = real(ep)
        staged.m1.register_forward_hook(lambda module, args, result: result + 1)
        staged.register_forward_hook(lambda module, args, result: result - 1)
        return staged

    monkeypatch.setattr(torch.export, "unflatten", unflatten)
    assert judge("unflatten", script.STAGES["unflatten"]).subject == "unflatten: wrong alone"


def test_a_documented_refusal_is_no_failure(judge):
    writing = "lambda t: t.add_(1)"
    lines = [
        "class Writes(nn.Module):",
        "    def forward(self, x):",
        f"        return torch.cond(x.sum() > 0, {writing}, {writing}, (x,))",
        "torch.export.export(Writes(), (torch.ones(2),)).run_decompositions()",
    ]
    assert isinstance(judge("compile", lines), symptoms.Refusal)


def test_compiling_an_operator_that_has_no_backward_is_no_failure(judge):
    lines = [
        "from tests.fuzz.operators import inference_only",
        "compiled = torch.compile(lambda x: inference_only(x), backend='aot_eager')",
        "compiled(torch.ones(2, requires_grad=True))",
    ]
    assert "no autograd formula" in judge("compile", lines).words
