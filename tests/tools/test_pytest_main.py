import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tools import pytest_main


@pytest.fixture
def run(tmp_path):
    """Runs three tests as Bazel would, and returns the exit status and the tests in the XML."""
    folder = tmp_path / "runfiles"
    folder.mkdir()
    (folder / "test_three.py").write_text(
        "def test_ant(): pass\ndef test_bee(): pass\ndef test_broken(): assert False\n"
    )

    def run(**variables):
        xml = tmp_path / "test.xml"
        environment = {"PYTHONPATH": os.environ["PYTHONPATH"], "XML_OUTPUT_FILE": xml}
        environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **variables}
        command = [sys.executable, pytest_main.__file__, "test_three.py"]
        status = subprocess.run(command, cwd=folder, env=environment).returncode
        return status, [case.get("name") for case in ElementTree.parse(xml).iter("testcase")]

    return run


def shard(index, count):
    return {"TEST_SHARD_INDEX": str(index), "TEST_TOTAL_SHARDS": str(count)}


def test_shards_divide_the_tests(run, tmp_path):
    status_file = tmp_path / "status"
    assert run(**shard(0, 2)) == (1, ["test_ant", "test_broken"])
    assert run(**shard(1, 2), TEST_SHARD_STATUS_FILE=status_file) == (0, ["test_bee"])
    assert status_file.exists()


def test_a_shard_that_the_filter_leaves_empty_passes(run):
    assert run(**shard(0, 2), TESTBRIDGE_TEST_ONLY="bee") == (0, ["test_bee"])
    assert run(**shard(1, 2), TESTBRIDGE_TEST_ONLY="bee") == (0, [])


@pytest.mark.parametrize("sharding", [{}, shard(1, 2)])
def test_a_filter_that_matches_nothing_fails(run, sharding):
    assert run(**sharding, TESTBRIDGE_TEST_ONLY="wasp") == (pytest.ExitCode.NO_TESTS_COLLECTED, [])


def test_files_above_the_runfiles_are_not_read(run, tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-flag\n")
    (tmp_path / "conftest.py").write_text("raise SystemExit(9)")
    assert run(TESTBRIDGE_TEST_ONLY="ant") == (0, ["test_ant"])
