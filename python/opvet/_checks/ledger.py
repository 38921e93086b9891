"""Keeps one finding for one fault, and how each check ended over all of its trials."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from opvet._checks.trial import Outcome, Trial, counted, with_note
from opvet._model.finding import Finding
from opvet._model.result import Result
from opvet._vary.variation import Variation, listed

# These compare numbers, so any fault that corrupts the numbers makes them fail too.
_NUMERIC = frozenset({"layout", "state", "gradient", "reference", "transforms"})
# The checks in which an error of each check comes out again, under another name.
_ECHOES = {
    "mutation": _NUMERIC | {"backward", "compile"},
    "alias": _NUMERIC | {"backward", "compile"},
    "memory": _NUMERIC | {"mutation", "alias", "backward", "compile"},
    "backward": _NUMERIC | {"compile"},
    "state": _NUMERIC | {"backward", "compile"},
    "layout": _NUMERIC | {"memory", "backward", "compile"},
    "gradient": _NUMERIC | {"backward"},
    "reference": frozenset({"transforms"}),
}
# Where both are found, the general code is reported. Ignoring it waives the special one too.
_SPECIAL_CASE_OF = {"missing-gradient": "gradient-mismatch"}
# Warnings too can explain a later finding on the same argument, and so can one error another.
_CAUSES_OF = {
    "undeclared-alias": ("undeclared-mutation",),
    "gradient-mismatch": ("unrepeatable-result", "nonfinite-gradient", "reference-mismatch"),
    "reference-mismatch": ("unrepeatable-result", "nonfinite-gradient", "gradient-mismatch"),
}
# An overrun that is repeated without a fence ends in a crash, and then there is no report at all.
_UNSAFE_AFTER = "memory"


@dataclass(frozen=True)
class _Entry:
    check: str
    variation: Variation | None
    finding: Finding
    demoted: bool  # An error, but for the variation being untrusted.

    def explains(self, check: str) -> bool:
        return check in _ECHOES.get(self.check, ())


class Ledger:
    def __init__(self, ignored: frozenset[str]) -> None:
        self._ignored = ignored
        self._entries: list[_Entry] = []
        self._on_example: dict[str, Outcome] = {}
        self._on_variations: dict[str, Counter[str]] = defaultdict(Counter)
        self._waived: dict[str, dict[str, None]] = defaultdict(dict)
        self._echoed: dict[str, str] = {}

    def reason_to_skip(self, check: str, variation: Variation | None) -> str | None:
        """On the example every check runs while that is safe, since its pass is worth having."""
        for entry in self._causes(variation):
            settled = variation is not None and (entry.check == check or entry.explains(check))
            if settled or (entry.check == _UNSAFE_AFTER and entry.finding.severity == "error"):
                return f"not run until {entry.finding.code} is fixed"
        # Another variation of the same kind, and no more trusted, could only repeat the warning.
        for entry in self._entries if variation and not variation.trusted else ():
            alike = entry.variation and variation and entry.variation.name == variation.name
            if entry.demoted and entry.check == check and alike:
                return f"not run until {entry.finding.code} is fixed"
        return None

    def add(self, check: str, trial: Trial, outcome: Outcome, trusted: bool = True) -> None:
        """Errors become warnings if the trial is not `trusted`."""
        variation = trial.variation
        if variation is None:
            self._on_example[check] = outcome
        else:
            self._on_variations[check][outcome.status] += 1
        cause = next((e for e in self._causes(variation) if e.explains(check)), None)
        for finding in outcome.findings:
            is_error = finding.severity == "error"
            if self._ignored & {finding.code, _SPECIAL_CASE_OF.get(finding.code)}:
                if is_error:
                    self._waived[check][finding.code] = None
            elif cause is None or _restates(finding, cause.finding):
                demoted = is_error and not trusted
                placed = _placed(finding, check, trial, demoted)
                self._entries.append(_Entry(check, variation, placed, demoted))
            elif is_error:
                self._echoed[check] = (
                    f"found {finding.code}, which may follow from {cause.finding.code}: "
                    "fix that first"
                )

    def findings(self) -> list[Finding]:
        """Errors first. Of those that are alike, the earliest had the simplest trigger."""
        kept: list[_Entry] = []
        also: dict[int, dict[str, None]] = defaultdict(dict)
        for entry in sorted(self._entries, key=lambda entry: entry.finding.severity):
            if any(_supersedes(other, entry) for other in self._entries):
                continue
            twin = next((earlier for earlier in kept if _spreads(earlier, entry)), None)
            if twin is not None:
                also[id(twin)][f"`{entry.finding.argument}`"] = None
            elif not any(_repeats(entry, earlier) for earlier in kept):
                kept.append(entry)
        return [
            with_note(entry.finding, "also", listed(also[id(entry)]))
            if also[id(entry)]
            else entry.finding
            for entry in kept
        ]

    def results(self, subject: str, check: str) -> list[Result]:
        """The parts that the check skipped, and last its own result."""
        parts = self._on_example[check].skipped_parts
        return [
            *(Result(subject, check, "skipped", p) for p in parts),
            self._result(subject, check),
        ]

    def _result(self, subject: str, check: str) -> Result:
        mine = [entry.finding for entry in self._entries if entry.check == check]
        if errors := {finding.code: None for finding in mine if finding.severity == "error"}:
            return Result(subject, check, "failed", ", ".join(errors))
        if waived := self._waived[check]:
            return Result(subject, check, "skipped", f"found and ignored: {', '.join(waived)}")
        if check in self._echoed:
            return Result(subject, check, "inconclusive", self._echoed[check])
        example, counts = self._on_example[check], self._on_variations[check]
        passed, undecided = counts["passed"], counts["inconclusive"]
        if not passed + undecided:
            return Result(subject, check, example.status, example.detail)
        varied = counted(passed + undecided, "variation")
        varied += f", {undecided} inconclusive" if undecided else ""
        if example.status == "skipped":
            return Result(subject, check, "passed" if passed else "inconclusive", f"on {varied}")
        return Result(subject, check, example.status, f"{example.detail}; also on {varied}")

    def _causes(self, variation: Variation | None) -> Iterable[_Entry]:
        """The errors so far. A demoted one speaks only for its own variation."""
        for entry in self._entries:
            if entry.finding.severity == "error" or (
                entry.demoted and entry.variation is variation
            ):
                yield entry


def _restates(finding: Finding, cause: Finding) -> bool:
    """Whether a second check has found the very same, and so has failed in its own right."""
    return finding.code in (cause.code, _SPECIAL_CASE_OF.get(cause.code))


def _supersedes(general: _Entry, special: _Entry) -> bool:
    new, old = general.finding, special.finding
    alike = (new.severity, new.argument) == (old.severity, old.argument)
    return (
        alike
        and general.variation is special.variation
        and new.code == _SPECIAL_CASE_OF.get(old.code)
    )


def _spreads(first: _Entry, entry: _Entry) -> bool:
    """Whether it is the same fault in another element of a list, or under the same variation."""
    old, new = first.finding, entry.finding
    alike = (old.code, old.subject, old.severity) == (new.code, new.subject, new.severity)
    if not alike or first.variation is not entry.variation:
        return False
    if old.argument is None or new.argument in (None, old.argument):
        return False
    lists = {str(finding.argument).partition("[")[0] for finding in (old, new)}
    return entry.variation is not None or len(lists) == 1


def _repeats(entry: _Entry, earlier: _Entry) -> bool:
    new, old = entry.finding, earlier.finding
    if (new.code, new.subject) == (old.code, old.subject):
        return new.argument == old.argument or entry.variation is not earlier.variation
    if old.code in _CAUSES_OF.get(new.code, ()) and old.argument in (None, new.argument):
        return entry.demoted or new.severity == old.severity
    kinds = {one.variation and one.variation.name for one in (entry, earlier)}
    if entry.demoted and earlier.demoted and len(kinds) == 1 and earlier.explains(entry.check):
        return True  # The check that would have named the cause again was not run.
    proved = old.severity == "error"
    return (
        entry.demoted and proved and (earlier.check == entry.check or earlier.explains(entry.check))
    )


def _placed(finding: Finding, check: str, trial: Trial, demoted: bool) -> Finding:
    """Says what triggers the finding, and how to see it again."""
    notes, vary = list(finding.notes), "False"
    if variation := trial.variation:
        vary = f'["{variation.name}"]'
        more = [t for label, t in notes if label == "when" and t not in variation.description]
        notes = [note for note in notes if note[0] != "when"]
        notes.insert(0, ("when", "; ".join([variation.description, *more])))
    if demoted:
        notes.append(
            ("note", "a warning only: this variation may lie outside the operator's domain")
        )
    reference = "reference=reference, " if check == "reference" and trial.reference else ""
    options = f'{reference}only=["{check}"], vary={vary}, {trial.replay_options}seed={trial.seed}'
    return dataclasses.replace(
        finding,
        severity="warning" if demoted else finding.severity,
        notes=tuple(notes),
        replay=f"opvet.check(fn, args, {options})",
    )
