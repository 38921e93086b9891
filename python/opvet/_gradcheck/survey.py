"""Decides whether the gradient of one input is right, within a fixed number of probes."""

import dataclasses
import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from opvet._core.key import Key
from opvet._gradcheck import confirmation, region
from opvet._gradcheck.confirmation import Mismatch, Refuted
from opvet._gradcheck.probe import POINTS, Family, Prober
from opvet._gradcheck.reading import Reading, pooled_noise
from opvet._model.prose import listed
from opvet._numerics import precision

# A passing input takes at most 150 forward and backward passes, six of them outside the survey.
_MOST_PROBES = (150 - 6) // POINTS
_ALIGNED_RESERVE = 2
_TOP_LOG2_STEP = 1
# Results beyond this many share their dense probes.
_MOST_GROUPS = 3
# Faults at an edge are large, so its probes stop tuning the step at this noise over signal.
_EDGE_NOISE_RATIO = 0.02
# A random probe hits when |error * normal| passes its threshold: 84 times in 100 at five times it.
_RANDOM_MARGIN = 5
# An aligned probe needs room for a neighbouring step, with up to twice the noise, to hit as well.
_ALIGNED_MARGIN = 2.5
# A pass that could miss a gradient of half the size is no verdict.
WORST_USEFUL = 0.5
# Steps of forward below this length could be the rounding of a hidden 16-bit intermediate.
_FINE_STAIRCASE = -4
# A screen stops at a probe that would miss one wrong element about this seldom.
_SCREEN_MISSES = 0.01
# Up to this many elements in all results, a screen takes two random probes.
_FEW_RESULTS = 8
# A screen probes apart the results that do not move, if there are more results than this.
_MANY_RESULTS = 12
# A screen goes on until it would see a gradient that is too large or too small by this share.
_SCREEN_SCALE = 0.03
# The same for a screen of gross faults, and the noise over signal at which one probe is enough.
_GROSS_SCALE, _GROSS_MISSES = 0.15, 1e-3
# From this many elements, in the input and in the results, one probe measures its noise exactly and
# costs much. A survey then tunes its steps less, and takes the edges together.
_LARGE = 1 << 18
# With this much noise over signal, a probe still sees a gradient that is wholly wrong.
_SENSITIVE = 0.1


@dataclass(frozen=True)
class Agreement:
    """The smallest relative errors that would have been seen. Infinite where none is claimed."""

    scale: float = 0.0  # Of the whole gradient.
    scattered: float = 0.0  # Of any pattern, by its norm.
    edge: float = 0.0  # In a first or last element or slice, relative to a typical one.
    stepped: bool = False  # Forward moves in fine steps, and backward gives their trend.

    @property
    def constant(self) -> bool:
        """Forward does not depend on the input, and backward says so."""
        return self.scale == 0

    def weakest(self, other: "Agreement") -> "Agreement":
        return Agreement(*map(max, dataclasses.astuple(self), dataclasses.astuple(other)))


@dataclass(frozen=True)
class Undecided:
    reason: str


@dataclass(frozen=True)
class Screening:
    status: Literal["clean", "suspicious", "blind"]
    scale: float | None = None  # As in `Agreement`, where one is claimed.


Verdict = Agreement | Mismatch | Undecided


class _Found(Exception):
    def __init__(self, mismatch: Mismatch) -> None:
        self.mismatch = mismatch


def survey(prober: Prober, shapes: Mapping[Key, tuple[int, ...]]) -> Verdict:
    """`shapes` are those of the differentiable results."""
    if not prober.sampler.movable:
        return Undecided("it has no finite element to move")
    try:
        return _Survey(prober, shapes).run()
    except _Found as found:
        return found.mismatch


