"""Finds the laws that an operator obeys along the axes of one case."""

import enum
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from opvet._checks.laws import kinds
from opvet._checks.laws.experiments import (
    Experiment,
    ExperimentRunner,
    Followers,
    Tolerance,
    options,
    same_values,
)
from opvet._checks.laws.slices import Member, Slices, has_both_signs, is_bound, numbers
from opvet._core.case import Case
from opvet._core.dimensions import Dimensions, Group
from opvet._core.domain import Domain
from opvet._core.key import Key
from opvet._numerics import nearby, precision, structure
from opvet._numerics.rng import Rng

_MOST_GROUPS, _MOST_CANDIDATES, _MOST_RESULTS = 5, 4, 4


class Kind(enum.Enum):
    """The value says it of some slices."""

    INDEPENDENT = "are independent"
    CAUSAL = "depend only on earlier ones"
    ORDER = "may come in any order"
    SHIFT = "give a shifted result when they are shifted"
    RESUME = "may be run in chunks, each from the last one's state"
    CUT = "give the cut result when they are cut"
    REPEAT = "give the same result when they are repeated"
    PAD = "give the same result when they are padded with zeros"


@dataclass(frozen=True)
class AxisLaws:
    """
    Attributes:
        results: For each kind, the results that obey it. Those that need another size than the
            case's are the ones that may, and have yet to be tested.
        states: As for `kinds.resumption`.
    """

    slices: Slices
    results: Mapping[Kind, Followers]
    states: Mapping[Key, Key] = field(default_factory=dict)

    @property
    def is_batch(self) -> bool:
        return Kind.INDEPENDENT in self.results and Kind.ORDER in self.results

    @property
    def is_reduced(self) -> bool:
        """Whether all slices act together, and their order means nothing."""
        return Kind.ORDER in self.results and Kind.INDEPENDENT not in self.results

    def __str__(self) -> str:
        shown = (Kind.INDEPENDENT, Kind.CAUSAL, Kind.ORDER, Kind.SHIFT)
        return f"{self.slices} {' and '.join(k.value for k in shown if k in self.results)}"


def learn_all(runner: ExperimentRunner) -> Iterator[AxisLaws]:
    """Of the trial's own case."""
    trial = runner.trial
    dimensions = Dimensions(trial.domain, trial.case)
    if (packed := segments(trial.domain, trial.case, dimensions)) and (
        found := learn(runner, packed, trial.case)
    ):
        yield found
    for group in itertools.islice((g for g in dimensions.groups() if g.size > 1), _MOST_GROUPS):
        taken: set[tuple[Key, int]] = set()
        for slices in itertools.islice(_candidates(dimensions, group), _MOST_CANDIDATES):
            if not slices.axes & taken and (found := learn(runner, slices, trial.case)):
                yield found
                # Both dimensions of a square tensor may be shuffled together, and each alone.
                taken |= slices.axes if len(dict(slices.axes)) == len(slices.axes) else set()


def _candidates(dimensions: Dimensions, group: Group) -> Iterator[Slices]:
    """Sizes may match by chance, so after the whole group come the axes in the same place."""
    tensors, domain = dimensions.tensors, dimensions.domain
    axes = [a for a in dimensions.sizes if a in group.axes and a[0] in dimensions.case.leaves]
    axes = [(k, d) for k, d in axes if k not in domain.relations.partitions]
    if any(dim and structure.index_columns(tensors[key]) for key, dim in axes):
        return
    places = [(dim, dim - tensors[key].dim()) for key, dim in axes]
    parts = [
        [axis for axis, other in zip(axes, places, strict=True) if other[end] == place[end]]
        for end in (0, 1)
        for place in places
    ]
    first = axes[:1] and [axis for axis in axes if axis[0] == axes[0][0]]
    parts = [axes, *parts] if len(first) == 1 else [*parts, axes]
    integers = {axis for axis in axes if structure.is_index(tensors[axis[0]])}
    for part in dict.fromkeys(map(tuple, parts)):
        # Indices and lengths that belong together must not be parted.
        if part and integers & set(part) in (integers, set()):
            yield Slices.along(domain, part)


