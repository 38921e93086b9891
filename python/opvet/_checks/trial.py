"""What a check is given, and what it gives back."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from opvet._checks.baseline import Baseline
from opvet._model.finding import Finding
from opvet._model.result import Status
from opvet._numerics.dice import Dice
from opvet._subject.observation import Observation, observe
from opvet._subject.sample import Sample
from opvet._subject.subject import Subject
from opvet._vary.variation import Variation


@dataclass(frozen=True)
class Trial:
    """A subject with one sample. The checks share what is observed of it."""

    subject: Subject
    sample: Sample
    seed: int
    reference: Callable[..., Any] | None = None
    variation: Variation | None = None  # None on the example.
    origin: "Trial | None" = None  # On a variation, the trial of the example.
    fixed: frozenset[str] = frozenset()  # The leaves that no variation may change.
    replay_options: str = ""  # The further options that a replay needs, as source text.

    @functools.cached_property
    def observation(self) -> Observation:
        return observe(self.subject, self.sample)

    @functools.cached_property
    def baseline(self) -> Baseline:
        return Baseline(self.subject, self.sample, self.written, self.dice("baseline"))

    @property
    def written(self) -> tuple[str, ...]:
        """The inputs that forward changes."""
        writes = self.observation.calls[-1].effects.writes
        return tuple(w.argument for w in writes if w.change in ("values", "metadata"))

    def dice(self, *purpose: object) -> Dice:
        """The same numbers whichever other checks run, so that a finding replays alone."""
        # Each variation has its own, lest all of them share one unlucky draw.
        return Dice(self.seed, *purpose, *([self.variation.description] if self.variation else []))


@dataclass(frozen=True)
class Outcome:
    status: Status
    detail: str
    findings: tuple[Finding, ...] = ()
    skipped_parts: tuple[str, ...] = ()  # What was left out and why. Each gets a result.

    @classmethod
    def of(cls, findings: Iterable[Finding], covered: str, doubts: Iterable[str] = ()) -> "Outcome":
        """Passed, with what it `covered`, unless there are doubts. An error makes it fail."""
        doubt = "; ".join(dict.fromkeys(doubts))
        return cls("inconclusive" if doubt else "passed", doubt or covered, tuple(findings))


def with_note(finding: Finding, label: str, text: str) -> Finding:
    """Adds evidence, ahead of the hints."""
    notes = sorted([*finding.notes, (label, text)], key=lambda note: note[0] == "hint")
    return dataclasses.replace(finding, notes=tuple(notes))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
