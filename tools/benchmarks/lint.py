"""Times `opvet.lint` against a bare `ast.parse` of the same files. See docs/benchmarks.md."""

import argparse
import ast
import functools
import gc
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

import opvet
from tools.benchmarks.timing import Call, cpu_time, interleaved

_COPIES = 10
_SHELL_RUNS = 11


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="unpacked libraries")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    folders: list[Path] = options.folders

    print(f"{'':16} {'parse, s':>9} {'lint, s':>8} {'ratio':>6}")
    totals = {"parse": 0.0, "lint": 0.0}
    for folder in folders:
        report = opvet.lint(folder)
        calls: dict[str, Call] = {
            "parse": functools.partial(_parse, folder),
            "lint": _linter([folder]),
        }
        seconds = interleaved(calls, turns=options.turns, timer=_collected)
        totals = {name: totals[name] + seconds[name] for name in totals}
        _row(folder.name, seconds, f"{len(report.findings)} findings; {report.results[-1].detail}")
    _row("all", totals, "")
    _growth(folders)
    _one_file(folders)


def _row(name: str, seconds: dict[str, float], remark: str) -> None:
    parse, lint = seconds["parse"], seconds["lint"]
    print(f"{name:16} {parse:9.2f} {lint:8.2f} {lint / parse:6.2f}  {remark}", flush=True)


def _parse(folder: Path) -> None:
    for file in folder.rglob("*.py"):
        ast.parse(file.read_bytes())


def _linter(paths: Sequence[Path]) -> Call:
    def run() -> None:
        opvet.lint(paths)
        gc.collect()  # The linter pauses the collector, and pays here for freeing its trees.

    return run


def _collected(call: Call, count: int) -> float:
    gc.collect()
    return cpu_time(call, count)


def _growth(folders: Sequence[Path]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for copy in range(_COPIES):
            for folder in folders:
                shutil.copytree(folder, Path(scratch, str(copy), folder.name))
        one, everything = Path(scratch, "0"), Path(scratch)
        found = len(opvet.lint(one).findings)
        small = _collected(_linter([one]), 1)
        gc.collect()
        start = time.process_time()
        report = opvet.lint(everything)
        gc.collect()
        large = time.process_time() - start
    if not found or len(report.findings) != _COPIES * found:
        sys.exit(f"one copy has {found} findings, and {_COPIES} have {len(report.findings)}")
    print(f"{_COPIES} copies take {large / small:.1f} times as long as one")


def _one_file(folders: Sequence[Path]) -> None:
    """The largest file that has a finding, so that the rules are known to have run."""
    places = (finding.location for finding in opvet.lint(folders).findings)
    file = max((Path(place.path) for place in places if place), key=lambda p: p.stat().st_size)
    command = [sys.executable, "-m", "opvet", "lint", str(file)]
    walls, cpus = [], []
    with tempfile.TemporaryDirectory() as bytecode:  # An installed package has its own.
        env = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        for _ in range(_SHELL_RUNS):
            before, start = os.times(), time.perf_counter()
            done = subprocess.run(command, capture_output=True, env=env)
            walls.append(time.perf_counter() - start)
            cpus.append(sum(os.times()[2:4]) - sum(before[2:4]))
            if file.name.encode() not in done.stdout:
                sys.exit(f"{file} alone gave no finding")
    wall, cpu = statistics.median(walls), statistics.median(cpus)
    print(
        f"{file} ({file.stat().st_size >> 10} KiB) from the shell: {wall:.2f} s, {cpu:.2f} s of CPU"
    )


if __name__ == "__main__":
    main()
