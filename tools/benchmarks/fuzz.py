"""The fuzzer's rate, the generator's share of its time, and its memory, on the base families.

Needs Linux: the workers are children of a fork server, so their time is read from /proc.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

from hypothesis.configuration import set_hypothesis_home_dir

from opvet._fuzz.campaign import Campaign
from opvet._fuzz.generate import Generator
from opvet._fuzz.model import render
from opvet._fuzz.plan import Plan
from opvet._fuzz.program import BASE_FAMILIES
from opvet._fuzz.script import write
from opvet._report.triage import Triage

_STAGE = "unflatten"
# Known faults are not shrunk, so the rate is that of a run that finds little.
_KNOWN = Path(__file__).parents[2] / "tests/fuzz/known_findings.json"
_PARTS = 4
_PROGRAMS_PER_LINE = 100
# Fields of /proc/PID/stat, counted from the one after the name.
_PARENT, _TIMES, _RESIDENT = 1, slice(11, 15), 21


class Meter:
    """Reads the CPU time and the memory of all three processes after each program."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.main: list[float] = []
        self.worker: list[float] = []

    def read(self, done: int, description: str) -> None:
        for child in multiprocessing.active_children():  # None just after a crash.
            worker = _stat(child.pid)
            server = _stat(worker[_PARENT])  # Its times include those of the earlier workers.
            ticks = sum(map(int, worker[_TIMES] + server[_TIMES]))
            self.seconds.append(time.process_time() + ticks / os.sysconf("SC_CLK_TCK"))
            self.main.append(_megabytes(_stat("self")))
            self.worker.append(_megabytes(worker))
        if done % _PROGRAMS_PER_LINE == 0:
            memory = f"{self.main[-1]:.0f} + {max(self.worker[-_PROGRAMS_PER_LINE:]):.0f} MiB"
            print(f"{done}: {self.seconds[-1]:.0f} s, {memory}, {description}", file=sys.stderr)


def _stat(pid: object) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def _megabytes(stat: list[str]) -> float:
    return int(stat[_RESIDENT]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def _generator_seconds(plan: Plan) -> float:
    """Draws and renders the same programs again, with nothing else."""
    generator = Generator(plan.seed, plan.families, frozenset(), operator=False)
    start = time.process_time()
    for index in plan.indices:
        program = generator.program(index)
        write(program, render(program, None), _STAGE)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    meter = Meter()
    with tempfile.TemporaryDirectory() as folder:
        set_hypothesis_home_dir(folder)
        plan = Plan(
            out=Path(folder),
            programs=options.programs,
            seed=options.seed,
            families=BASE_FAMILIES,
            stages=(_STAGE,),
            timeout=900,
        )
        campaign = Campaign(plan, Triage("fuzz", _KNOWN, start=Path(folder)))
        campaign.run(meter.read)
        generating = _generator_seconds(plan)
        print(campaign.report())
        for cause in campaign.causes:
            print(f"\n{cause.path.read_text()}")
    if campaign.compared < plan.programs:
        raise SystemExit("some programs were not compared with eager, so the rate means nothing")

    total = meter.seconds[-1]
    print(f"{plan.programs} programs in {total:.0f} s of CPU time, start and shrinking included")
    print(f"rate       {plan.programs / total:.1f} programs a second")
    print(f"generator  {generating / total:.1%} of the time")
    size = len(meter.seconds) // _PARTS
    for name, series in ("main", meter.main), ("worker", meter.worker):
        peaks = [max(series[part * size :][:size]) for part in range(_PARTS)]
        print(f"{name:10} peak MiB in each quarter:", *(f"{peak:.0f}" for peak in peaks))


if __name__ == "__main__":
    main()
