"""Runs the tests, compute-sanitizer and the benchmarks on a GPU. Needs no Bazel and no network."""

import argparse
import fnmatch
import itertools
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tools import count_tests

_ROOT = Path(__file__).absolute().parents[1]
_PYTEST = (sys.executable, "-m", "pytest", "-ra", "--durations=10", "-p", "no:cacheprovider")
_NO_TESTS_COLLECTED = 5

_KERNEL_TESTS = (
    "tests/kernels",
    "tests/ops",
    # A sanitizer makes launches wait, and CUDA graphs need the caching allocator.
    "--ignore=tests/kernels/test_streams.py",
    # These launch the same kernels again, thousands of times.
    "--ignore=tests/ops/test_opvet_check.py",
)
_OUR_KERNELS = ("--kernel-name", "kns=opvet")
_SANITIZER_FLAGS = {
    # torch probes the driver with calls that are meant to fail.
    "memcheck": ("--padding", "256", "--report-api-errors", "no"),
    "racecheck": _OUR_KERNELS,
    "synccheck": _OUR_KERNELS,
    "initcheck": (),  # It has to see the writes of torch's kernels too.
}
_BENCHMARK_FLAGS = {"fingerprint": ["--device=cuda"], "watch": ["--device=cuda"]}
# They read downloaded libraries, need the simulated GPU, or use only the CPU.
_BENCHMARKS_LEFT_OUT = {"lint", "launches", "field", "laws", "pairs", "ranks", "reproducers"}

Outcome = Literal["PASSED", "FAILED", "SKIPPED"]


class Unfit(Exception):
    """The CUDA kernels cannot run on this machine."""


@dataclass(frozen=True)
class Machine:
    arch: str
    sanitizer: str


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    is_pytest: bool = False  # Only these run side by side.


def this_machine() -> Machine:
    sys.path.insert(0, str(_ROOT / "python"))
    import torch

    from opvet._native import toolchain
    from opvet._pytest import devices

    if not torch.cuda.is_available():
        raise Unfit(f"torch {torch.__version__} sees no GPU")
    if isinstance(nvcc := toolchain.find_nvcc(), str):
        raise Unfit(f"opvet would be built without its CUDA kernels: {nvcc}")
    beside_nvcc = shutil.which("compute-sanitizer", path=Path(nvcc.path).resolve().parent)
    return Machine(devices.local_archs()[-1], beside_nvcc or "compute-sanitizer")


def steps_for(machine: Machine, root: Path) -> Iterator[Step]:
    yield Step("environment", [sys.executable, "-m", "torch.utils.collect_env"])
    yield Step("build", [sys.executable, "-m", "opvet", "build"])
    # A process for each folder: after an illegal access, CUDA fails every later call.
    tests = root / "tests"
    for name in sorted({path.relative_to(tests).parts[0] for path in tests.rglob("test_*.py")}):
        yield Step(f"tests-{name}", [*_PYTEST, f"tests/{name}"], is_pytest=True)
    for tool, flags in _SANITIZER_FLAGS.items():
        sanitizer = [machine.sanitizer, "--tool", tool, "--error-exitcode", "1", *flags]
        sanitizer += ["--target-processes", "application-only"]  # Not the compilers.
        yield Step(
            f"sanitizer-{tool}",
            [*sanitizer, *_PYTEST, f"--opvet-arch={machine.arch}", *_KERNEL_TESTS],
            # Otherwise an overrun stays inside one of the allocator's large blocks.
            {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
            is_pytest=True,
        )
    for path in sorted(root.glob("tools/benchmarks/*.py")):
        is_program = '__name__ == "__main__"' in path.read_text("utf-8")
        if is_program and path.stem not in _BENCHMARKS_LEFT_OUT:
            module = [sys.executable, "-m", f"tools.benchmarks.{path.stem}"]
            yield Step(f"benchmark-{path.stem}", [*module, *_BENCHMARK_FLAGS.get(path.stem, [])])


def run_step(step: Step, logs: Path, timeout: float) -> tuple[Outcome, str]:
    report = logs / f"{step.name}.xml"
    report.unlink(missing_ok=True)
    command = [*step.command, f"--junitxml={report}"] if step.is_pytest else step.command
    paths = filter(None, [str(_ROOT / "python"), os.environ.get("PYTHONPATH")])
    variables = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", **step.variables}
    with (logs / f"{step.name}.log").open("w", encoding="utf-8") as log:
        print(
            shlex.join(["env", *map("=".join, variables.items()), *command]), file=log, flush=True
        )
        try:
            status = subprocess.run(
                command,
                cwd=_ROOT,
                env=os.environ | variables,
                stdout=log,
                stderr=subprocess.STDOUT,
                timeout=timeout,
                check=False,
            ).returncode
        except FileNotFoundError:
            return "FAILED", f"found no {command[0]}"
        except subprocess.TimeoutExpired:
            return "FAILED", f"stopped after {timeout:g} s"
    if not report.exists():
        passed = status == 0 and not step.is_pytest
        return "PASSED" if passed else "FAILED", f"exit status {status}"
    counts = count_tests.summary([report])
    if status not in (0, _NO_TESTS_COLLECTED):
        return "FAILED", f"{counts}; exit status {status}"
    return "SKIPPED" if counts.startswith("0 passed") else "PASSED", counts


def run_all(steps: Sequence[Step], logs: Path, *, jobs: int, timeout: float) -> bool:
    """The summary grows step by step, so that a run that is cut off leaves one too."""
    logs.mkdir(parents=True, exist_ok=True)
    outcomes: list[Outcome] = []
    with (logs / "summary.txt").open("w", encoding="utf-8", buffering=1) as summary:

        def run(step: Step) -> Outcome:
            started = time.monotonic()
            outcome, detail = run_step(step, logs, timeout)
            line = f"{outcome:8}{step.name:28}{time.monotonic() - started:5.0f} s  {detail}\n"
            summary.write(line)
            print(line, end="", flush=True)
            return outcome

        for side_by_side, group in itertools.groupby(steps, lambda step: step.is_pytest):
            with ThreadPoolExecutor(jobs if side_by_side else 1) as pool:
                outcomes += pool.map(run, group)
    return "FAILED" not in outcomes and "PASSED" in outcomes


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m tools.gpu_pass", description=__doc__)
    parser.add_argument("logs", type=Path, help="the folder for summary.txt and each step's log")
    parser.add_argument(
        "--only",
        nargs="+",
        default=["*"],
        metavar="STEP",
        help="names or patterns, such as tests-kernels 'sanitizer-*' 'benchmark-*'",
    )
    parser.add_argument("--jobs", type=int, default=4, help="test processes at once (default: 4)")
    parser.add_argument("--timeout", type=float, default=3600, help="a step's seconds (3600)")
    options = parser.parse_args(argv)
    if options.jobs < 1 or not options.timeout > 0:
        parser.error("--jobs and --timeout must be positive")
    try:
        steps = {step.name: step for step in steps_for(this_machine(), _ROOT)}
    except Unfit as reason:
        parser.exit(2, f"The GPU pass cannot run here: {reason}.\n")
    chosen = set()
    for pattern in options.only:
        if not (names := fnmatch.filter(steps, pattern)):
            parser.error(f"{pattern!r} matches none of {', '.join(steps)}")
        chosen.update(names)
    ordered = [step for name, step in steps.items() if name in chosen]
    passed = run_all(ordered, options.logs.absolute(), jobs=options.jobs, timeout=options.timeout)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
