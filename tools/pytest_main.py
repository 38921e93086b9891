"""Runs pytest as a Bazel test: with Bazel's shards, --test_filter and XML output."""

import os
import sys
from pathlib import Path

import pytest

_CONFIG_FILES = ("pytest.ini", "pyproject.toml")


class Shard:
    """A pytest plugin that keeps every `count`th test, from `index` on."""

    def __init__(self, index: int, count: int) -> None:
        self._index = index
        self._count = count
        self.others_have_tests = False

    # Last, so that the shards divide what the filter has left.
    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        others = [item for i, item in enumerate(items) if i % self._count != self._index]
        self.others_have_tests = bool(others)
        items[:] = items[self._index :: self._count]
        config.hook.pytest_deselected(items=others)


def main() -> int:
    # Left to itself, pytest looks for its configuration in every folder above the runfiles.
    config = next((name for name in _CONFIG_FILES if Path(name).exists()), os.devnull)
    options = ["-c", config, "--rootdir=.", "--confcutdir=.", "--import-mode=importlib", "-ra"]
    options += ["-p", "opvet._pytest.plugin", "-p", "no:cacheprovider"]
    if xml := os.environ.get("XML_OUTPUT_FILE"):
        options.append(f"--junitxml={xml}")
    if expression := os.environ.get("TESTBRIDGE_TEST_ONLY"):
        options += ["-k", expression]
    if scratch := os.environ.get("TEST_TMPDIR"):
        options.append(f"--basetemp={scratch}/pytest")
    if status_file := os.environ.get("TEST_SHARD_STATUS_FILE"):
        Path(status_file).touch()

    shard = Shard(
        int(os.environ.get("TEST_SHARD_INDEX", 0)), int(os.environ.get("TEST_TOTAL_SHARDS", 1))
    )
    status = pytest.main([*options, *sys.argv[1:]], plugins=[shard])
    if status == pytest.ExitCode.NO_TESTS_COLLECTED and shard.others_have_tests:
        return pytest.ExitCode.OK
    return status


if __name__ == "__main__":
    sys.exit(main())
