"""Two calls whose answers must agree in some slices, and whether they do."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from opvet._checks.laws.slices import Member, Slices
from opvet._compare.difference import difference, gap
from opvet._compare.trial import Trial
from opvet._core.case import Case, describe
from opvet._core.executor import Answer, Raised
from opvet._core.key import Key
from opvet._numerics import precision, structure

# For each result, the dimensions that follow the slices. Without any, all of it is compared.
Followers = Mapping[Key, tuple[Member, ...]]
# `strict` is for learning a law, and `noise` for holding the operator to one.
Tolerance = Literal["bitwise", "strict", "noise"]

_NEIGHBOURS = 4
# Sums in another order stay within this share of the norm, in 32 bits or more.
_REORDERED = 2e-5


@dataclass(frozen=True)
class Experiment:
    """The slices `here` of the first answer are due to be the slices `there` of the second.

    Attributes:
        change: What makes the second case of the first. It is only ever shown.
        only_values: The second differs in the values of other slices alone.
        fn: What to call in the operator's place on the second.
    """

    first: Case
    second: Case
    here: Tensor
    there: Tensor
    change: str
    only_values: bool = False
    fn: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Departure:
    """`share` is that of the worst slice, relative to a typical one."""

    key: Key
    share: float
    cases: str
    worst: str
    first_slice: int = 0


def strict_share(dtype: torch.dtype) -> float:
    """In 16 bits most elements must have the same bits."""
    return max(torch.finfo(dtype).eps / 2, _REORDERED)


class ExperimentRunner:
    """Runs experiments for one trial. It keeps the answers for the cases that come again."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        tensors = [*trial.case.tensors.values(), *trial.observation.run.results.values()]
        declared = [trial.precision.dtype] if trial.precision else []
        self.coarsest = precision.coarsest([*(tensor.dtype for tensor in tensors), *declared])
        self._kept = [(trial.case, _plain(trial.observation.run.answer(trial.written)))]

    def answer(self, case: Case, fn: Callable[..., Any] | None = None) -> Answer:
        """Of forward. It is empty if the operator refuses the case."""
        for kept, answer in self._kept if fn is None else ():
            if kept is case:
                return answer
        executor = self.trial.executor.calling(fn) if fn else self.trial.executor
        run = executor.attempt(case)
        answer = _plain(run.answer(k for k in self.trial.written if k in run.inputs)) if run else {}
        if fn is None:
            self._kept[1:] = [*self._kept[1:][-1:], (case, answer)]
        return answer

    @functools.cached_property
    def is_repeatable(self) -> bool:
        once, again = self.answer(self.trial.case), self.answer(self.trial.case.replace({}))
        return once.keys() == again.keys() and all(same_values(once[k], again[k]) for k in once)

    def agreement(
        self, experiment: Experiment, slices: Slices, followers: Followers, tolerance: Tolerance
    ) -> dict[Key, bool]:
        """A tensor that cannot be compared is left out."""
        return _Sides(self, experiment, slices, followers, False).agreement(tolerance)

    def outcome(
        self,
        experiment: Experiment,
        slices: Slices,
        followers: Followers,
        tolerance: Tolerance,
        gradients: bool = False,
    ) -> dict[Key, Departure | None]:
        """As `agreement`, with None for a tensor that agrees."""
        sides = _Sides(self, experiment, slices, followers, gradients)
        agreement = sides.agreement(tolerance).items()
        return {key: None if agrees else sides.departure(key) for key, agrees in agreement}


