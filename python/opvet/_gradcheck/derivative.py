"""Measures the gradient of one input, and gets a second opinion before calling it wrong."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from opvet._compare.trial import Trial
from opvet._core.case import Case, describe
from opvet._core.executor import BackwardRaised, ForwardRaised, Raised, Run
from opvet._core.key import Key
from opvet._gradcheck import saturation
from opvet._gradcheck.confirmation import Mismatch
from opvet._gradcheck.pointwise import PointwiseMismatch, pointwise_mismatch
from opvet._gradcheck.probe import Evaluation, Function, Prober
from opvet._gradcheck.reading import Reading, hits
from opvet._gradcheck.survey import Agreement, Screening, Undecided, Verdict, screen, survey
from opvet._model.finding import Finding
from opvet._model.prose import percent
from opvet._numerics import precision, symmetry
from opvet._numerics.lines import LineSampler
from opvet._numerics.structure import is_plain

# A rounding error is the same in six draws, to within half, about one time in twenty.
_PERTURBATIONS, _LINES = 6, 3
# Far fewer hits than confirm a mismatch, since a doubt must go the operator's way.
_MIXED_PROBES, _MIXED_HITS = 16, 2


@dataclass(frozen=True)
class Evaluated:
    values: Mapping[Key, Tensor]
    pullback: Callable[[Mapping[Key, Tensor]], Tensor | None]


class Derivative:
    """That of the trial's measurable results in one input, which moves even if it is fixed."""

    def __init__(self, trial: Trial, key: Key) -> None:
        self.trial, self.key, self.example = trial, key, trial.case.tensors[key]
        self.shapes, self.coarsest = measurable_shapes(trial), trial.comparator.coarsest
        self.caveat = ""  # How a pass is qualified.
        self._hermitian = False
        self._refusal: Raised | None = None
        self.prober = self.prober_for(self.function(trial.case))

    def function(self, case: Case, gradient_of: Key | None = None, factor: float = 1) -> Function:
        """To test a guess, another input's gradient or a multiple stands in for backward's own."""
        wrt = gradient_of or self.key

        def pullback(run: Run, cotangents: Mapping[Key, Tensor]) -> Tensor | None:
            fitted = {key: v.to(run.results[key].dtype) for key, v in cotangents.items()}
            try:
                gradient = run.backward(run.filled(fitted), [wrt])[wrt]
            except BackwardRaised as raised:
                self._refusal = raised
                return None
            if gradient is None:
                return torch.zeros_like(run.inputs[wrt].leaf)
            if factor != 1 or self._hermitian:
                gradient = gradient.to(precision.wider(gradient.dtype)) * factor
            return symmetry.mirrored_gradient(gradient) if self._hermitian else gradient

        def function(values: Tensor) -> Evaluation | None:
            values = symmetry.mirrored(values) if self._hermitian else values
            try:
                run = self.trial.run(case.with_values({self.key: values}))
            except ForwardRaised as raised:
                self._refusal = raised
                return None
            given = run.inputs[self.key]
            if given.leaf is not given.tensor and is_plain(given.leaf):
                given.leaf.data = case.leaves[self.key]  # Its values are never read, so free them.
            return Evaluated(run.differentiable, partial(pullback, run))

        return function

    def prober_for(self, function: Function) -> Prober:
        prober = Prober(function, self.example, self.coarsest, self.trial.rng("gradient", self.key))
        self.freeze_constant_row(prober.sampler)
        return prober

    def freeze_constant_row(self, sampler: LineSampler) -> None:
        if (row := self.trial.domain.constant_rows.get(self.key)) is not None:
            constant = torch.zeros_like(sampler.like, dtype=torch.bool)
            constant[row] = True
            sampler.freeze(constant)

    def screen(self) -> Screening:
        return screen(self.prober, self.shapes)

    def decide(self) -> Verdict:
        verdict = survey(self.prober, self.shapes)
        if not isinstance(verdict, Agreement) and symmetry.is_hermitian(self.example):
            # Operators such as cholesky read one triangle, and promise nothing off the symmetry.
            self._hermitian = True
            self.prober = self.prober_for(self.function(self.trial.case))
            verdict = survey(self.prober, self.shapes)
            self.caveat = " (among symmetric matrices)"
        if isinstance(verdict, Undecided) and (raised := self._refusal):
            return Undecided(f"{verdict.reason}; near the example, {raised.phase} raises {raised}")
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
        case = saturation.shrunk(self.trial.domain, self.trial.case)
        rng = self.trial.rng("shrunk", self.key)
        prober = Prober(self.function(case), case.leaves[self.key], self.coarsest, rng)
        there = [
            r for _ in range(_LINES) if (r := prober.probe(mismatch.family, mismatch.log2_step))
        ]
        if not there or _slope(there) < saturation.STEEPER * _slope(mismatch.readings):
            return False
        return not isinstance(survey(prober, self.shapes), Mismatch)

    def _is_rounding_of_others(self, mismatch: Mismatch) -> bool:
        """Whether the disagreement is another one each time the other inputs move by a rounding.

        The slope in a layer norm's weight is the normalised input. In a row of one that is zero,
        but for a rounding error which no line through the weight can vary.
        """
        case, domain, rng = self.trial.case, self.trial.domain, self.trial.rng("others", self.key)
        moves = [
            domain.perturbed(case, self.coarsest, rng, self.key) for _ in range(_PERTURBATIONS)
        ]
        if not moves[0].changed_from(case):
            return False
        # Equal seeds give each of these the same lines and cotangents.
        probers = [self.prober_for(self.function(moved)) for moved in moves]
        unsteady = 0
        for _ in range(_LINES):
            found = [
                r for prober in probers if (r := prober.probe(mismatch.family, mismatch.log2_step))
            ]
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
        case = self.trial.domain.widened(self.trial.case, self.coarsest)
        wide, narrow = self.function(case), self.function(self.trial.case)
        example = case.leaves[self.key]
        if not case.changed_from(self.trial.case):
            return False

        def mixed(values: Tensor) -> Evaluation | None:
            forward, backward = narrow(values), wide(values.to(example.dtype))
            return forward and backward and Evaluated(forward.values, backward.pullback)

        rng = self.trial.rng("wide", self.key)
        prober = Prober(wide, example, precision.wider(self.coarsest), rng)
        if wide(example.detach()) is None or isinstance(survey(prober, self.shapes), Mismatch):
            return False
        self.prober.function = mixed
        readings = [
            self.prober.probe(mismatch.family, mismatch.log2_step) for _ in range(_MIXED_PROBES)
        ]
        self.prober.function = narrow
        return len(hits([reading for reading in readings if reading])) >= _MIXED_HITS

    def finding(self, error: str, noise: float, **notes: str | None) -> Finding:
        """That the gradient is wrong. `error` says by how much, and where."""
        key = self.key
        return self.trial.finding(
            "gradient-mismatch",
            "error",
            f"the gradient of `{key}` is wrong",
            argument=key,
            at=key.gradient,
            # A variation says for itself what it changed.
            when=None if self.trial.step else f"{key} is {describe(self.example)}",
            error=f"{error}; measurement noise {percent(noise)}",
            **notes,
        )

    def pointwise_mismatch(self) -> PointwiseMismatch | None:
        return None if self._hermitian else pointwise_mismatch(self.prober, tuple(self.shapes))


def _slope(readings: Sequence[Reading]) -> float:
    return statistics.median(reading.signal / reading.step_weight for reading in readings)


def measurable_shapes(trial: Trial) -> dict[Key, tuple[int, ...]]:
    """Of the differentiable results of which a difference says anything."""
    return {
        key: tuple(result.shape)
        for key, result in trial.observation.run.differentiable.items()
        if precision.is_measurable(result.dtype) and not (result.is_nested or result.is_meta)
        if result.numel() and type(result).__torch_dispatch__ is Tensor.__torch_dispatch__
    }
