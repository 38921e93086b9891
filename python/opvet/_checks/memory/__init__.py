"""Any read or write out of bounds, read of unwritten or freed memory, unwritten result, or leak?

The operator runs several times, with another poison each time in all the memory that it has no
business with. The poison must stay intact, and the answer must stay the same.
"""

import dataclasses
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from opvet._checks.memory import leaks, writes
from opvet._checks.memory.passes import Bench
from opvet._checks.memory.reads import Comparison
from opvet._checks.memory.verdicts import dependence_finding, is_pytorchs_own
from opvet._checks.trial import Outcome, Trial, counted, with_note
from opvet._model.finding import Finding
from opvet._subject import guard
from opvet._subject.copies import is_plain
from opvet._subject.guard import HUGE, HUGE_NEGATIVE, NANS, ZEROS, Poison
from opvet._subject.subject import Subject


@dataclass
class _Known:
    """What the example has shown, so that no variation looks into it again."""

    excused: set[str] = field(default_factory=set)  # Results that may be unwritten on purpose.
    keeps_memory: bool = False


_known: weakref.WeakKeyDictionary[Subject, _Known] = weakref.WeakKeyDictionary()


def run(trial: Trial) -> Outcome:
    tensors = [*trial.sample.tensors.values(), *trial.baseline.answer.values()]
    if others := sorted({t.device.type for t in tensors if not guard.can_fence(t.device)}):
        return Outcome("skipped", f"memory on {', '.join(others)} cannot be fenced")
    known, bench, doubts = _known.setdefault(trial.subject, _Known()), Bench(trial), []

    clean = bench.run(ZEROS)
    if not clean.finished_forward and not clean.breaches:
        # It may refuse a storage that is longer than its tensor. The allocator's fences remain.
        bench.unfenced = set(trial.sample.tensors)
        clean = bench.run(ZEROS)
    if not clean.finished_forward and not clean.breaches:
        return Outcome("inconclusive", f"on fenced memory, {clean.raised}")
    if trial.baseline.backward_error or clean.raised:
        doubts.append("backward raises, so only forward was checked")

    findings = list(_stray_accesses(bench, known, Comparison(bench, clean), bool(clean.breaches)))
    if reason := findings and _outside_domain(trial):
        findings = [_demoted(finding, reason) for finding in findings]
    covered = (
        f"{counted(len(clean.answer), 'tensor')} the same under {len(_poisons(trial))} poisons"
    )
    covered += f", but for {', '.join(sorted(known.excused))}" if known.excused else ""

    native, returned = clean.guard, not clean.raised
    del clean
    keeps_memory = returned and native.live_bytes() > 0
    worth_measuring = not trial.variation or (keeps_memory and not known.keeps_memory)
    known.keeps_memory |= keeps_memory
    if worth_measuring and not findings and not is_pytorchs_own(trial):
        findings += filter(None, [leaks.leak(bench)])
        covered += "; no leak" * (not findings)
    return Outcome.of(findings, f"fences intact; {covered}", doubts)


def _poisons(trial: Trial) -> list[Poison]:
    """NaNs come first: an unwritten index is found as -1, before a huge one could crash."""
    if trial.variation is None:
        return [NANS, HUGE, HUGE_NEGATIVE]
    coin = trial.dice("memory").scalars
    return [NANS, coin.choice([HUGE, HUGE_NEGATIVE])]


def _stray_accesses(
    bench: Bench, known: _Known, comparison: Comparison, breached_on_zeros: bool
) -> Iterator[Finding]:
    """Ends at the first error: whatever follows is likely to be its consequence."""
    if breached_on_zeros and (finding := writes.confirmed(bench, ZEROS)):
        yield finding
        return
    trial = bench.trial
    excused = set(known.excused) if trial.variation else known.excused
    for poison in _poisons(trial):
        poisoned = bench.run(poison)
        if poisoned.breaches and (finding := writes.confirmed(bench, poison)):
            yield finding
            return
        while found := comparison.dependence(poison, poisoned, excused):
            if finding := dependence_finding(trial, found):
                yield finding
                if finding.severity == "error":
                    return
            excused.add(found.name)


def _outside_domain(trial: Trial) -> str | None:
    """Why a kernel that trusts its indices and counts may have been given wrong ones."""
    example, sample = trial.subject.example, trial.sample
    resized = {
        before
        for name, tensor in sample.tensors.items()
        if is_plain(tensor) and isinstance(original := example.values.get(name), torch.Tensor)
        for before, after in zip(original.shape, tensor.shape, strict=False)
        if before != after
    }
    for name, value in sample.values.items():
        original = example.values.get(name)
        if type(value) is int and value == original and value in resized:
            return f"`{name}` may be one of the sizes that changed"
        if isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64):
            same = isinstance(original, torch.Tensor) and torch.equal(value, original)
            if resized or not same:
                return f"`{name}` may have to be a permutation, or to cover the other arguments"
    return None


def _demoted(finding: Finding, reason: str) -> Finding:
    if finding.severity == "warning":
        return finding
    warning = dataclasses.replace(finding, severity="warning")
    return with_note(warning, "note", f"a warning only: {reason}")
