"""examples/downstream, which has opvet as an external repository."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

# What Bazel's own module depends on, and no target here uses.
UNUSED_MODULES = [
    "apple_support",
    "buildozer",
    "protobuf",
    "rules_java",
    "rules_license",
    "rules_proto",
    "zlib",
]
# Bazel carries a copy of the module `platforms`, but not its MODULE.bazel.
HOST_PLATFORM = 'use_repo(use_extension("//host:extension.bzl", "host_platform"), "host_platform")'


@pytest.fixture(scope="module")
def bazel(shell, checkout):
    """It takes this interpreter, which saves installing torch again."""

    def bazel(*arguments):
        workspace = checkout / "examples/downstream"
        command = [checkout / "tools/bazel", *arguments]
        return shell(*command, cwd=workspace, OPVET_PYTHON=sys.executable)

    yield bazel
    bazel("shutdown")


def statuses(output):
    found = re.findall(r"^//\w+:(\w+) +(?:\(.*\) )?([A-Z]+)", output, re.MULTILINE)
    # Whether there is such a target depends on this machine's GPU.
    return {name: status for name, status in found if not name.endswith("_is_not_in_archs")}


def test_its_tests_pass(bazel):
    assert statuses(bazel("test", "//...", "--gpus=none", "--compilation_mode=fastbuild")) == {
        "lint_test": "PASSED",
        "softsign_test_cpu": "PASSED",
        "softsign_test_sm80": "SKIPPED",
        "softsign_test_sm90": "SKIPPED",
        "softsign_test_sm100": "SKIPPED",
        "trainer": "PASSED",
    }


def test_only_the_run_of_a_gpu_test_asks_for_a_gpu_worker(bazel):
    query = ["deps(//softsign:softsign_test_sm90)", "--gpus=sm90", "--noinclude_artifacts"]
    output = bazel("aquery", *query, "--noinclude_commandline", "--output=jsonproto")
    graph, _ = json.JSONDecoder().raw_decode(output, output.index("\n{") + 1)
    on_gpu = {"key": "gpu", "value": "sm90"}
    kinds = [(a["mnemonic"], on_gpu in a.get("executionInfo", ())) for a in graph["actions"]]
    assert ("CppCompile", False) in kinds
    assert [kind for kind, gpu in kinds if gpu] == ["TestRunner"]


def test_it_works_as_a_bzlmod_module(bazel, tmp_path):
    """Without a registry: the stand-ins of opvet_offline_rules become modules."""
    bazel("build", "--nobuild", "//softsign:lint_test")
    external = Path(bazel("info", "output_base").splitlines()[-1], "external")
    for name in ["platforms", "rules_cc", "rules_python"]:
        shutil.copytree(external / name, tmp_path / name)
    for name in UNUSED_MODULES:
        (tmp_path / name).mkdir()
    flags = ["--config=bzlmod", "--lockfile_mode=off", f"--registry={tmp_path.as_uri()}"]
    for module in tmp_path.iterdir():
        rest = HOST_PLATFORM if module.name == "platforms" else ""
        (module / "MODULE.bazel").write_text(f'module(name = "{module.name}")\n{rest}')
        flags.append(f"--override_module={module.name}={module}")

    # Compiling everything again would take minutes.
    bazel("build", *flags, "--nobuild", "--gpus=sm90", "//...")
    assert statuses(bazel("test", *flags, "//softsign:lint_test")) == {"lint_test": "PASSED"}
