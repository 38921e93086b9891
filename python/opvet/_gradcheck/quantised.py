"""Judges the gradient of an operator that rounds to eight bits or fewer inside.

Its forward is a staircase, and its backward at best the slope of that on average. So each probe
takes a long line from another point nearby, with a cotangent of normal values. The rounding errors
of the probes are then independent, and what they have in common is backward's own.
"""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from opvet._compare.rounding import free_floats
from opvet._core.key import Key
from opvet._gradcheck import region
from opvet._gradcheck.derivative import Derivative
from opvet._gradcheck.region import Region
from opvet._gradcheck.survey import WORST_USEFUL, Undecided
from opvet._model.finding import Finding
from opvet._model.prose import percent, times
from opvet._numerics import nearby, precision
from opvet._numerics.formats import GROSS_SLICE_ERROR, Format
from opvet._numerics.lines import RANDOM_SIGNS, LineSampler

_SIMPSON = (3 / 8, 9 / 8, 9 / 8, 3 / 8)
# A step is this many times the noise, so that each one crosses a stair.
_STEP_PER_NOISE, _LOG2_STEPS = 6, (-4, -1)
# Of twelve probes, the mean is this many standard errors from the truth once in 10,000 times.
_PROBES, _STANDARD_ERRORS = 12, 5
# If this many probes are within the allowance, no more are taken.
_FIRST_PROBES = 2
# A random cotangent shows errors of any pattern, from this many times the probes' own noise.
_SCATTER = 2.5
# Rounding to four bits, or a kink in every third line, leaves a gradient about half this rough. One
# point near a pole makes it 0.45 at least, and Simpson's rule then says nothing.
_MOST_ROUGHNESS = 0.35
_MOST_RESULTS, _MOST_DIMS, _MOST_COMBINED = 3, 3, 2


@dataclass(frozen=True)
class _Family:
    """`aligned` cotangents follow the change, and show a wrong scale. See `probe.Family`."""

    results: tuple[Key, ...]
    direction: Literal["random", "shift"] = "random"
    aligned: bool = True
    inputs: Region | None = None
    outputs: Mapping[Key, Region] = field(default_factory=dict)

    @property
    def is_dense(self) -> bool:
        return self.direction == "random" and not (self.inputs or self.outputs)


class _Reading(NamedTuple):
    measured: float
    claimed: float
    signal: float  # What a residual is relative to.
    noise: float  # Of the residual, by the third differences along the line.
    elements: int  # The fewer of those that moved and those that were read.
    roughness: float  # Of the gradient along the line, relative to its size.


@dataclass(frozen=True)
class Trend:
    """Backward gives forward's slope. `scale` is the least error that would have been seen."""

    scale: float
    format: Format

    def __str__(self) -> str:
        seen = f"would have seen errors of scale from {percent(self.scale, up=True)}"
        return f"right on average, through rounding like {self.format}; {seen}"


@dataclass(frozen=True)
class _Fault:
    family: _Family
    factor: float  # Of backward over the truth.
    error: float
    noise: float
    roughness: float


