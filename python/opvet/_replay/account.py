"""Turns the records of one or more journals into one report."""

import dataclasses
import signal
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path

from opvet._hooks import running
from opvet._model.finding import Finding, fault_of
from opvet._model.prose import counted
from opvet._model.result import Result
from opvet._replay import call_stack
from opvet._replay.journal import (
    ONLY_THE_GRADIENT,
    PYTORCHS,
    Journal,
    Record,
    Replay,
    State,
    Watched,
)
from opvet._report.report import Report
from opvet._report.saving import with_reproducer_of
from opvet._watch.totals import Totals
from opvet._worker import signal_name

# The signals that mean a crash. Any other was sent to stop the process.
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_REPLAY, _WATCH, _CALLS = "replay", "watch", "calls"
_OWN_LINES = (_WATCH, _CALLS, _REPLAY)
_UNREACHED = "the process ended before this call was checked"
_LISTED_TESTS = 3


class Account:
    """The findings and results of all the watches and replays of a run.

    Attributes:
        incomplete: Reasons why something that should have been checked was not.
    """

    def __init__(self, records: Iterable[Record]) -> None:
        records = list(records)
        self._watches = [record for record in records if isinstance(record, Watched)]
        self._replays = [record for record in records if isinstance(record, Replay)]
        self._crashes: list[tuple[Finding, str]] = []
        self.incomplete = [f"{r.name}: {r.detail}" for r in self._replays if r.stage == "failed"]
        self.incomplete += [r.error for r in records if isinstance(r, State) and r.error]

    @classmethod
    def of(cls, folder: Path) -> "Account":
        return cls(r for journal in Journal.all_in(folder) for r in journal.read().records)

    @property
    def checked(self) -> set[str]:
        """The operators and Functions that went through the full check."""
        return {replay.name for replay in self._replays if replay.stage == "checked"}

    @property
    def left_out(self) -> str | None:
        """For the verdict: the user's operators and Functions that were not replayed in full."""
        wholly, partly = dict[str, None](), dict[str, None]()
        for replays in self._grouped().values():
            for row in _results(replays):
                if row.check == _REPLAY and row.detail != PYTORCHS:
                    wholly[row.subject] = None
                elif row.detail == ONLY_THE_GRADIENT:
                    partly[row.subject] = None
        parts = [f"not replayed: {', '.join(wholly)}"] if wholly else []
        parts += [f"only the gradient replayed: {', '.join(partly)}"] if partly else []
        return "; ".join(parts) or None

    def add_death(self, journal: Journal, status: int | None) -> None:
        """For a process that did not finish its journal. `status` is as subprocess gives it."""
        contents = journal.read()
        test, replays = contents.state.test, contents.of(Replay)
        how = "died" if status is None else ending(status)
        # Where the cause is not known, a death inside an operator is most likely its doing.
        at_fault = status is None or is_fault(status)
        if replay := next((replay for replay in replays if replay.stage == "running"), None):
            at_fault = at_fault and not replay.is_isolated
            if at_fault:
                self._crashes.append((_crash_in_replay(replay, how), test))
            if not at_fault or test or any(other.stage == "waiting" for other in replays):
                self.incomplete.append(f"the process {how} while opvet was checking {replay.name}")
            return
        threads = running.read(journal.board) if journal.board.exists() else []
        if at_fault and len(threads) == 1:
            self._crashes.append((_crash_in_program(threads[0], how), test))
        where = (f" in {test}" if test else "") + call_stack.running(threads)
        self.incomplete.append(f"the program {how}{where}")

    def report(self) -> Report:
        blind_spot = next(filter(None, (watch.blind_spot for watch in self._watches)), None)
        watched = Totals.sum(watch.totals for watch in self._watches).report((), blind_spot)
        results = list(watched.results)
        for replays in self._grouped().values():
            results += _results(replays)
        order = list(dict.fromkeys(result.subject for result in results))
        results.sort(key=lambda result: order.index(result.subject))
        reasons = filter(None, [*self.incomplete, watched.incomplete])
        incomplete = "; ".join(dict.fromkeys(reasons)) or None
        findings = self._findings(watched.findings)
        return Report(findings, results, incomplete=incomplete, left_out=self.left_out)

    def _grouped(self) -> dict[Hashable, list[Replay]]:
        groups = defaultdict(list)
        for replay in self._replays:
            groups[replay.slot.target].append(replay)
        return groups

    def _findings(self, of_watch: list[Finding]) -> list[Finding]:
        """One for each fault, errors first. The watch's has the count and the calling line."""
        sightings = [
            (finding, watch.test)
            for watch in self._watches
            for finding, _ in watch.totals.faults.values()
        ]
        later = [
            (finding, replay.test)
            for replay in self._replays
            if replay.report
            for finding in replay.report.findings
        ] + self._crashes
        tests: defaultdict[Hashable, dict[str, None]] = defaultdict(dict)
        for finding, test in sightings + later:
            if test:
                tests[fault_of(finding)][test] = None
        findings, seen = list(of_watch), {(fault_of(f), f.severity) for f in of_watch}
        for finding, _ in sorted(later, key=lambda pair: pair[0].severity):
            if seen.isdisjoint(
                {(fault_of(finding), "error"), (fault_of(finding), finding.severity)}
            ):
                seen.add((fault_of(finding), finding.severity))
                findings.append(finding)
        findings.sort(key=lambda finding: finding.severity)
        findings = [with_reproducer_of(one, (f for f, _ in later)) for one in findings]
        return [_with_tests(finding, list(tests[fault_of(finding)])) for finding in findings]


