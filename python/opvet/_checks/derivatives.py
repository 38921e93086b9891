"""Measures the gradient of one input, and gets a second opinion before calling it wrong."""

import dataclasses
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opvet._checks import saturation
from opvet._checks.trial import Trial
from opvet._model.finding import Finding
from opvet._numerics import precision, symmetry
from opvet._numerics.confirmation import Mismatch
from opvet._numerics.nearby import jiggled
from opvet._numerics.probe import Evaluation, Function, Prober
from opvet._numerics.reading import Reading, hits
from opvet._numerics.spike import find_spike
from opvet._numerics.survey import Agreement, Undecided, Verdict, survey
from opvet._subject.differentiable import evaluate, with_values
from opvet._subject.precision import widen, wider
from opvet._subject.sample import Sample
from opvet._subject.subject import ForwardRaised

# A rounding error is the same in six draws, to within half, about one time in twenty.
_JIGGLES, _LINES = 6, 3
# Far fewer hits than confirm a mismatch, since a doubt must go the operator's way.
_MIXED_PROBES, _MIXED_HITS = 16, 2


@dataclass(frozen=True)
class Composed:
    """An evaluation put together from parts."""

    values: Mapping[str, Tensor]
    backward: Evaluation
    dtypes: Mapping[str, torch.dtype] | None = None  # To cast the cotangents to.
    hermitian: bool = False

    def pullback(self, cotangents: Mapping[str, Tensor]) -> Tensor | None:
        if self.dtypes:
            cotangents = {name: v.to(self.dtypes[name]) for name, v in cotangents.items()}
        gradient = self.backward.pullback(cotangents)
        if gradient is not None and self.hermitian:
            return symmetry.mirrored_gradient(gradient.to(wider(gradient.dtype)))
        return gradient