class QuantisedGradient:
    """`format` is the coarsest that the operator computes in."""

    def __init__(self, derivative: Derivative, format: Format) -> None:
        self._derivative, self._trial, self._format = derivative, derivative.trial, format
        self._rng = self._trial.rng("quantised", derivative.key)
        step = round(math.log2(_STEP_PER_NOISE * format.noise))
        self._log2_step = min(max(step, _LOG2_STEPS[0]), _LOG2_STEPS[1])
        self._free = free_floats(self._trial.domain, self._trial.case)
        self._factor = 1.0  # To test a guess, backward is divided by it.

    def decide(self, thorough: bool) -> Trend | Undecided | Finding:
        """Unless it is `thorough` it asks fewer families, and the fewest of several changes."""
        scale, most = 0.0, _MOST_COMBINED if self._trial.is_combined else None
        for family in itertools.islice(self._families(thorough), most):
            verdict = self._judge(family)
            if isinstance(verdict, _Fault) and verdict.roughness > _MOST_ROUGHNESS:
                return Undecided("the gradient changes too fast to be judged through the rounding")
            if isinstance(verdict, _Fault):
                return self._finding(verdict)
            if family.is_dense and family.aligned:
                scale = max(scale, verdict)
        if scale > WORST_USEFUL:
            return Undecided("the rounding inside the operator hides the slope")
        return Trend(scale, self._format)

    def _families(self, thorough: bool) -> Iterator[_Family]:
        shapes, shape = self._derivative.shapes, tuple(self._derivative.example.shape)
        results = tuple(shapes)
        for start in range(min(len(results), _MOST_RESULTS) if thorough else 1):
            yield _Family(results[start::_MOST_RESULTS] if thorough else results)
        for end in (-1, 0) if thorough else (-1,):
            yield from (_Family(results, inputs=part) for part in _slices(shape, end))
            parts = {name: _slices(shapes[name], end) for name in results}
            for index in range(_MOST_DIMS):
                if outputs := {k: some[index] for k, some in parts.items() if index < len(some)}:
                    yield _Family(tuple(outputs), outputs=outputs)
        if thorough:
            yield _Family(results, aligned=False)
            yield _Family(results, "shift", aligned=False)

    def _judge(self, family: _Family) -> _Fault | float:
        """If it finds no fault, the least error of scale that it would have found."""
        first = self._readings(
            family, _FIRST_PROBES if family.is_dense or not family.aligned else 1
        )
        allowance = self._allowance(family, first)
        errors = [abs(r.claimed - r.measured) / (r.signal or 1) for r in first]
        if errors and max(errors) <= allowance:
            return 2 * (allowance + max(errors))
        fault = self._fault(family)
        # Fresh probes must show it again.
        return self._fault(family) if isinstance(fault, _Fault) else fault

    def _fault(self, family: _Family) -> _Fault | float:
        readings = self._readings(family, _PROBES)
        if len(readings) < _PROBES / 2:
            return math.inf
        signal = statistics.fmean(reading.signal for reading in readings)
        if not signal:
            return 0.0
        residuals = [(reading.claimed - reading.measured) / signal for reading in readings]
        allowance = self._allowance(family, readings)
        true = sum(reading.measured for reading in readings)
        factor = sum(reading.claimed for reading in readings) / true if true > 0 else math.inf
        if family.aligned:
            error = abs(statistics.fmean(residuals))
            noise = statistics.stdev(residuals) / math.sqrt(len(residuals))
            threshold = allowance + _STANDARD_ERRORS * noise
        else:
            error, noise = statistics.median(map(abs, residuals)), allowance / _SCATTER
            threshold = allowance
        if error <= threshold:
            return threshold + allowance
        roughness = statistics.median(reading.roughness for reading in readings)
        return _Fault(family, factor, error, noise, roughness)

    def _allowance(self, family: _Family, readings: Sequence[_Reading]) -> float:
        if not family.aligned:
            own = statistics.median([r.noise / r.signal for r in readings if r.signal] or [0])
            # Forward and backward may each round two operands.
            return _SCATTER * math.hypot(own, 2 * self._format.noise)
        bias = self._format.bias(min((reading.elements for reading in readings), default=1))
        return bias if family.is_dense else bias + GROSS_SLICE_ERROR

    def _readings(self, family: _Family, count: int) -> list[_Reading]:
        return [reading for _ in range(count) if (reading := self._probe(family))]

    def _probe(self, family: _Family) -> _Reading | None:
        derivative, rng, step = self._derivative, self._rng, self._log2_step
        # Their rounding errors must change too, and a move of a quarter step changes them.
        case = self._trial.case.with_values(nearby.nearby(self._free, rng, step - 2))
        sampler = LineSampler(case.leaves[derivative.key])
        derivative.freeze_constant_row(sampler)
        signs = 1.0 if family.direction == "shift" else RANDOM_SIGNS
        support = family.inputs.mask(sampler.like) if family.inputs else None
        line = sampler.line(step, signs, support, step - 2, rng, uneven=True)
        steps = precision.widened(line.step)
        function = derivative.function(case)
        evaluations = [
            one for index in range(len(_SIMPSON)) if (one := function(line.point(index)))
        ]
        if len(evaluations) < len(_SIMPSON):
            return None
        cotangents, changes, thirds = {}, [], []
        for name in family.results:
            values = [one.values[name] for one in evaluations if name in one.values]
            if [value.shape for value in values] != [derivative.shapes[name]] * len(_SIMPSON):
                return None
            y0, y1, y2, y3 = map(precision.widened, values)
            weights = self._weights(family, name, y2 - y1)
            cotangents[name] = precision.from_real(weights, values[0].dtype)
            weights = precision.widened(cotangents[name])
            changes.append((weights * (y3 - y0)).where(weights != 0, 0).flatten())
            thirds.append((weights * (y3 - y0 - 3 * (y2 - y1))).where(weights != 0, 0).flatten())
        slopes = []
        for evaluation in evaluations:
            gradient = evaluation.pullback({name: v.clone() for name, v in cotangents.items()})
            if gradient is None:
                return None
            slopes.append((precision.widened(gradient) * steps).where(steps != 0, 0) / self._factor)
        terms = torch.stack([w * slope for w, slope in zip(_SIMPSON, slopes, strict=True)]).sum(0)
        change = torch.cat(changes)
        measured, claimed = float(change.sum()), float(terms.sum())
        signal = (
            abs(measured) if family.aligned else max(precision.norm(change), precision.norm(terms))
        )
        # The noise of y3 - y0 over that of the third difference is sqrt(2 / 20).
        noise = precision.norm(torch.cat(thirds)) / math.sqrt(10)
        elements = max(min(int(steps.count_nonzero()), int(change.count_nonzero())), 1)
        reading = _Reading(
            measured, claimed, signal or abs(claimed), noise, elements, _relative_roughness(slopes)
        )
        return reading if all(map(math.isfinite, reading)) else None

    def _weights(self, family: _Family, name: Key, inner: Tensor) -> Tensor:
        """The inner two points give the signs, since they round otherwise than the outer two."""
        weights = self._rng.normal(inner)
        if family.aligned:
            weights = weights.abs_().mul_(inner.sign().nan_to_num_(0))
        if part := family.outputs.get(name):
            weights.mul_(part.mask(weights))
        return weights.where(inner.isfinite(), 0)

    def _finding(self, fault: _Fault) -> Finding:
        derivative, key, family = self._derivative, self._derivative.key, fault.family
        error = f"{percent(min(fault.error, 1e4))} of the gradient"
        if part := family.inputs:
            error += f" of {key}{region.subscript(part.boxes[0], part.shape)}"
        for name, part in list(family.outputs.items())[:1]:
            error += f" through {name}{region.subscript(part.boxes[0], part.shape)}"
        note = f"it rounds like {self._format}, which has been allowed for"
        return derivative.finding(error, fault.noise, note=note, hint=self._hint(fault))

    def _hint(self, fault: _Fault) -> str:
        if not fault.family.is_dense and fault.family.aligned:
            return "is a block at that end left out, or given another one's scale?"
        if fault.family.aligned and fault.factor == 0:
            return "backward gives zero or None, although forward depends on it"
        if fault.family.aligned and math.isfinite(fault.factor):
            self._factor = fault.factor
            even = not any(isinstance(self._judge(f), _Fault) for f in self._families(True))
            cause = (
                "forgotten, swapped or stale" if even else "forgotten or misplaced, or a block lost"
            )
            return f"backward is {times(fault.factor)} the truth on average: is a scale {cause}?"
        return "compare backward's formula with forward's, and which scale goes with which operand"


def _relative_roughness(slopes: Sequence[Tensor]) -> float:
    """The deviation that their third difference implies, over their root mean square."""
    third = precision.norm(slopes[3] - slopes[0] - 3 * (slopes[2] - slopes[1])) / math.sqrt(20)
    size = math.hypot(*map(precision.norm, slopes)) / math.sqrt(len(slopes))
    return third / size if size else 0.0


def _slices(shape: tuple[int, ...], end: int) -> list[Region]:
    """The slice at one `end` of each of the longest dimensions."""
    dims = sorted((d for d, size in enumerate(shape) if size > 2), key=lambda d: -shape[d])
    starts = {dim: end % shape[dim] for dim in dims[:_MOST_DIMS]}
    boxes = (region.narrowed(region.whole(shape), d, at, at + 1) for d, at in starts.items())
    return [Region(shape, (box,)) for box in boxes]