def screen(prober: Prober, shapes: Mapping[Key, tuple[int, ...]], gross: bool = False) -> Screening:
    """A few probes, to decide whether a survey is called for. Fewer suffice for `gross` faults."""
    results = tuple(shapes)
    if len(results) > _MANY_RESULTS:
        if not prober.moved and prober.sampler.movable:
            prober.probe(Family("random", results), prober.longest_for_rounding)
        results, still = _by_dependence(prober, results)
        leak = still and prober.probe(Family("random", still), prober.usual_log2_step)
        if leak and leak.hit:
            return Screening("suspicious")
    ends = {name: edges[0] for name in results if (edges := region.edges(shapes[name], 1))}
    # In 16 bits the steps are rounded at random, and none of their length can be spared.
    dense = Family("random", results, uneven=prober.coarsest.itemsize >= 4)
    families = [dense]
    if not gross:
        families.append(Family("radial", results))
        families += [Family("random", results, edge) for edge in region.edges(prober.shape, 1)]
    families += [Family("random", tuple(ends), outputs=ends)] if ends else []
    # A single wrong element is this share of the gradient's norm.
    one_element = 1 / math.sqrt(math.prod(prober.shape) * len(results))
    # A cotangent has eight values, so the few elements that backward confuses may get the same.
    if 1 < sum(map(math.prod, shapes.values())) <= _FEW_RESULTS:
        families.insert(0, dataclasses.replace(dense))
    sensitive, scale = False, math.inf
    for family in families if prober.sampler.movable else ():
        if (reading := prober.probe(family, prober.usual_log2_step)) is None:
            continue
        if reading.hit:
            return Screening("suspicious")
        if family is dense and reading.signal:
            scale = _RANDOM_MARGIN * _resolution([reading]) * math.sqrt(len(results))
            unseen = _GROSS_MISSES if gross else _SCREEN_MISSES * one_element
            if reading.threshold() < unseen * reading.signal:
                return Screening("clean", scale)
        sensitive |= reading.signal == 0 or reading.noise_ratio < _SENSITIVE
    wanted = _GROSS_SCALE if gross else _SCREEN_SCALE
    if math.isfinite(scale) and scale > wanted:
        # A wrong scale adds up only along the gradient. A longer step outgrows the rounding.
        for log2_step in (prober.usual_log2_step, prober.usual_log2_step + 2):
            if reading := prober.probe(Family("aligned", results), log2_step):
                if reading.hit:
                    return Screening("suspicious")
                scale = min(scale, _aligned_resolution([reading]) * len(results))
            if scale <= wanted:
                break
    if not sensitive and scale > WORST_USEFUL:
        return Screening("blind")
    return Screening("clean", scale if scale <= WORST_USEFUL else None)


def _by_dependence(
    prober: Prober, names: tuple[Key, ...]
) -> tuple[tuple[Key, ...], tuple[Key, ...]]:
    """The results that have moved with the input, and those whose rounding would only blur them."""
    if not prober.moved:
        return names, ()
    moving = tuple(name for name in names if name in prober.moved)
    return moving, tuple(name for name in names if name not in prober.moved)


