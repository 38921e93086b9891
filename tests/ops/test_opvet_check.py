"""opvet.check finds nothing in the worked operators, and finds the example's planted fault."""

import subprocess
import sys

import pytest
import torch

import opvet
from csrc.ops.gated_delta_rule.ops import gated_delta_rule
from csrc.ops.rms_norm.ops import fused_add_rms_norm, rms_norm
from tests.ops.helpers import gated_delta_rule_inputs, norm_inputs
from tools import simulated_gpu

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def assert_sound(fn, args, kwargs=None, *, decided=("mutation", "alias", "gradient")):
    small = {"max_bytes": 256 << 10}
    if simulated_gpu.is_active():  # A simulated kernel takes seconds on what a GPU does at once.
        small = {"vary": ["grads", "sizes"], "max_bytes": 32 << 10}
    # The float32 example is varied into the other dtypes, at other sizes too.
    options = small if args[0].dtype == torch.float32 else {"vary": False}
    report = opvet.check(fn, args, kwargs, **options)
    assert not report.findings, str(report)
    # No finding is not enough: a check that was skipped or inconclusive has none either.
    passed = {result.check for result in report.results if result.status == "passed"}
    assert passed >= set(decided), str(report)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rms_norm(opvet_device, dtype):
    assert_sound(rms_norm, norm_inputs(1, 19, 70, opvet_device, training=True, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fused_add_rms_norm_in_inference(opvet_device, dtype):
    inputs = norm_inputs(2, 19, 70, opvet_device, training=False, dtype=dtype)
    assert_sound(fused_add_rms_norm, inputs, decided=("mutation", "alias"))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fused_add_rms_norm_in_training(opvet_device, dtype):
    assert_sound(
        fused_add_rms_norm, norm_inputs(2, 19, 70, opvet_device, training=True, dtype=dtype)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gated_delta_rule(opvet_device, dtype):
    *tokens, state = gated_delta_rule_inputs((2, 11, 3, 8, 12), opvet_device, dtype)
    kwargs = {"initial_state": state, "output_final_state": True}
    assert_sound(gated_delta_rule, tuple(tokens), kwargs)


def test_the_first_example_prints_both_reports():
    command = [sys.executable, "-m", "examples.first_check"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    sound, faulty = run.stdout.split("A softmax that overwrites its input")
    assert "passed" in sound and "error[" not in sound
    assert "error[undeclared-mutation]" in faulty and "`logits`" in faulty
