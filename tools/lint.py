"""Runs the formatters and linters over the checkout: `tools/bazel run //tools:lint [-- --fix]`."""

import argparse
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from tools import conda_packages

_BUILDIFIER = "buildifier==8.5.1"
# These warnings ask for rules_cc and rules_python in place of Bazel's built-in rules.
_BUILDIFIER_EXEMPTIONS = (
    "native-cc-binary",
    "native-cc-common",
    "native-cc-info",
    "native-cc-library",
    "native-cc-test",
    "native-py",
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", action="store_true", help="rewrite what can be fixed")
    fix = parser.parse_args().fix
    os.chdir(os.environ["BUILD_WORKSPACE_DIRECTORY"])
    # mypy would take the runfiles on this path for installed packages, and not check them.
    os.environ.pop("PYTHONPATH")

    scripts = Path(sysconfig.get_path("scripts"))
    python = _files("*.py", "tools/bazel")
    commands: dict[str, list[str | Path]] = {
        "ruff check": [scripts / "ruff", "check", "--fix" if fix else "--no-fix", *python],
        "ruff format": [scripts / "ruff", "format", *([] if fix else ["--diff"]), *python],
        "clang-format": [
            scripts / "clang-format",
            *(["-i"] if fix else ["--dry-run", "--Werror"]),
            *_files("*.cc", "*.cu", "*.cuh", "*.h"),
        ],
        "buildifier": [
            conda_packages.prefix_with(_BUILDIFIER) / "bin/buildifier",
            *(["-mode=fix", "-lint=fix"] if fix else ["-mode=check", "-lint=warn"]),
            "-warnings=" + ",".join(f"-{name}" for name in _BUILDIFIER_EXEMPTIONS),
            *_files("*.bazel", "*.bzl", "*.BUILD", "*WORKSPACE"),
        ],
        "mypy": [scripts / "mypy"],
    }
    failed = []
    for name, command in commands.items():
        print(f"== {name}", flush=True)
        if subprocess.run(command, check=False).returncode != 0:
            failed.append(name)
    print(f"Failed: {', '.join(failed)}" if failed else "No findings.")
    return 1 if failed else 0


def _files(*patterns: str) -> list[str]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *patterns]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [name for name in listing.split("\0") if Path(name).is_file()]


if __name__ == "__main__":
    sys.exit(main())