class _Survey:
    def __init__(self, prober: Prober, shapes: Mapping[Key, tuple[int, ...]]) -> None:
        self.prober, self.shapes = prober, shapes
        lowest = round(math.log2(torch.finfo(prober.sampler.dtype).eps))
        self.allowed = range(lowest, _TOP_LOG2_STEP + 1)
        self.trusted = self.allowed  # Shrinks when some step lengths prove misleading.
        self.doubt: str | None = None
        self.contradicted = False  # A step that was distrusted has refuted a trusted one.
        self.allowance = precision.allowance(prober.coarsest)
        self.budget = prober.count + _MOST_PROBES
        self.is_large = min(math.prod(prober.shape), sum(map(math.prod, shapes.values()))) >= _LARGE

    def run(self) -> Verdict:
        names, still = tuple(self.shapes), tuple[Key, ...]()
        if len(names) > _MOST_GROUPS:
            self._take(Family("random", names), self.prober.longest_for_rounding)
            names, still = _by_dependence(self.prober, names)
        groups = [names[i::_MOST_GROUPS] for i in range(min(len(names), _MOST_GROUPS))]
        tries = 2 if self.is_large else 5 - len(groups)
        groups += [still] if still else []
        total, undecided, log2_step = Agreement(), None, self.prober.usual_log2_step
        for group in groups:
            verdict, log2_step = self._dense(group, log2_step, tries)
            if self.is_large and isinstance(verdict, Undecided):
                self.is_large, tries = False, max(5 - len(groups), 2)
                verdict, log2_step = self._dense(group, log2_step, tries)
            if isinstance(verdict, Undecided):
                of = f"through {listed(group)}, " if len(groups) > 1 else ""
                undecided = undecided or Undecided(of + verdict.reason)
            else:
                total = total.weakest(verdict)
        if not total.constant or undecided:
            total = dataclasses.replace(
                total, edge=self._directed(names, log2_step, total.scattered)
            )
        total = dataclasses.replace(total, stepped=self.trusted.start > self.allowed.start)
        return Undecided(self.doubt) if self.doubt else undecided or total

    def _dense(
        self, results: tuple[Key, ...], start: int, tries: int
    ) -> tuple[Agreement | Undecided, int]:
        log2_step, random = self._tune(Family("random", results), start, self.allowance, tries)
        if not random:
            return Undecided("no step stays where the results and the gradient are finite"), start
        if all(reading.signal == 0 for reading in random):
            return Agreement(), start
        # The last of three is the first of `_directed`.
        self._top_up(Family("random", results), log2_step, random, 2 if self.is_large else 3)
        # An error that random probes barely see uses up the budget, and aligned ones see it well.
        self.budget = max(self.budget, self.prober.count + _ALIGNED_RESERVE)
        aligned_log2_step, aligned = self._tune(
            Family("aligned", results), log2_step, self.allowance / 10, tries
        )
        self._top_up(
            Family("aligned", results), aligned_log2_step, aligned, 1 if self.is_large else 2
        )

        scattered = _RANDOM_MARGIN * _resolution(random) * math.sqrt(len(results))
        scale = min(_aligned_resolution(aligned) * len(results), scattered)
        if scale <= WORST_USEFUL:
            # Relative to the larger of the two sides, so a gradient that is too large needs more.
            return Agreement(scale / (1 - scale), _claim(scattered)), log2_step
        noise_alone = all(r.backward_noisy and r.noise_ratio > 1 / 4 for r in random + aligned)
        if noise_alone and all(reading.noise < 32 * reading.rounding for reading in random):
            return Agreement(), start  # Both sides are zero but for rounding.
        if all(reading.noise < 2 * reading.rounding for reading in random):
            return Undecided("the results change by too little to show in their dtype"), log2_step
        return Undecided(
            "kinks, jumps, saturation or noise hide the slope at every step length"
        ), log2_step

    def _directed(self, results: tuple[Key, ...], start: int, scattered: float) -> float:
        """Returns the smallest error at an edge of the input that it would have seen."""
        # The typical element of the gradient, under the cotangent that all the results share.
        dense = self._take(Family("random", results), start)
        typical = dense.signal / dense.step_weight if dense else 0.0
        weakest = 0.0 if math.prod(self.prober.shape) > 2 else 2 * scattered
        for family in self._directed_families(results):
            log2_step, readings = self._tune(
                family, start, _EDGE_NOISE_RATIO, 1 if self.is_large else 3
            )
            is_enough = self.is_large and family.direction != "random"
            if any(reading.signal for reading in readings) and not is_enough:
                self._top_up(family, log2_step, readings, 2)
            if family.inputs:
                # One end of the region, and one result, has a share of the step_weight.
                dilution = math.sqrt(len(family.inputs.boxes) * len(results))
                least = max((r.threshold() / r.step_weight for r in readings), default=math.inf)
                seen = _RANDOM_MARGIN * dilution * least
                weakest = max(weakest, seen / typical if typical else math.inf)
        return _claim(weakest)

    def _directed_families(self, results: tuple[Key, ...]) -> Iterator[Family]:
        shape = self.prober.shape
        yield Family("radial", results)
        if math.prod(shape) > 1:
            yield Family("shift", results)
        if math.prod(shape) > 2:
            yield Family("random", results, region.corners(shape))
        if sum(size > 1 for size in shape) > 1:
            yield from (
                Family("random", results, edge)
                for edge in region.edges(shape, 1 if self.is_large else 3)
            )
        # A weight's gradient without the batch's last row is wrong everywhere, but faintly.
        edges = {
            name: region.edges(self.shapes[name], 1 if self.is_large else 2) for name in results
        }
        for index in range(2):
            outputs = {name: found[index] for name, found in edges.items() if index < len(found)}
            if outputs:
                yield Family("random", tuple(outputs), outputs=outputs)

    def _tune(
        self, family: Family, start: int, noise_ratio: float, tries: int
    ) -> tuple[int, list[Reading]]:
        """Looks for the step length with the least noise over signal."""
        tried: dict[int, Reading | None] = {}
        log2_step: int | None = min(max(start, self.trusted[0]), self.trusted[-1])
        while log2_step is not None and len(tried) < tries and self.prober.count < self.budget:
            trusted = self.trusted
            tried[log2_step] = reading = self._take(family, log2_step)
            if self.trusted != trusted:
                tried = {r: found for r, found in tried.items() if r in self.trusted}
                log2_step = min(max(log2_step, self.trusted[0]), self.trusted[-1])
            elif reading and reading.noise_ratio <= noise_ratio:
                break
            else:
                log2_step = _next_log2_step(
                    tried, noise_ratio, self.trusted, self.prober.longest_for_rounding
                )
        valid = {log2_step: reading for log2_step, reading in tried.items() if reading}
        if not valid:
            return start, []
        best = min(valid, key=lambda log2_step: valid[log2_step].noise_ratio)
        # On a plateau, long steps see only its jumps and its rim, and short ones rightly nothing.
        zero = all(reading.backward_zero for reading in valid.values())
        flat = [
            r for r in valid if valid[r].signal == 0 and (zero or r >= self.prober.usual_log2_step)
        ]
        if flat and valid[best].noise_ratio > _SENSITIVE:
            best = flat[0]
        return best, [valid[best]]

    def _top_up(self, family: Family, log2_step: int, readings: list[Reading], count: int) -> None:
        for _ in range(count - len(readings)):
            within = self.prober.count < self.budget and log2_step in self.trusted
            if within and (reading := self._take(family, log2_step)) and log2_step in self.trusted:
                readings.append(reading)

    def _take(self, family: Family, log2_step: int) -> Reading | None:
        """One probe. A hit is followed up at once."""
        reading = self.prober.probe(family, log2_step)
        if not (reading and reading.hit):
            return reading
        if self.contradicted:
            return None
        if not (mismatch := confirmation.repeat(self.prober, family, log2_step)):
            # The noise was underestimated, and the residual is the better estimate of it.
            return dataclasses.replace(reading, noise=abs(reading.residual) / 2)
        before = self.prober.count
        mismatch = confirmation.isolate_result(self.prober, mismatch)
        outcome = confirmation.check_other_steps(self.prober, mismatch, self.allowed)
        if isinstance(outcome, Mismatch):
            raise _Found(outcome)
        if isinstance(outcome, Refuted):
            self._distrust(family, log2_step, outcome)
            self.budget += self.prober.count - before
        else:
            self.doubt = outcome.reason
        return None

    def _distrust(self, family: Family, log2_step: int, refuted: Refuted) -> None:
        if refuted.flat and refuted.finest_support <= _FINE_STAIRCASE:
            self.doubt = (
                "backward gives zero, and forward moves in fine steps: if those are the rounding "
                "of an intermediate, the gradient is missing"
            )
        if refuted.flat and family.inputs and self.doubt:
            return  # A short step of a few elements may be lost in rounding, unlike one of many.
        if refuted.log2_step not in self.trusted:
            self.contradicted = True
            self.doubt = self.doubt or "forward and backward agree at some step lengths only"
        elif refuted.log2_step > log2_step:
            self.trusted = range(refuted.log2_step, self.trusted.stop)
        else:
            self.trusted = range(self.trusted.start, refuted.log2_step + 1)


