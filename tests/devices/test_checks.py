"""The checks and the variations on a GPU. No case that opvet makes up may spoil the context."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import opvet
from tests.faults.kit import all_pairs
from tests.support.planted import randn, too_steep
from tests.support.reports import check, verdicts

pytestmark = pytest.mark.filterwarnings("ignore")
# One for each code, among those whose kernels use no NumPy and no tensor of the CPU.
PAIRS = [
    "guard_reads_past_the_arguments",
    "returns_early_on_one_unused_result",
    "weight_gradient_in_the_activations_dtype",
    "cotangent_masked_in_place",
    "gradient_built_in_the_result",
    "private_buffer_scaled_in_place",
    "result_saved_through_data",
    "results_returned_in_a_list",
    "inference_path_drops_the_bias",
    "no_grad_path_drops_the_bias",
    "fake_is_right_for_squares",
    "no_fake_kernel",
    "backward_takes_another_path_when_traced",
    "weight_of_ones_is_left_out",
    "norm_of_a_zero_row",
    "accumulator_from_empty",
    "result_kept_on_ctx",
    "softmax_without_the_maximum",
    "variance_from_raw_moments",
    "one_result_buffer_for_each_shape",
    "statistics_kept_on_the_class",
    "setting_kept_in_a_global",
    "packed_weight_cached_by_address",
    "counter_is_never_reset",
    "global_setting_not_put_back",
    "upcast_returns_the_input",
    "read_only_argument_declared_written",
    "shortcut_returns_the_input",
    "gradients_keyed_by_address",
]


def on(device, call):
    def moved(value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().to(device).requires_grad_(value.requires_grad)

    return dataclasses.replace(call, args=tuple(map(moved, call.args)))


@pytest.mark.parametrize("name", PAIRS)
def test_a_pair(gpu, name):
    pair = all_pairs()[name]
    options = {"vary": [pair.trigger] if pair.trigger else False, "ignore": ["streams"]}
    faulty, sound = (on(gpu, pair.twin(bug)) for bug in (True, False))
    with gpu:
        assert [f.code for f in faulty.check(**options).findings] == [pair.code]
        assert not sound.check(**options).findings


def test_a_device_that_is_not_current(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = randn(3, 4, device=torch.device("cuda", (gpu.index + 1) % torch.cuda.device_count()))
    assert not check(torch.sin, x).findings
    assert verdicts(check(too_steep, x, only=["gradient"])) == [("error", "gradient-mismatch", "x")]


def test_a_default_device(gpu):
    args = randn(4, 4, device=gpu), torch.tensor([3, 0, 3], device=gpu)
    with gpu:
        report = check(lambda x, i: x[i], *args, only=["mutation"], vary=["sizes", "values"])
    assert not report.findings and len(report.variations) > 10


def test_risky_cases_are_listed_and_not_run(gpu):
    def vectorised(x, labels, dim=1, ignore_index=-100):
        if x.data_ptr() % 16:
            x[torch.tensor([len(x)], device=x.device)]
        return F.cross_entropy(x.movedim(dim, 1), labels, ignore_index=ignore_index)

    args = randn(4, 12, device=gpu), torch.tensor([11, -1, 0, 7], device=gpu)
    options = {"only": ["mutation", "layout"], "vary": ["defaults", "layouts", "scalars"]}
    report = opvet.check(vectorised, args, {"ignore_index": -1}, **options)
    risky = {one.description for one in report.variations if "isolate=True" in one.detail}
    assert {"dim is 0", "ignore_index is left out", "x is offset by one element"} <= risky
    assert ("x is offset by 16 elements", "tried") in {
        (a.description, a.status) for a in report.variations
    }


def test_a_builder_is_seeded_on_the_device(gpu):
    def inputs(rows=4):
        return (torch.randn(rows, 3, device=gpu),)

    def run():
        return opvet.check(
            lambda x: x + (len(x) == 3),
            inputs,
            reference=torch.clone,
            only=["reference"],
            vary=["sizes"],
            raise_exception=False,
        )

    (finding,) = run().findings
    assert "inputs(rows=3)" in str(finding) and run().findings == [finding]


def test_a_backward_graph(gpu):
    graph = opvet.backward_graph(torch.sin, (randn(3, device=gpu),))
    assert "cos" in str(graph)