def is_fault(status: int) -> bool:
    return -status in _FAULTS


def ending(status: int) -> str:
    return f"was ended by {signal_name(-status)}" if status < 0 else f"exited with status {status}"


def table(report: Report) -> str:
    """Two lines for each operator, in place of one for each check."""
    by_subject = defaultdict(list)
    for result in report.results:
        by_subject[result.subject].append(result)
    return "\n".join(line for pair in by_subject.items() for line in _lines(*pair))


def _lines(subject: str, results: list[Result]) -> Iterator[str]:
    def line(check: str, status: str, detail: str) -> str:
        return f"  {check:6}  {status:12}  {detail}".rstrip()

    yield subject
    yield from (line(r.check, r.status, r.detail) for r in results if r.check in _OWN_LINES)
    # A check's own result comes after those of the parts that it skipped.
    checks = {r.check: r.status for r in results if r.check not in _OWN_LINES}
    if checks:
        counts = Counter(checks.values())
        worst = next(s for s in ("failed", "inconclusive", "passed", "skipped") if counts[s])
        parts = [
            f"{status}: {', '.join(check for check in checks if checks[check] == status)}"
            for status in ("failed", "inconclusive", "skipped")
            if counts[status]
        ]
        passed = f"{counted(counts['passed'], 'check')} passed"
        yield line(_REPLAY, worst, "; ".join([passed, *parts]))


def _results(replays: list[Replay]) -> list[Result]:
    """For one operator: the results of its worst call, and rows on the calls left unchecked."""
    by_slot = defaultdict(list)
    for replay in replays:
        by_slot[replay.slot].append(replay)  # Under pytest, a better call may follow.
    name, rows, left_out = replays[-1].name, [], {}
    checked = [replay for replay in replays if replay.report]
    reports = [(not r.slot.shape, r.report) for r in reversed(checked) if r.report]
    if reports:
        report = max(reports, key=lambda pair: (*_rank(pair[1]), pair[0]))[1]
        # No reference can be given, so its absence is no news.
        rows = [result for result in report.results if result.check != "reference"]
    slots = {replay.slot for replay in checked}
    for slot, (*_, last) in by_slot.items():
        if slot not in slots:
            left_out[_unchecked(last)] = slot.shape and last.stage in ("declined", "waiting")
    detail = counted(sum(not slot.shape for slot in slots), "configuration")
    if shapes := sum(bool(slot.shape) for slot in slots):
        detail += f" and {counted(shapes, 'further shape')}"
    # A program may have no end of shapes.
    detail += "".join(f"; left out: {row.detail}" for row, minor in left_out.items() if minor)
    is_news = len(slots) > 1 or (slots and any(left_out.values()))
    rows += [Result(name, _CALLS, "passed", detail)] if is_news else []
    return rows + [row for row, minor in left_out.items() if not minor]


def _rank(report: Report) -> tuple[bool, int, int]:
    undecided = sum(result.status == "inconclusive" for result in report.results)
    return not report.ok, len(report.findings), undecided


def _unchecked(replay: Replay) -> Result:
    if replay.stage == "failed":
        return Result(replay.name, _REPLAY, "inconclusive", replay.detail)
    if replay.stage == "running":
        return Result(replay.name, _REPLAY, "inconclusive", "the check did not come to its end")
    why = replay.detail if replay.stage == "declined" else _UNREACHED
    return Result(replay.name, _REPLAY, "skipped", why)


def _with_tests(finding: Finding, tests: list[str]) -> Finding:
    notes = [("test", test) for test in tests[:_LISTED_TESTS]]
    if len(tests) > _LISTED_TESTS:
        notes.append(("test", f"and {len(tests) - _LISTED_TESTS} more"))
    return dataclasses.replace(finding, notes=(*notes, *finding.notes))


def _crash_in_replay(replay: Replay, how: str) -> Finding:
    hint = "the stack on stderr names the check and the variation; to go on without it, exclude it"
    return Finding(
        code="crash",
        severity="error",
        message=f"the process {how} while opvet was checking it",
        subject=replay.name,
        location=replay.location,
        notes=(("call", replay.detail), ("hint", f"{hint} from replay")),
    )


def _crash_in_program(calls: list[str], how: str) -> Finding:
    return Finding(
        code="crash",
        severity="error",
        message=f"the program {how} while this was running",
        subject=calls[-1].removesuffix(".forward").removesuffix(".backward"),
        notes=(("running", " > ".join(calls)), ("hint", "the stack on stderr has the line")),
    )