class Derivative:
    def __init__(
        self, trial: Trial, name: str, shapes: Mapping[str, tuple[int, ...]], coarsest: torch.dtype
    ) -> None:
        self.trial, self.name, self.shapes, self.coarsest = trial, name, shapes, coarsest
        self.example: Tensor = trial.sample.values[name]
        self.caveat = ""  # How a pass is qualified.
        self._hermitian = False
        self.prober = self.prober_for(self.function(trial.sample))

    def function(self, sample: Sample, gradient_of: str | None = None) -> Function:
        """With `gradient_of`, backward's answer for another input is taken for this one's."""

        def function(values: Tensor) -> Evaluation | None:
            if self._hermitian:
                values = symmetry.mirrored(values)
            try:
                partial = evaluate(self.trial.subject, sample, self.name, values)
            except ForwardRaised:
                return None
            partial = dataclasses.replace(partial, name=gradient_of or self.name)
            return Composed(partial.values, partial, hermitian=True) if self._hermitian else partial

        return function

    def prober_for(self, function: Function) -> Prober:
        dice = self.trial.dice("gradient", self.name)
        prober = Prober(function, self.example, self.coarsest, dice)
        if (row := self.trial.subject.constant_rows.get(self.name)) is not None:
            constant = torch.zeros_like(prober.terrain.like, dtype=torch.bool)
            constant[row] = True
            prober.terrain.freeze(constant)
        return prober

    def decide(self) -> Verdict:
        verdict = survey(self.prober, self.shapes)
        if not isinstance(verdict, Agreement) and symmetry.is_hermitian(self.example):
            # Operators such as cholesky read one triangle, and promise nothing off the symmetry.
            self._hermitian = True
            self.prober = self.prober_for(self.function(self.trial.sample))
            verdict = survey(self.prober, self.shapes)
            self.caveat = " (among symmetric matrices)"
        if isinstance(verdict, Mismatch) and self._is_saturated(verdict):
            return Undecided(saturation.REASON)
        if isinstance(verdict, Mismatch) and self._is_rounding_of_others(verdict):
            return Undecided("the slope is a rounding error that the other inputs decide")
        if isinstance(verdict, Mismatch) and self._forward_misleads(verdict):
            return Undecided(
                "forward is too coarse in this dtype to show its slope; in a wider one the "
                "gradient is right"
            )
        return verdict

    def _is_saturated(self, mismatch: Mismatch) -> bool:
        """Whether the slope is far steeper at smaller inputs, and backward is right there."""
        if not all(reading.faint for reading in mismatch.readings):
            return False
        sample, dice = saturation.shrunk(self.trial.sample), self.trial.dice("shrunk", self.name)
        prober = Prober(self.function(sample), sample.values[self.name], self.coarsest, dice)
        there = [r for _ in range(_LINES) if (r := prober.probe(mismatch.family, mismatch.rung))]
        if not there or _slope(there) < saturation.STEEPER * _slope(mismatch.readings):
            return False
        return not isinstance(survey(prober, self.shapes), Mismatch)

    def _is_rounding_of_others(self, mismatch: Mismatch) -> bool:
        """Whether the disagreement is another one each time the other inputs move by a rounding.

        The slope in a layer norm's weight is the normalised input. In a row of one that is zero,
        but for a rounding error which no line through the weight can vary.
        """
        sample, dice = self.trial.sample, self.trial.dice("others", self.name)
        others = {name: t for name, t in sample.tensors.items() if name != self.name}
        moves = [jiggled(others, self.coarsest, dice) for _ in range(_JIGGLES)]
        if not moves[0]:
            return False
        # Equal seeds give each of these the same lines and cotangents.
        probers = [self.prober_for(self.function(with_values(sample, move))) for move in moves]
        unsteady = 0
        for _ in range(_LINES):
            found = [r for prober in probers if (r := prober.probe(mismatch.family, mismatch.rung))]
            if found:
                spread = max(r.residual for r in found) - min(r.residual for r in found)
                noise = statistics.median(r.threshold() for r in found)
                unsteady += spread > max(2 * noise, *(abs(r.residual) / 2 for r in found))
        return unsteady > _LINES / 2

    def _forward_misleads(self, mismatch: Mismatch) -> bool:
        """Whether a backward that passes in a wider dtype is contradicted in the same way.

        In bfloat16, rounding to three decimals is the identity, and its true gradient still zero.
        """
        if self.coarsest == torch.float64:
            return False
        sample = widen(self.trial.sample, self.coarsest)
        wide, narrow = self.function(sample), self.function(self.trial.sample)
        example = sample.values[self.name]

        def mixed(values: Tensor) -> Evaluation | None:
            forward, backward = narrow(values), wide(values.to(example.dtype))
            if forward is None or backward is None:
                return None
            dtypes = {name: value.dtype for name, value in backward.values.items()}
            return Composed(forward.values, backward, dtypes)

        prober = Prober(wide, example, wider(self.coarsest), self.trial.dice("wide", self.name))
        if wide(example.detach()) is None or isinstance(survey(prober, self.shapes), Mismatch):
            return False
        self.prober.function = mixed
        readings = [self.prober.probe(mismatch.family, mismatch.rung) for _ in range(_MIXED_PROBES)]
        self.prober.function = narrow
        return len(hits([reading for reading in readings if reading])) >= _MIXED_HITS

    def wrong_at_example(self) -> Iterator[Finding]:
        spike = None if self._hermitian else find_spike(self.prober, tuple(self.shapes))
        if spike is None:
            return
        element = f"{self.name}{list(spike.index) or ''}"
        yield Finding(
            code="gradient-mismatch",
            severity="warning",
            message=f"the gradient of `{self.name}` is wrong at this exact value, and right nearby",
            subject=self.trial.subject.name,
            argument=self.name,
            location=self.trial.subject.backward_location,
            notes=(
                (
                    "worst",
                    f"{element} is {self.example[spike.index].item():g}: backward gives "
                    f"{spike.backward:.3g}, forward implies {spike.forward:.3g}",
                ),
                ("hint", "forward is smooth here: does backward treat zero or a tie specially?"),
            ),
        )


def _slope(readings: Sequence[Reading]) -> float:
    return statistics.median(reading.signal / reading.lever for reading in readings)


def is_measurable(result: Tensor) -> bool:
    """Whether a difference of two such results says anything."""
    usable = precision.is_measurable(result.dtype) and not (result.is_nested or result.is_meta)
    return usable and result.numel() > 0
