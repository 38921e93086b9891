"""Runs a plan, and sets what it finds against the known findings."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from opvet._model.finding import Finding
from opvet._model.result import Result
from opvet._report.known_findings import KnownFindings
from opvet._report.report import Report
from opvet._sweep.plan import Case, Plan, replay
from opvet._worker import Died, Worker

_WHOLE = "any"  # In place of a check, when it is not known which one crashed.


def _open(plan: Plan) -> tuple[list[Case], Callable[[Case], Report]]:
    from opvet._sweep.cases import Database  # Only the worker imports torch.

    database = Database(plan)
    return database.cases(), database.run


@dataclass
class Sweep:
    """It fills as it runs, so that an interrupt loses nothing."""

    plan: Plan
    known: KnownFindings
    findings: list[Finding] = field(default_factory=list)
    results: list[tuple[Case, Result]] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)  # The cases that opvet could not run, and why.

    def run(self, timeout: float, track: Callable[[Sequence[Case]], Iterable[Case]]) -> None:
        with contextlib.closing(Worker(functools.partial(_open, self.plan), timeout)) as worker:
            for case in track(worker.greeting):
                try:
                    report = worker.run(case)
                except Died as died:
                    report = self._crash(case, died)
                if isinstance(report, str):
                    self.broken.append(f"{case}: {report}")
                else:
                    self._add(case, report)
        self.findings += self.known.stale()

    def report(self) -> Report:
        return Report(self.findings, [result for _, result in self.results])

    def _add(self, case: Case, report: Report) -> None:
        checks = [result.check for result in report.results]
        circumstances = {
            "device": [self.plan.device.partition(":")[0]],
            "dtype": [case.dtype],
            "check": checks,
        }
        all_checks = not self.plan.checks and checks != [_WHOLE]
        new, entries = self.known.sift(case.name, circumstances, report.findings, all_checks)
        self.findings += new
        for result in report.results:
            if entries and result.status == "failed" and Report(new, []).ok:
                detail = f"known: {entries[0].reason}"
                result = dataclasses.replace(result, status="skipped", detail=detail)
            self.results.append((case, result))

    def _crash(self, case: Case, died: Died) -> Report:
        finding = Finding(
            code="crash",
            severity="error",
            message=f"the process {died}",
            subject=case.name,
            notes=(("when", case.dtype),),
            replay=replay(self.plan, case),
        )
        return Report([finding], [Result(str(case), _WHOLE, "failed", finding.message)])
