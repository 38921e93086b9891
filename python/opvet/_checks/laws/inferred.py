"""Holds an operator to the laws of its example, and tells a fault from a sound exception.

Sound operators bend these laws. A window is outgrown, tokens compete for an expert, a limit on a
norm is reached. So a departure is reported only if the law holds for the same values and settings
at the example's sizes, and then either holds again beyond this size, or breaks as no such design
does.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from opvet._checks.laws import forms, kinds, learning
from opvet._checks.laws.experiments import (
    Departure,
    Experiment,
    ExperimentRunner,
    Followers,
    Tolerance,
    strict_share,
)
from opvet._checks.laws.forms import Form
from opvet._checks.laws.learning import AxisLaws, Kind
from opvet._checks.laws.sizes import Resize, Sizes
from opvet._checks.laws.slices import Slices, has_both_signs, numbers
from opvet._compare.trial import Trial
from opvet._core.case import Case
from opvet._numerics import precision

_ACROSS_SIZES = (Kind.CUT, Kind.REPEAT, Kind.PAD, Kind.RESUME)
# No departure counts below the first share, or below this many times a quantiser's noise. Where a
# law may end at some size by design, it takes the last share.
_LEAST, _NOISES, _GROSS = 0.01, 6, 0.25
_LARGER = 16
# A law that has bent this often is asked no more.
_MOST_BENDS = 6
_MOST_WITNESSES, _MOST_BATCHES = 3, 16
# A slice that reaches less than this share of what it reached on the example has a window.
_REACH = 0.9
# Beyond the lengths that they were trained on, position encodings are rescaled on purpose.
_LONGEST_CONTEXT = 2048


@dataclass(frozen=True, eq=False)
class AxisLaw:
    axis: AxisLaws
    kind: Kind

    def __str__(self) -> str:
        return f"{self.axis.slices} {self.kind.value}"


Law = AxisLaw | Form


class InferredLaws:
    """Those of the example."""

    def __init__(self, example: Trial) -> None:
        runner = ExperimentRunner(example)
        self.axes = list(learning.learn_all(runner))
        self.forms = forms.learn(runner, example.case)
        along = (AxisLaw(axis, kind) for axis in self.axes for kind in axis.results)
        self._laws: list[Law] = [*self.forms, *along]
        self._bends: Counter[Law] = Counter()
        self._sizes: Sizes | None = None

    def broken(self, trial: Trial) -> tuple[Law, Departure] | bool:
        """The first one that is. Otherwise whether any was tested."""
        self._sizes = self._sizes or Sizes(trial)
        changes, tested = self._sizes.changes(trial.case), False
        if changes is None or any(resize.size == 0 for resize in changes):
            return False
        examination = _Examination(trial, self._sizes, changes, self.axes)
        for law in self._laws:
            found = self._bends[law] < _MOST_BENDS and examination.departure(law)
            tested |= found is True
            if isinstance(found, Departure):
                if examination.is_fault(law, found):
                    return law, found
                self._bends[law] += 1
                for other in self._laws:
                    if isinstance(other, AxisLaw) and other.axis is examination.interacting:
                        self._bends[other] = _MOST_BENDS
        return tested


class _Examination:
    """Of one case."""

    def __init__(
        self, trial: Trial, sizes: Sizes, changes: Sequence[Resize], axes: Sequence[AxisLaws]
    ) -> None:
        self._trial, self._case, self._runner = trial, trial.case, ExperimentRunner(trial)
        self._sizes, self._changes, self._axes = sizes, changes, axes
        self.interacting: AxisLaws | None = None  # A batch that has proved to be none, by design.

    def departure(self, law: Law) -> Departure | bool:
        """True if the law holds, and False if it does not apply."""
        if isinstance(law, Form):
            applies = self._changes or law.is_of_a_buffer
            return bool(applies) and law.departure(self._runner, self._case)
        axis, own = law.axis, self._own(law.axis)
        if axis.slices.count(self._case) < (1 if law.kind is Kind.CUT else 2):
            return False
        if law.kind in _ACROSS_SIZES and not (
            own and own.slices.axes == axis.slices.axes and self._sizes.can_undo(self._case, own)
        ):
            return False
        is_packed = bool(axis.slices.partitions)
        # Shuffling a batch shows all that changing some of its slices would.
        if axis.is_batch and not is_packed and law.kind is Kind.INDEPENDENT:
            return False
        if not (own or is_packed or (axis.is_batch and law.kind is Kind.ORDER)):
            return False
        return self._test(law, self._case, "noise")

    def _own(self, axis: AxisLaws) -> Resize | None:
        return next((r for r in self._changes if r.slices.axes & axis.slices.axes), None)

    def _test(self, law: Law, case: Case, tolerance: Tolerance) -> Departure | bool:
        if isinstance(law, Form):
            return law.departure(self._runner, case, close=tolerance == "strict")
        # The gradient check ties gradients to results, so one law and the single changes suffice.
        gradients = law.kind is Kind.ORDER and tolerance == "noise" and not self._trial.is_combined
        tested, results = False, law.axis.results[law.kind]
        for experiment in self._experiments(law, case):
            if not self._trial.domain.relations.hold_in(experiment.second):
                continue
            outcome = self._runner.outcome(
                experiment, law.axis.slices, results, tolerance, gradients
            )
            for found in filter(None, outcome.values()):
                if tolerance == "strict" or found.share > self._least:
                    return found
            tested |= bool(outcome)
        return tested

    @property
    def _least(self) -> float:
        """Another blocking gives a quantised operator other rounding errors."""
        coarse = self._trial.quantisation(thorough=False)
        return max(_LEAST, _NOISES * coarse.noise) if coarse else _LEAST

    def _experiments(self, law: AxisLaw, case: Case) -> Iterator[Experiment]:
        axis, kind, rng = law.axis, law.kind, self._trial.rng("laws")
        slices = axis.slices
        if kind is Kind.INDEPENDENT:
            yield from itertools.islice(kinds.independence(slices, case, rng), 1)
        elif kind is Kind.CAUSAL:
            yield from itertools.islice(kinds.causality(slices, case, rng), 2)
        elif kind is Kind.ORDER:
            yield kinds.order(slices, case, rng)
        elif kind is Kind.SHIFT:
            yield from [kinds.shift(slices, case)] if slices.count(case) > 2 else []
        elif own := self._own(axis):
            slices = Slices(slices.domain, slices.members, own.slices.followers)
            if kind is Kind.CUT:
                yield kinds.cut(slices, case, own.usual, spread=axis.is_batch)
            elif kind is Kind.REPEAT:
                yield kinds.repetition(slices, case, own.usual)
            elif kind is Kind.PAD:
                yield kinds.padding(slices, case, own.usual)
            elif chunks := self._sizes.chunks(own, slices.count(case)):
                results = axis.results[kind]
                yield kinds.resumption(self._trial, slices, case, results, axis.states, chunks)

    def is_fault(self, law: Law, found: Departure) -> bool:
        trial, executor = self._trial, self._trial.executor
        if executor.draws_random_numbers(self._case) or not self._holds_at_the_examples_sizes(law):
            return False
        if trial.comparator.plain_difference(self._runner.answer(self._case.replace({}))):
            return False
        if (
            isinstance(law, AxisLaw)
            and law.kind in (Kind.REPEAT, Kind.PAD)
            and (own := self._own(law.axis))
        ):
            # A term in 1 / n or in n may have been too small to see on the example.
            ratio = min(own.size, own.usual) / max(own.size, own.usual)
            if found.share * ratio < 2 * strict_share(self._runner.coarsest):
                return False
        is_own = isinstance(law, Form) or self._own(law.axis) is not None
        if (is_own or found.share > _GROSS) and self._holds_beyond(law):
            return True
        if self._crosses_a_setting() or self._has_a_window():
            return False
        return self._is_unlike_any_design(law, found)

    def _is_unlike_any_design(self, law: Law, found: Departure) -> bool:
        changes = self._changes
        whole = not any(map(self._sizes.parts_a_group, changes))
        plain = all(min(resize.size, resize.usual) > 1 for resize in changes)
        if isinstance(law, Form):
            # Long products underflow, and long sums of what is bounded may leave a range.
            shorter = all(resize.size < resize.usual for resize in changes)
            return whole and (law.is_of_a_buffer or (plain and (law.dim is not None or shorter)))
        axis, own = law.axis, self._own(law.axis)
        if axis.slices.partitions:
            return found.share > _GROSS or law.kind is Kind.INDEPENDENT
        if axis.is_batch:
            leads = axis.slices.members[0].dim == 0 and plain and found.share > _GROSS
            is_resized = own is not None and own.slices.axes == axis.slices.axes
            if (is_resized or leads) and self._slices_interact(axis):
                self.interacting = axis
                return False
            return is_resized or leads
        assert own is not None
        if law.kind is Kind.CUT:
            return own.size <= _LONGEST_CONTEXT
        if law.kind in (Kind.CAUSAL, Kind.RESUME):
            return whole and not self._trial.domain.relations.indices
        return whole and plain and len(changes) == 1 and found.share > _GROSS

    @functools.cached_property
    def _base(self) -> Case | None:
        """The case at the example's sizes."""
        if self._changes and (base := self._sizes.as_the_example(self._case, self._changes)):
            return base
        if self._sizes.has_the_examples_settings(self._case, self._changes):
            return self._trial.example.case
        return None

    def _holds_at_the_examples_sizes(self, law: Law) -> bool:
        base = self._base
        if base is None:
            return False
        if isinstance(law, Form):
            return law in forms.learn(self._runner, base, large=True)
        again = learning.learn(self._runner, law.axis.slices, base, large=True)
        if again is None or (again.is_batch, again.is_reduced) != (
            law.axis.is_batch,
            law.axis.is_reduced,
        ):
            return False
        if not law.axis.results[law.kind].items() <= again.results.get(law.kind, {}).items():
            return False
        own = self._own(law.axis)
        if law.kind not in _ACROSS_SIZES or own is None:
            return True
        # The law needs a second size. Twice the example's is the most like it.
        sizes = [
            size for size in (2 * own.usual, own.usual / 2) if size in self._sizes.accepted(own)
        ]
        sizes += (
            [own.usual - 1]
            if law.axis.is_batch and own.usual - 1 in self._sizes.accepted(own)
            else []
        )
        is_sum = law.kind in (Kind.REPEAT, Kind.PAD)
        bases = [base, *self._extremes(law.axis.slices, base)] if is_sum else [base]
        return any(
            size > 1 and all(self._holds_at(law, one, own, int(size)) for one in bases)
            for size in sizes
        )

    def _extremes(self, slices: Slices, case: Case) -> Iterator[Case]:
        """A maximum ignores zeros while a value is positive, and a limit what stays below it."""
        signed = {key: t for key, t in slices.data(case).items() if has_both_signs(t)}
        if signed:
            yield case.with_values({key: t.abs() for key, t in signed.items()})
            yield case.with_values({key: -t.abs() for key, t in signed.items()})
            small = {key: t for key, t in signed.items() if t.abs().max() < 1}
            yield from (
                [case.with_values({k: t / t.abs().max() for k, t in small.items()})]
                if small
                else []
            )
            yield case.with_values({key: _LARGER * t for key, t in signed.items()})

    def _holds_at(self, law: Law, case: Case, resize: Resize, size: int) -> bool:
        other = self._sizes.resized(case, resize, size)
        return other is not None and self._test(law, other, "strict") is True

    def _holds_beyond(self, law: Law) -> bool:
        """At a size on the far side of this one. What ends by design does not come back."""
        if len(self._changes) != 1:
            return False
        (resize,) = self._changes
        beyond = [
            size
            for size in self._sizes.accepted(resize)
            if size > resize.size > resize.usual or 2 < size < resize.size < resize.usual
        ]
        beyond.sort(key=lambda size: -math.gcd(size, resize.usual))
        return any(
            self._holds_at(law, self._case, resize, size) for size in beyond[:_MOST_WITNESSES]
        )

    def _crosses_a_setting(self) -> bool:
        """Whether a size has passed an integer such as a window, a top k or a capacity."""
        subject, followers = (
            self._trial.subject,
            {k for r in self._changes for k in r.slices.followers},
        )
        settings = {**self._trial.domain.omitted(self._case), **self._case.leaves}
        values = [value for key, value in settings.items() if key not in followers]
        values += [value for module in subject.holders.modules for value in vars(module).values()]
        return any(
            type(value) is int and max(min(r.size, r.usual), 2) <= value <= max(r.size, r.usual)
            for value in values
            for r in self._changes
        )

    def _has_a_window(self) -> bool:
        """Whether an end of some reduced axis no longer reaches all that the axis does."""
        example = self._trial.example.case
        return any(
            self._reach(axis.slices, self._case, end)
            < _REACH * self._reach(axis.slices, example, end)
            for axis in self._axes
            if axis.is_reduced and axis.slices.count(self._case) > 1
            for end in (0, -1)
        )

    def _reach(self, slices: Slices, case: Case, end: int) -> float:
        every, usual = numbers(slices.count(case)), self._runner.answer(case)
        others = slices.other_values(case, self._trial.rng("laws", "reach"))

        def changed(chosen: Tensor) -> int:
            answer = self._runner.answer(slices.edited(case, chosen, others))
            pairs = (
                (usual[k], t) for k, t in answer.items() if k in usual and usual[k].shape == t.shape
            )
            return sum(int((precision.widened(a) != precision.widened(b)).sum()) for a, b in pairs)

        in_all = changed(every)
        return changed(every[end, None]) / in_all if in_all else 1.0

    def _slices_interact(self, axis: AxisLaws) -> bool:
        """Whether they have come to act on each other as by design, and not by a wrong index.

        A limit on the whole treats all places alike. A limit on room is reached sooner by slices
        that are alike.
        """
        slices, case, results = axis.slices, self._case, axis.results[Kind.INDEPENDENT]
        if self._test(AxisLaw(axis, Kind.ORDER), case, "noise") is True:
            return isinstance(self._test(AxisLaw(axis, Kind.INDEPENDENT), case, "noise"), Departure)
        count, own = slices.count(case), self._own(axis)
        if own is None or own.slices.axes != slices.axes:
            return False
        first = functools.partial(self._first_departing_slice, slices, results, own)
        # In a longer case, the copies of one slice lie side by side.
        mixed = kinds.order(slices, case, self._trial.rng("laws", "mixed")).second
        return first(slices.selected(mixed, numbers(1).expand(count))) < first(mixed)

    def _first_departing_slice(
        self, slices: Slices, results: Followers, own: Resize, case: Case
    ) -> int:
        """The first one whose result is not what it is at the head of a batch of the usual size."""
        slices, count = Slices(slices.domain, slices.members, own.slices.followers), own.size
        every = numbers(count)
        head = every[: _MOST_BATCHES * own.usual].split(own.usual)
        sample = every[:: count // (_MOST_BATCHES * own.usual) + 1].split(own.usual)
        for here in (*head, *(sample if count > _MOST_BATCHES * own.usual else ())):
            second = slices.selected(case, here[numbers(own.usual).clamp_max(len(here) - 1)])
            experiment = Experiment(case, second, here, numbers(len(here)), "")
            outcome = self._runner.outcome(experiment, slices, results, "noise")
            if found := [int(here[one.first_slice]) for one in outcome.values() if one]:
                return min(found)
        return count
