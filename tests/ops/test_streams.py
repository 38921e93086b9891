"""The worked operators keep to the current stream and their inputs' device, and can be captured."""

import pytest

import opvet
from csrc.ops.gated_delta_rule.ops import gated_delta_rule
from csrc.ops.rms_norm.ops import fused_add_rms_norm, rms_norm
from tests.ops.helpers import gated_delta_rule_inputs, norm_inputs


def with_state(q, k, v, g, beta, state):
    return gated_delta_rule(q, k, v, g, beta, initial_state=state, output_final_state=True)


CALLS = {
    "rms_norm": (rms_norm, lambda device: norm_inputs(1, 3, 10, device, training=True)),
    "fused_in_inference": (fused_add_rms_norm, lambda device: norm_inputs(2, 3, 10, device, False)),
    "fused_in_training": (fused_add_rms_norm, lambda device: norm_inputs(2, 3, 10, device, True)),
    "gated_delta_rule": (
        with_state,
        lambda device: gated_delta_rule_inputs((1, 2, 1, 4, 4), device),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_streams_graphs_and_devices(opvet_device, name):
    if opvet_device.type != "cuda":
        pytest.skip("needs a GPU, or the simulated one")
    fn, make = CALLS[name]
    report = opvet.check(fn, make(opvet_device), only=["streams"], vary=False, strict=True)
    *left_out, result = report.results
    assert result.status == "passed" and "replayed on new values" in result.detail, str(report)
    assert all("no second GPU" in row.detail for row in left_out), str(report)
