"""Any read or write out of bounds, read of unwritten or freed memory, unwritten result, or leak?

The operator runs several times, with another poison each time in all the memory that it has no
business with. The poison must stay intact, and the answer must stay the same.
"""

from collections.abc import Iterator

from opvet._checks.base import NUMERIC, OTHER_BRANCHES, Check, Outcome
from opvet._checks.memory import leaks, writes
from opvet._checks.memory.passes import PassRunner
from opvet._checks.memory.reads import Comparison
from opvet._checks.memory.verdicts import dependence_finding
from opvet._compare.trial import Trial
from opvet._core import guard
from opvet._core.case import Change
from opvet._core.guard import HUGE, HUGE_NEGATIVE, NANS, ZEROS, Poison
from opvet._core.key import Key
from opvet._garbage import collector_paused
from opvet._model.finding import Finding, demoted
from opvet._model.prose import counted, listed


class MemoryCheck(Check):
    name = "memory"
    wanted = OTHER_BRANCHES | Change.GAPS | Change.INDEX_DTYPE | Change.VALUES | Change.HUGE
    masks = NUMERIC | {"mutation", "alias", "backward", "compile"}
    judges_memory = stops_all = True

    def __init__(self) -> None:
        # What the example has shown, so that no variation looks into it again.
        self._excused: dict[Key | None, None] = {}  # Results that may be unwritten on purpose.
        self._keeps_memory = False

    def run(self, trial: Trial) -> Outcome:
        tensors = [*trial.case.tensors.values(), *trial.comparator.answer.values()]
        if others := sorted({t.device.type for t in tensors if not guard.can_fence(t.device)}):
            return Outcome("skipped", f"memory on {', '.join(others)} cannot be fenced")
        # A collection would free a reference cycle before it is seen to keep memory.
        with collector_paused():
            return self._judge(PassRunner(trial))

    def _judge(self, runner: PassRunner) -> Outcome:
        trial = runner.trial
        clean = runner.run(ZEROS)
        if not clean.finished_forward and not clean.breaches:
            # It may refuse a storage that is longer than its tensor. The allocator's fences remain.
            runner.unfenced = set(trial.case.tensors)
            clean = runner.run(ZEROS)
        if not clean.finished_forward and not clean.breaches:
            return Outcome("inconclusive", f"on fenced memory, {clean.failure}")
        returned = not clean.raised
        complete = returned and not trial.comparator.backward_error
        doubts = [] if complete else ["backward raises, so only forward was checked"]

        excused = dict(self._excused) if trial.step else self._excused
        comparison = Comparison(runner, clean)
        findings = list(_stray_accesses(runner, excused, comparison, bool(clean.breaches)))
        if reason := findings and trial.domain.doubt_of_addresses(trial.case):
            findings = [demoted(finding, reason) for finding in findings]
        poisons = len(_poisons(trial))
        covered = f"{counted(len(clean.answer), 'tensor')} the same under {poisons} poisons"
        covered += f", but for {listed(filter(None, excused))}" if any(excused) else ""

        native = clean.guard
        del clean, comparison
        keeps_memory = returned and native.live_bytes() > 0
        worth_measuring = not trial.step or (keeps_memory and not self._keeps_memory)
        self._keeps_memory |= keeps_memory
        if worth_measuring and not findings and not trial.is_pytorchs:
            findings += filter(None, [leaks.leak(runner)])
            covered += "" if findings else "; no leak"
        return Outcome.of(findings, f"fences intact; {covered}", doubts)


def _poisons(trial: Trial) -> list[Poison]:
    """NaNs come first: an unwritten index is found as -1, before a huge one could crash."""
    if trial.step is None:
        return [NANS, HUGE, HUGE_NEGATIVE]
    coin = trial.rng("memory").scalars
    return [NANS, coin.choice([HUGE, HUGE_NEGATIVE])]


def _stray_accesses(
    runner: PassRunner,
    excused: dict[Key | None, None],
    comparison: Comparison,
    breached_on_zeros: bool,
) -> Iterator[Finding]:
    """Ends at the first error: whatever follows is likely to be its consequence."""
    if breached_on_zeros and (finding := writes.confirmed(runner, ZEROS)):
        yield finding
        return
    trial = runner.trial
    for poison in _poisons(trial):
        poisoned = runner.run(poison)
        if poisoned.breaches and (finding := writes.confirmed(runner, poison)):
            yield finding
            return
        while found := comparison.dependence(poison, poisoned, excused):
            if finding := dependence_finding(trial, found):
                yield finding
                if finding.severity == "error":
                    return
            excused[found.key] = None
