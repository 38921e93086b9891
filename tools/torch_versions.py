"""Runs the tests under plain pytest on several releases of torch."""

import argparse
import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tools import conda_packages, count_tests

VERSIONS = ("2.13.0", "2.16.0")

_ROOT = Path(__file__).absolute().parents[1]
_VERSION = re.compile(r"\d+\.\d+\.\d+[\w.+]*")
_WHICH_TORCH = "import importlib.metadata as m; print(m.version('torch'))"


def environment_with(version: str) -> Path:
    """The interpreter of a cached environment: requirements.lock, but for its torch."""
    lines = (_ROOT / "requirements.lock").read_text("utf-8").splitlines()
    others = [line for line in lines if line and not line.startswith(("#", "torch=="))]
    key = hashlib.sha256(repr([sys.version, others]).encode()).hexdigest()[:8]
    folder = conda_packages.tools_folder() / f"torch{version}-{key}"
    python, complete = folder / "bin/python", folder / ".complete"
    if not complete.exists():
        print(f"Installing torch {version} into {folder}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        # torch comes last and alone, so that pip may move a pin that this release cannot take.
        for packages in (others, [f"torch=={version}"]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        complete.touch()
    return python


def run_tests(target: str, arguments: Sequence[str]) -> tuple[bool, str]:
    """Whether they passed, and a line for the summary."""
    try:
        python = environment_with(target) if _VERSION.fullmatch(target) else Path(target)
        found = subprocess.check_output([python, "-c", _WHICH_TORCH], text=True).strip()
    except subprocess.CalledProcessError:
        return False, f"{target}: found no torch to test; see the error above"
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "junit.xml")
        command = [str(python), "-m", "pytest", *arguments, f"--junitxml={report}"]
        status = subprocess.run(command, check=False).returncode
        counts = count_tests.summary([report]) if report.exists() else "pytest left no report"
    failure = f" (exit status {status})" if status else ""
    return status == 0, f"torch {found}: {counts}{failure}"


def _target(text: str) -> str:
    if _VERSION.fullmatch(text):
        return text
    if found := shutil.which(text):
        return str(Path(found).absolute())
    raise argparse.ArgumentTypeError(
        f"{text!r} is neither a version such as {VERSIONS[0]} nor an interpreter"
    )


def main(argv: Sequence[str]) -> int:
    usage = "python -m tools.torch_versions [TORCH ...] [-- PYTEST_ARGUMENT ...]"
    parser = argparse.ArgumentParser(usage=usage, description=__doc__)
    parser.add_argument(
        "targets",
        metavar="TORCH",
        type=_target,
        nargs="*",
        default=VERSIONS,
        help=f"a version to install, or an interpreter to use (default: {' '.join(VERSIONS)})",
    )
    split = argv.index("--") if "--" in argv else len(argv)
    results = []
    for target in parser.parse_args(argv[:split]).targets:
        print(f"==== {target}", flush=True)
        results.append(run_tests(target, argv[split + 1 :]))
    for passed, line in results:
        print("PASSED" if passed else "FAILED", line)
    return 0 if all(passed for passed, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
