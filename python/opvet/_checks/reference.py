"""Given a reference: are results and gradients as near the truth as the dtype allows?"""

import functools
import math
from collections.abc import Iterator

from torch import Tensor

from opvet._checks import overflow
from opvet._checks.baseline import Answer, gradient_key
from opvet._checks.chance import depends_on_seed
from opvet._checks.reference_runs import Answers, Reference
from opvet._checks.trial import Outcome, Trial
from opvet._checks.wording import percent
from opvet._model.errors import ExampleRejected
from opvet._model.finding import Finding, Severity
from opvet._numerics import precision
from opvet._numerics.accuracy import Accuracy, Measurement, accuracy
from opvet._numerics.difference import difference, mismatch_of_kind, worst_element
from opvet._numerics.nearby import jiggled
from opvet._subject.differentiable import with_values
from opvet._subject.subject import Raised

_NEIGHBOURS = 3
# A comparison that allows more than this would miss a lost term.
_WORST_USEFUL = 0.5
# Up to this many roundings, an error looks like lost precision rather than another formula.
_ROUNDING_LIKE = 64


def run(trial: Trial) -> Outcome:
    if trial.reference is None:
        return Outcome("skipped", "no reference was given", tuple(overflow.findings(trial)))
    try:
        comparison = _Comparison(trial)
    except Raised as raised:
        if trial.variation:
            return Outcome("skipped", f"the reference raised {raised}")
        raise ExampleRejected(
            f"the reference rejected the example, which {trial.subject.name} accepts. "
            f"It raised {raised}"
        ) from raised.error
    finding = next(comparison.findings(), None)
    if finding and depends_on_seed(trial.baseline, trial.seed):
        return Outcome("inconclusive", "the operator is random, and its reference draws otherwise")
    if not comparison.answers.truth and not finding:
        return Outcome("skipped", "there is no tensor to compare")
    covered = f"{', '.join(comparison.answers.truth)} against {comparison.reference.truth_name}"
    if comparison.loosest:
        covered += f"; would have seen errors from {percent(comparison.loosest, up=True)}"
    return Outcome.of([finding] if finding else [], covered, comparison.doubts)


class _Comparison:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.reference = trial, Reference(trial)
        self.answers = self.reference.answers(trial.sample, trial.baseline.answer)
        self.doubts: list[str] = []
        self.loosest = 0.0

    def findings(self) -> Iterator[Finding]:
        """Results come before gradients, which are bound to be wrong if the results are."""
        if self.answers.miscount:
            yield self._finding("the results", "differ from", self.answers.miscount)
        for name, truth in self.answers.truth.items():
            kernel = self.answers.kernel[name]
            if kernel.is_nested or kernel.is_meta:
                self.doubts.append(f"{name} has no plain values to compare")
            elif kind := mismatch_of_kind(kernel, truth):
                yield self._finding(name, "differs from", name + kind.description)
            elif kernel.numel() == 0:
                continue
            elif _is_inexact(kernel) and _is_inexact(truth):
                yield from self._inexact(name)
            else:
                yield from self._exact(name)

    @functools.cached_property
    def neighbours(self) -> list[Answers]:
        trial, dice, found = self.trial, self.trial.dice("reference"), []
        for _ in range(_NEIGHBOURS):
            moved = jiggled(trial.sample.tensors, trial.baseline.coarsest, dice)
            sample = with_values(trial.sample, moved)
            try:
                kernel = trial.baseline.answer_of(trial.subject.run(sample))
                found.append(self.reference.answers(sample, kernel))
            except Raised:  # Outside the domain.
                continue
        return found

    def _exact(self, name: str) -> Iterator[Finding]:
        """Indices and masks can tip either way on a tie, which the neighbours then show."""
        kernel, coarsest = self.answers.kernel[name], self.trial.baseline.coarsest
        expected = (self.answers.peer[name], self.answers.truth[name])
        if all(difference(kernel, one, [], coarsest) for one in expected):
            nearby = [answers.truth[name] for answers in self.neighbours if name in answers.truth]
            if found := difference(kernel, expected[1], nearby, coarsest):
                yield self._finding(name, "differs from", name + found.description)

    def _inexact(self, name: str) -> Iterator[Finding]:
        coarsest, here = self.trial.baseline.coarsest, _measurement(self.answers, name)
        found = accuracy(here, [], coarsest)
        if found.excess is None:
            self._note_pass(name, found)
            return
        around = [_measurement(a, name) for a in self.neighbours if name in a.truth]
        around = [m for m in around if m.kernel.shape == m.truth.shape]
        found = accuracy(here, around, coarsest)
        if found.excess is None:
            self._note_pass(name, found)
            return
        again = sum(accuracy(m, [here, *around], coarsest).excess is not None for m in around)
        # At a kink or a tie, two sound implementations may pick different gradients.
        at_a_kink = name in self._gradients and around and not again and found.kernel < math.inf
        yield self._finding(
            name,
            "is too far from",
            f"{_share(found.kernel)}; the reference's own in this dtype is {percent(found.peer)}",
            name + worst_element(here.kernel, here.truth, found.excess),
            "it agrees at nearby values: do the two settle a tie or a kink differently?"
            if at_a_kink
            else _hint(found, here),
            "warning" if at_a_kink else "error",
        )

    def _note_pass(self, name: str, found: Accuracy) -> None:
        if not precision.norm(precision.widened(self.answers.truth[name]).nan_to_num(0, 0, 0)):
            return
        if found.allowed > _WORST_USEFUL and found.kernel > 0:
            self.doubts.append(f"{name} is mostly rounding, in the reference too")
        elif found.allowed <= _WORST_USEFUL:
            self.loosest = max(self.loosest, found.allowed + found.kernel)

    @property
    def _gradients(self) -> dict[str, str]:
        return {gradient_key(name): name for name in self.trial.sample.tensors}

    def _finding(
        self,
        name: str,
        verb: str,
        error: str,
        worst: str | None = None,
        hint: str | None = None,
        severity: Severity = "error",
    ) -> Finding:
        subject, gradient_of = self.trial.subject, self._gradients.get(name)
        written = name.removesuffix(" (written)")
        notes = {"error": error, "worst": worst, "hint": hint}
        return Finding(
            code="reference-mismatch",
            severity=severity,
            message=f"{name} {verb} the reference's",
            subject=subject.name,
            argument=gradient_of or (written if written != name else None),
            location=subject.backward_location if gradient_of else subject.identity.location,
            notes=tuple((label, text) for label, text in notes.items() if text),
        )


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _measurement(answers: Answers, name: str) -> Measurement:
    sources: tuple[Answer, ...] = (answers.kernel, answers.peer, answers.truth)
    return Measurement(*(source[name] for source in sources))


def _share(error: float) -> str:
    return f"{percent(error)} of its norm" if error < 1e6 else "far beyond its norm"


def _hint(found: Accuracy, measured: Measurement) -> str:
    if not precision.widened(measured.kernel).isfinite().all():
        return "it is not finite: does an intermediate overflow, as an exponential or a square can?"
    if found.kernel < _ROUNDING_LIKE * max(found.peer, precision.allowance(measured.kernel.dtype)):
        return "does the kernel accumulate, or keep an intermediate, in too narrow a dtype?"
    return "that is more than rounding: compare the formulas, and look for an overflow inside"