class _Sides:
    def __init__(
        self,
        runner: ExperimentRunner,
        experiment: Experiment,
        slices: Slices,
        followers: Followers,
        gradients: bool,
    ) -> None:
        self._runner, self._trial, self._experiment = runner, runner.trial, experiment
        self._slices, self._followers, self._gradients = slices, followers, gradients

    @functools.cached_property
    def _own(self) -> dict[Key, tuple[Tensor, Tensor]]:
        return self.pairs(self._experiment.first, self._experiment.second)

    def agreement(self, tolerance: Tolerance) -> dict[Key, bool]:
        found = {}
        for key, (expected, actual) in self._own.items():
            if expected.is_floating_point() or expected.is_complex():
                expected, actual = precision.widened(expected), precision.widened(actual)
            if expected.equal(actual):
                if tolerance != "strict" or expected.any():  # Zeros teach no law.
                    found[key] = True
                continue
            error = precision.norm(gap(*map(_subtractable, (actual, expected))))
            if not math.isfinite(error):  # That is for the stability check to judge.
                continue
            # A sum over the slices, such as the gradient of a weight, has no fixed order.
            is_sum = key.role == "gradient" and not self._slices.of(key.input)
            if not error or (tolerance == "bitwise" and not is_sum):
                found[key] = not error
            elif tolerance == "strict":
                size = precision.norm(_subtractable(expected).nan_to_num(0, 0, 0))
                found[key] = error <= strict_share(self._runner.coarsest) * size
            else:
                found[key] = self._is_noise(key, *self._own[key])
        return found

    def pairs(self, first: Case, second: Case) -> dict[Key, tuple[Tensor, Tensor]]:
        experiment = self._experiment
        if self._gradients and first.differentiable:
            ours = self._with_gradients(first, experiment.here, None)
            theirs = self._with_gradients(second, experiment.there, experiment.fn)
        else:
            ours = self._runner.answer(first)
            theirs = self._runner.answer(second, experiment.fn)
        pairs = {}
        for key in (key for key in ours if key in theirs):
            if key not in self._followers and key.role != "gradient":
                continue
            expected = self._taken(first, key, ours[key], experiment.here)
            actual = self._taken(second, key, theirs[key], experiment.there)
            if expected is None or actual is None or expected.shape != actual.shape:
                continue
            if (
                key.role == "gradient"
                and experiment.only_values
                and (members := self._members(key))
            ):
                # No gradient reaches the slices that the chosen results do not depend on.
                chosen = self._slices.mask(first, ours[key], members, experiment.here)
                expected, actual = ours[key].where(chosen, 0), theirs[key]
            if expected.numel() and expected.dtype == actual.dtype:
                pairs[key] = expected, actual
        return pairs

    def _members(self, key: Key) -> tuple[Member, ...]:
        return self._slices.of(key.input) if key.role == "gradient" else self._followers[key]

    def _fits(self, case: Case, tensor: Tensor, members: tuple[Member, ...]) -> bool:
        extent = functools.partial(self._slices.extent, case)
        return all(d < tensor.dim() and tensor.shape[d] == extent(p) for _, d, p in members)

    def _taken(self, case: Case, key: Key, tensor: Tensor, numbers: Tensor) -> Tensor | None:
        members = self._members(key)
        if not self._fits(case, tensor, members):
            return None
        return self._slices.take(case, tensor, members, numbers)

    def _with_gradients(self, case: Case, numbers: Tensor, fn: Callable[..., Any] | None) -> Answer:
        """For the same cotangents in the slices that are compared, and zeros in the others."""
        trial = self._trial
        run = (trial.executor.calling(fn) if fn else trial.executor).attempt(case)
        if run is None:
            return {}
        answer = _plain(run.answer(key for key in trial.written if key in run.inputs))
        rng, cotangents = trial.rng("laws", "cotangents"), {}
        for key, result in run.differentiable.items():
            members = self._followers.get(key)
            if members is None or key not in answer:
                continue
            if len(members) > 1 or not (
                structure.is_movable(result) and self._fits(case, result, members)
            ):
                return answer
            cotangents[key] = rng.normal(self._slices.take(case, answer[key], members, numbers))
            for _, dim, partition in members:
                places = self._slices.places(case, partition, numbers)
                places = places.to(result.device, non_blocking=True)
                cotangents[key] = torch.zeros_like(result).index_copy_(dim, places, cotangents[key])
        try:
            return answer | _plain(run.gradients(run.filled(cotangents)) if cotangents else {})
        except Raised:
            return answer

    @functools.cached_property
    def _neighbours(self) -> list[dict[Key, tuple[Tensor, Tensor]]]:
        """Each case is moved by itself, which also breaks the ties that an experiment has made."""
        trial, experiment, rng = self._trial, self._experiment, self._trial.rng("laws", "noise")
        moved = functools.partial(trial.domain.perturbed, coarsest=self._runner.coarsest, rng=rng)
        return [
            self.pairs(moved(experiment.first), moved(experiment.second))
            for _ in range(_NEIGHBOURS)
        ]

    def _is_noise(self, key: Key, expected: Tensor, actual: Tensor) -> bool:
        coarsest = self._runner.coarsest
        if not difference(actual, expected, [], coarsest):
            return True
        nearby = [pairs[key] for pairs in self._neighbours if key in pairs]
        return not (
            difference(actual, expected, [pair[0] for pair in nearby], coarsest)
            and difference(expected, actual, [pair[1] for pair in nearby], coarsest)
        )

    def departure(self, key: Key) -> Departure:
        experiment, members, (expected, actual) = (
            self._experiment,
            self._members(key),
            self._own[key],
        )
        values = [precision.as_real(tensor).double() for tensor in (expected, actual)]
        error = gap(*values)
        index = [int(i) for i in torch.unravel_index(error.argmax().cpu(), error.shape)]
        was, now = (float(tensor[tuple(index)]) for tensor in values)
        by_slice = error.movedim(members[0].dim, 0) if members else error[None]
        norms = by_slice.reshape(len(by_slice), -1).norm(dim=1)
        typical = max(precision.norm(v.nan_to_num(0, 0, 0)) for v in values) / math.sqrt(len(norms))
        first = int((norms > norms.max() / 100).nonzero()[0])
        for _, dim, partition in (
            () if key.role == "gradient" and experiment.only_values else members
        ):
            index[dim] = int(
                self._slices.places(experiment.first, partition, experiment.here)[index[dim]]
            )
        shown = self._slices.members[0].key
        before, after = (
            describe(case.leaves[shown]) for case in (experiment.first, experiment.second)
        )
        cases = f"{shown} is {before}; then {experiment.change}"
        # Two values that differ in their last bits must not read the same.
        digits = 6 if f"{was:.6g}" != f"{now:.6g}" else 17
        worst = (
            f"{key}{index[: expected.dim()] or ''} is {was:.{digits}g}, and then {now:.{digits}g}"
        )
        cases += f", to {after}" if after != before else ""
        return Departure(key, float(norms.max()) / typical, cases, worst, first)


def options(slices: Slices, case: Case, key: Key, result: Tensor) -> Iterator[tuple[Member, ...]]:
    """The dimensions in which a result may follow the slices, the likeliest first."""
    found = [
        Member(key, dim, partition)
        for partition in [*slices.partitions, None]
        for dim, size in enumerate(result.shape)
        if size == slices.extent(case, partition)
    ]
    yield from ((m,) for m in sorted(found, key=lambda m: m.dim != slices.members[0].dim))


def _subtractable(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_floating_point() else tensor.double()


def _plain(answer: Answer) -> Answer:
    return {key: tensor.detach() for key, tensor in answer.items() if structure.is_plain(tensor)}


def same_values(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    return precision.widened(a).nan_to_num().equal(precision.widened(b).nan_to_num())
