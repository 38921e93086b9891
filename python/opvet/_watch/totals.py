"""What a watch has seen, as plain data that adds up over processes, and its report."""

import dataclasses
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field

from opvet._model.finding import Finding
from opvet._model.result import Result, Status
from opvet._model.waiver import Waiver
from opvet._report.report import Report

BUILTIN_OPERATORS = "PyTorch's operators"
_CHECK = "watch"
_PROGRAM = "the program"


@dataclass
class Counts:
    calls: int = 0
    unchecked: int = 0  # Tensors.
    failures: int = 0  # Calls that could not be checked at all.
    failure: str = ""  # Why, for the first of them.
    communicated: bool = False

    def add(self, other: "Counts") -> None:
        self.calls += other.calls
        self.unchecked += other.unchecked
        self.failures += other.failures
        self.failure = self.failure or other.failure
        self.communicated |= other.communicated


@dataclass
class Totals:
    # Each fault as its first call showed it, and the number of calls that did.
    faults: dict[Hashable, tuple[Finding, int]] = field(default_factory=dict)
    counts: dict[str, Counts] = field(default_factory=dict)
    device_error: str = ""  # Says which device has failed and how, if one has.

    def add_fault(self, key: Hashable, finding: Finding, calls: int) -> None:
        if calls:
            first, before = self.faults.get(key, (finding, 0))
            self.faults[key] = (first, before + calls)

    def add_counts(self, subject: str, counts: Counts) -> None:
        self.counts.setdefault(subject, Counts()).add(counts)

    @classmethod
    def sum(cls, parts: Iterable["Totals"]) -> "Totals":
        whole = cls()
        for part in parts:
            whole.device_error = whole.device_error or part.device_error
            for key, (finding, calls) in part.faults.items():
                whole.add_fault(key, finding, calls)
            for subject, counts in part.counts.items():
                whole.add_counts(subject, counts)
        return whole

    def report(self, ignored: Collection[str], blind_spot: str | None) -> Report:
        findings: list[Finding] = []
        ignored_ones: list[Finding] = []
        for first, calls in self.faults.values():
            *evidence, hint = first.notes
            finding = dataclasses.replace(first, notes=(*evidence, ("calls", f"{calls:,}"), hint))
            (ignored_ones if finding.code in ignored else findings).append(finding)
        results = [
            _result(
                subject,
                counts,
                self._owned_by(subject, findings),
                self._owned_by(subject, ignored_ones),
                cut_short=bool(self.device_error),
            )
            for subject, counts in sorted(self.counts.items())
            if counts.calls or counts.failures
        ]
        if blind_spot:
            results.append(Result(_PROGRAM, _CHECK, "inconclusive", blind_spot))
        elif not results:
            why = "0 calls checked: no custom operator or Function was called"
            results.append(Result(_PROGRAM, _CHECK, "skipped", why))
        waived = [Waiver(finding, "ignored", "the watch ignores it") for finding in ignored_ones]
        return Report(findings, results, waived=waived, incomplete=self.device_error or None)

    def _owned_by(self, subject: str, findings: list[Finding]) -> list[Finding]:
        if subject == BUILTIN_OPERATORS:
            return [finding for finding in findings if finding.subject not in self.counts]
        return [finding for finding in findings if finding.subject == subject]


def _result(
    subject: str,
    counts: Counts,
    findings: list[Finding],
    ignored: list[Finding],
    *,
    cut_short: bool,
) -> Result:
    detail = f"{_counted(counts.calls, 'call')} checked"
    if counts.unchecked:
        detail += f"; {_counted(counts.unchecked, 'tensor')} could not be checked"
    if counts.failures:
        detail += f"; opvet failed at {_counted(counts.failures, 'call')}: {counts.failure}"
    status: Status = "passed"
    if any(finding.severity == "error" for finding in findings):
        status = "failed"
    elif codes := sorted({finding.code for finding in ignored}):
        status, detail = "skipped", f"{detail}; found and ignored: {', '.join(codes)}"
    # A sound call can have such a tensor, as in x.add_(x). One in every call is a blind spot.
    elif cut_short or counts.failures or counts.unchecked >= counts.calls:
        status = "inconclusive"
    return Result(subject, _CHECK, status, detail)


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
