"""Runs a plan, and sets what it finds against the known findings."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from opvet._model.finding import Finding
from opvet._model.result import Result
from opvet._report.report import Report
from opvet._report.triage import Triage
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
    triage: Triage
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

    def report(self) -> Report:
        return Report(self.findings, [result for _, result in self.results])

    def _add(self, case: Case, report: Report) -> None:
        when = {"device": self.plan.device.partition(":")[0], "dtype": case.dtype}
        circumstances = {key: [value] for key, value in when.items()}
        ran = [result.check for result in report.results]
        # A check that could not decide, or that had no sample, shows no fault to be gone.
        decided = [r.check for r in report.results if r.status in ("passed", "failed")]
        in_doubt = any(result.status == "inconclusive" for result in report.results)
        all_checks = not (self.plan.checks or in_doubt) and decided not in ([], [_WHOLE])
        self.triage.examined(case.name, circumstances | {"check": decided}, all_checks)
        report = self.triage.sift(report, circumstances | {"check": ran}, record=when)
        self.findings += report.findings
        self.results += [(case, result) for result in report.results]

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
