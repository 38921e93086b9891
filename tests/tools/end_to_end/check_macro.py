"""The targets that opvet_test makes, as Bazel reports them."""

import re

from tools import count_tests

SAMPLE = "//tests/tools/end_to_end:sample"
BAZEL_TEST = ("tools/bazel", "test")
BUILD_FAILED, TESTS_FAILED = 1, 3  # Bazel's exit codes


def statuses(output):
    return dict(re.findall(rf"^{SAMPLE}_(\w+) +(?:\(.*\) )?([A-Z]+)", output, re.MULTILINE))


def test_absent_gpus_are_skipped_and_the_shards_run_each_filtered_test_once(shell, tmp_path):
    events = tmp_path / "events.json"
    options = ["--gpus=none", "--test_filter=not wasp", f"--build_event_json_file={events}"]
    output = shell(*BAZEL_TEST, SAMPLE, *options)
    assert statuses(output) == {"cpu": "PASSED"} | dict.fromkeys(
        ["sm80", "sm90", "sm100"], "SKIPPED"
    )
    per_shard = [count_tests.summary([report]) for report in count_tests.reports_in(events)]
    assert per_shard == ["1 passed, 0 failed, 0 skipped"] * 2


def test_a_declared_gpu_that_is_not_there_fails(shell):
    targets = [f"{SAMPLE}_sm80", f"{SAMPLE}_sm90"]
    output = shell(*BAZEL_TEST, *targets, "--gpus=sm86,sm90", status=TESTS_FAILED)
    assert statuses(output) == {"sm80": "SKIPPED", "sm90": "FAILED"}
    assert "these tests are for sm90" in output


def test_a_misspelt_gpu_is_refused(shell):
    assert 'not "sm_90"' in shell(*BAZEL_TEST, SAMPLE, "--gpus=sm_90", status=BUILD_FAILED)


def test_targets_carry_what_remote_execution_needs(shell):
    rule = shell("tools/bazel", "query", "--output=build", f"{SAMPLE}_sm90")
    assert 'exec_properties = {"test.gpu": "sm90"}' in rule
    assert 'tags = ["gpu", "manual", "sm90"]' in rule