def segments(
    domain: Domain, case: Case, dimensions: Dimensions, key: Key | None = None
) -> Slices | None:
    """Those of the partition `key`, or of the first, with all others that have as many."""
    relations = domain.relations
    free = [k for k in relations.partitions if k not in relations.derivations or k == key]
    counts = {k: len(relations.lengths(k, relations.integers[k])) for k in free}
    key = key or next(iter(free), None)
    if key is None or {k.path[0] for k in domain.fixed} & {k.path[0] for k in relations.integers}:
        return None
    members: dict[Key, Member] = {}
    for partition in sorted((k for k in free if counts[k] == counts[key]), key=lambda k: k != key):
        for extent in relations.partitions[partition].totals:
            *others, (owner, dim) = extent.factors
            if owner in dimensions.tensors and all(relations.sizes[axis] == 1 for axis in others):
                members.setdefault(owner, Member(owner, dim, partition))
    for (owner, dim), size in dimensions.sizes.items() if members else ():
        if (
            (dim, size) == (0, counts[key])
            and owner in case.leaves
            and owner not in relations.partitions
        ):
            members.setdefault(owner, Member(owner, 0))
    kept = tuple(m for m in members.values() if m.key not in relations.derivations)
    return Slices(domain, kept) if kept and kept[0].partition else None


def may_move(slices: Slices, case: Case) -> bool:
    """Whether the slices can be put in another order without harm to any index."""
    return not any(is_bound(slices.domain, key, case.leaves[key]) for key, _, _ in slices.members)


def _is_indexed(slices: Slices, by_members: bool = False) -> bool:
    """Whether lengths or indices count along them. Lengths that are all full hide that."""
    indices = slices.domain.relations.indices.items()
    counting = (one for column, one in indices if by_members or not slices.of(column.key))
    bounds = (bound for one in counting for bound in one.likely)
    return any(slices.axes & set(bound.extent.factors) for bound in bounds)


def learn(
    runner: ExperimentRunner, slices: Slices, case: Case, large: bool = False
) -> AxisLaws | None:
    """Values that are `large` may take a kernel out of its domain, so they only ever confirm."""
    return _Learner(runner, slices, case, large).laws() if slices.count(case) > 1 else None