def _next_log2_step(
    tried: Mapping[int, Reading | None], noise_ratio: float, trusted: range, longest: int
) -> int | None:
    """Past `longest` it goes only to outgrow the results' rounding: such steps can alias."""
    valid = {log2_step: reading for log2_step, reading in tried.items() if reading}
    if not valid:
        candidates = [min(tried) - 3, max(tried) + 2]
    elif all(reading.signal == 0 for reading in valid.values()):
        candidates = [0]  # One long step, in case the change is lost in rounding.
    else:
        best = min(valid, key=lambda log2_step: valid[log2_step].noise_ratio)
        reading = valid[best]
        octaves = math.ceil(math.log2(min(reading.noise_ratio, 1) / noise_ratio))
        # Rounding falls in proportion to the step; curvature grows with its square.
        up, down = best + min(max(octaves, 1), 5), best - min(max((octaves + 1) // 2, 1), 5)
        above = min((log2_step for log2_step in tried if log2_step > best), default=None)
        below = max((log2_step for log2_step in tried if log2_step < best), default=None)
        up = up if above is None else (best + above) // 2
        down = down if below is None else (best + below + 1) // 2
        rounding_bound = reading.noise < 3 * reading.rounding
        up = up if rounding_bound else min(up, max(longest, best))
        # A shorter step that was worse, and not for rounding, has met a hidden coarse intermediate.
        shorter = None if below is None else tried[below]
        hidden = shorter and above is None and shorter.noise > 3 * shorter.rounding
        candidates = [up, down] if rounding_bound or hidden else [down, up]
    clamped = (min(max(log2_step, trusted[0]), trusted[-1]) for log2_step in candidates)
    return next((log2_step for log2_step in clamped if log2_step not in tried), None)


def _resolution(readings: list[Reading]) -> float:
    """The threshold of a hit, relative to the signal."""
    least = pooled_noise(readings)
    signal = statistics.median(reading.signal for reading in readings)
    return max(r.threshold(least) for r in readings) / signal if signal else math.inf


def _aligned_resolution(readings: list[Reading]) -> float:
    if not all(reading.signal for reading in readings):
        return math.inf
    return max(
        (
            (
                reading.threshold(_ALIGNED_MARGIN * reading.noise)
                + 2 * reading.bias
                + abs(reading.residual)
            )
            / reading.signal
            for reading in readings
        ),
        default=math.inf,
    )


def _claim(error: float) -> float:
    """An error adds to the signal, and with it to the threshold, so none is claimed past this."""
    return error if error <= 2 else math.inf