class _Learner:
    def __init__(self, runner: ExperimentRunner, slices: Slices, case: Case, large: bool) -> None:
        self._runner, self._slices, self._case, self._large = runner, slices, case, large
        self._count = slices.count(case)
        self._moves = may_move(slices, case) and not _is_indexed(slices)
        self._answer = runner.answer(case)

    def laws(self) -> AxisLaws | None:
        slices, case = self._slices, self._case
        along = {
            key: list(options(slices, case, key, self._answer[key])) for key in self._responsive()
        }
        if not along:
            return None
        exact: Tolerance = "bitwise" if self._runner.is_repeatable else "strict"
        changes = kinds.independence(slices, case, self._rng(), self._large)
        independent = self._obeying(along, changes, exact)
        if independent and self._compete(independent):
            return None
        ordered = self._ordered(along, independent)
        results = {Kind.INDEPENDENT: independent, Kind.ORDER: ordered}
        states: dict[Key, Key] = {}
        if not slices.partitions:
            rest = {
                k: dims for k, dims in along.items() if k not in independent and k not in ordered
            }
            rest = {} if _is_indexed(slices, by_members=True) else rest
            changes = kinds.causality(slices, case, self._rng(), self._large)
            causal = self._smoothly_dependent(self._obeying(rest, changes, exact))
            states = self._states(causal) if causal else {}
            reduced = {} if independent else ordered
            results |= {
                Kind.CAUSAL: causal,
                Kind.SHIFT: self._obeying(rest, self._shifts(), "strict"),
                Kind.CUT: {**independent, **causal},
                Kind.REPEAT: reduced,
                Kind.PAD: {
                    k: dims for k, dims in reduced.items() if not dims and self._takes_zeros
                },
                Kind.RESUME: {**causal, **dict.fromkeys(states.values(), ())} if states else {},
            }
        found = {kind: followers for kind, followers in results.items() if followers}
        return AxisLaws(slices, found, states) if found else None

    def _responsive(self) -> list[Key]:
        """The results that the slices act on. Whole numbers may stay the same by chance."""
        slices, case = self._slices, self._case
        others = slices.other_values(case, self._rng())
        other = self._runner.answer(slices.edited(case, numbers(self._count), others))
        values = (
            (k, t) for k, t in self._answer.items() if t.is_floating_point() or t.is_complex()
        )
        return [
            key
            for key, tensor in values
            if not structure.is_discrete(precision.widened(tensor))
            if key in other and not same_values(tensor, other[key])
        ][:_MOST_RESULTS]

    def _compete(self, independent: Followers) -> bool:
        slices, runner = self._slices, self._runner
        # Slices that are alike would write to the same place.
        writes_elsewhere = any(not slices.of(key) for key in runner.trial.written)
        if slices.partitions or writes_elsewhere or not self._moves:
            return False
        crowding = kinds.crowding(slices, self._case)
        fits = slices.domain.relations.hold_in(crowding.second)
        return fits and not all(runner.agreement(crowding, slices, independent, "strict").values())

    def _ordered(
        self, along: Mapping[Key, list[tuple[Member, ...]]], independent: Followers
    ) -> Followers:
        # All dimensions of that size may follow at once. Without any, the result stays as it is.
        ways = {key: [*dims, sum(dims, ())] for key, dims in along.items()}
        ways |= {key: [*some, ()] for key, some in ways.items() if key.role == "written"}
        if independent:
            ways = {key: some for key, some in ways.items() if key.role == "written"}
            ways |= {key: [dims] for key, dims in independent.items()}
        # One of the two is odd, which changes the sign of a determinant.
        rng = self._rng()
        shuffles = (kinds.order(self._slices, self._case, rng, fixed) for fixed in (0, 1))
        return self._obeying(ways, shuffles, "strict") if self._moves else {}

    @property
    def _takes_zeros(self) -> bool:
        """Weights that are never negative may have to add up to more than zero."""
        return any(map(has_both_signs, self._slices.data(self._case).values()))

    def _shifts(self) -> Iterator[Experiment]:
        if self._moves and self._count > 2 and self._takes_zeros:
            yield kinds.shift(self._slices, self._case)

    def _obeying(
        self,
        ways: Mapping[Key, list[tuple[Member, ...]]],
        experiments: Iterable[Experiment],
        tolerance: Tolerance,
    ) -> Followers:
        """Each result that passes all the experiments that it can be put to, in its first way."""
        left = {(key, dims): False for key, some in ways.items() for dims in some}
        for experiment in experiments if left else ():
            for key, dims in list(left):
                agrees = self._runner.agreement(experiment, self._slices, {key: dims}, tolerance)
                if agrees.get(key):
                    left[key, dims] = True
                elif key in agrees:
                    del left[key, dims]
            if not left:
                break
        return {key: dims for (key, dims), tested in reversed(left.items()) if tested}

    def _smoothly_dependent(self, followers: Followers) -> Followers:
        """Tokens that only take each other's places at an expert are no sequence."""
        if not followers:
            return {}
        slices, case, middle = self._slices, self._case, self._count // 2
        moved = nearby.perturb_ulps(slices.data(case), self._runner.coarsest, self._rng())
        later = numbers(middle, min(middle + 2, self._count))
        second = slices.edited(case, numbers(middle), moved)
        experiment = Experiment(case, second, later, later, "")
        agrees = self._runner.agreement(experiment, slices, followers, "bitwise")
        return {key: dims for key, dims in followers.items() if agrees.get(key) is False}

    def _states(self, causal: Followers) -> dict[Key, Key]:
        """Each argument that is written, or that has the shape of a further result."""
        arguments = self._slices.domain.arguments(self._case).items()
        others = {k: t for k, t in arguments if not self._slices.of(k) and t.is_floating_point()}
        states: dict[Key, Key] = {}
        for source, result in self._answer.items():
            fitting = (
                k
                for k, t in reversed(others.items())
                if t.shape == result.shape and k not in states
            )
            key = source.input if source.role == "written" else next(fitting, None)
            if source not in causal and key in others and key is not None:
                states[key] = source
        return states

    def _rng(self) -> Rng:
        return self._runner.trial.rng("laws", "learning")
