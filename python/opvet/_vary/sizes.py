"""Other sizes for each group of dimensions, and for the parts of one that can change alone."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from fractions import Fraction

from torch import Tensor

from opvet._compare.trial import Trial
from opvet._core import interpreter
from opvet._core.case import Change
from opvet._core.copies import dense
from opvet._core.dimensions import MOST_PARTS, Group
from opvet._core.domain import OutsideDomain
from opvet._core.extents import Axis, spelt
from opvet._core.rehearsal import probe
from opvet._model.prose import listed
from opvet._vary import accumulation, ndim, size_targets
from opvet._vary.costs import CostModel
from opvet._vary.shapes import Plan, Shapes
from opvet._vary.size_targets import Target
from opvet._vary.variation import Budget, Variation, has_indices, past_limit, untried

_MOST_GROUPS = 8
_MOST_SPLITS = 4
_MOST_RATIOS = 3
_MOST_HUGE = 4
_ACCUMULATES = 64  # A loop may be too slow for a long case, and this many steps can do.
# A case of this many bytes is never too costly, and a long one may have this many full tensors.
_ALWAYS_BYTES, _TENSORS = 512 << 10, 4
# A plan that has failed this often, and never worked, is given up.
_MOST_FAILURES = 6
_COSTLY = "too costly for what it adds"
_BROADCASTS = "a dimension of one may be there to broadcast"
_UNCHECKED = "the operator has refused no shape, so it may need these sizes to be equal"
_ONE_WAY = "the operator checks this size in one direction only"
_UNRELATED = "another size or an integer argument may have to follow"


def derive(trial: Trial, budget: Budget) -> Iterator[Variation]:
    explorer = _Explorer(trial, budget)
    every = list(explorer.dimensions.groups())
    groups = every[:_MOST_GROUPS]
    for group in [one for one in groups if one.whole]:
        yield from explorer.vary(group, explorer.plans(group), _targets(trial, group))
    for group, part in [(one, part) for one in groups for part in explorer.splits(one)]:
        free = Group(group.size, part, whole=False)
        # An operator that has refused a mismatch checks its shapes, so it means what it accepts.
        alone = group.whole and len({key for key, _ in group.axes}) == 1
        doubt = _doubt_of_one(free) if explorer.checks_shapes or alone else _UNCHECKED
        doubt = _ONE_WAY if free in explorer.one_way else doubt
        targets = list(_targets(trial, free))
        if group in explorer.accepted:
            # One size to either side tells the parts apart, and a size of one may broadcast.
            targets = [*targets[:3], Target((2 * group.size,), paired=True)]
        plans = [Plan(free, doubt=doubt), Plan(free, ints_follow=False, doubt=doubt)]
        yield from explorer.vary(free, plans, targets)
    for resize in (
        lambda size: 2 * size,
        lambda size: size // 2 if size % 2 == 0 < size - 2 else size,
        lambda _: 1,
    ):
        ratios = list(explorer.ratios(resize))
        yield from ratios[:_MOST_RATIOS]
        descriptions = [ratio.step.description for ratio in ratios]
        yield from past_limit(Change.BROADCAST, "{}", descriptions, _MOST_RATIOS)
    yield from ndim.derive(trial, budget)
    yield from explorer.huge()
    sizes = [group.size for group in every]
    yield from past_limit(Change.SIZE, "the dimensions of size {}", sizes, _MOST_GROUPS)
    yield from explorer.left_out


def _targets(trial: Trial, group: Group) -> list[Target]:
    return [*size_targets.targets(group.size, trial.constants), Target((0,))]


def _doubt_of_one(group: Group) -> str | None:
    return None if group.size > 1 or all(dim == 0 for _, dim in group.axes) else _BROADCASTS


class _Explorer:
    """Asks the operator what it accepts."""

    def __init__(self, trial: Trial, budget: Budget) -> None:
        self._trial, self._budget, self._shapes = trial, budget, Shapes(trial)
        self.dimensions = self._shapes.dimensions
        self.left_out: list[Variation] = []
        self.accepted: set[Group] = set()
        self.one_way: set[Group] = set()  # The parts that may only outgrow the rest.
        self._least: dict[Group, tuple[int, int]] = {}  # The smallest size, and its plan.
        self._largest: dict[Group, tuple[int, int]] = {}
        self._refused: list[Group] = []  # The parts that cannot take just any size.
        self._bounds: set[Group] = set()  # Those of them that may only be the smaller.
        self._costs: dict[int, CostModel] = {}
        self._failures: defaultdict[int, float] = defaultdict(float)

    @property
    def checks_shapes(self) -> bool:
        # A Triton launcher's view() refuses some shapes by the way, and the kernel trusts the rest.
        return bool(self._refused) and not interpreter.has_launched()

    def plans(self, group: Group) -> list[Plan]:
        """Ways to change it, the safest first: sizes that look related are changed with it."""
        dimensions, doubt = self.dimensions, _doubt_of_one(group)
        relatives = dimensions.relatives(group)
        related = tuple(
            (axis, Fraction(1), size - group.size)
            if abs(size - group.size) == 1
            else (axis, Fraction(size, group.size), 0)
            for axis, size in dimensions.sizes.items()
            if size in relatives
        )
        multiples = tuple(
            (a, Fraction(factor), 0) for a, factor in dimensions.multiples(group).items()
        )
        unrelated = doubt or (_UNRELATED if related else None)
        plans = [
            Plan(group, related, doubt=doubt),
            Plan(group, doubt=unrelated),
            Plan(group, multiples, doubt=unrelated),
        ]
        plans += [dataclasses.replace(p, ints_follow=False, doubt=_UNRELATED) for p in plans]
        return list(dict.fromkeys(plans))

    def vary(
        self, group: Group, plans: list[Plan], targets: Iterable[Target]
    ) -> Iterator[Variation]:
        scalars = self._trial.domain.scalars(self._trial.case).values()
        if not any(type(value) is int and value > 1 for value in scalars):
            plans = [plan for plan in plans if plan.ints_follow]
        done, long_done = {group.size}, False
        for target in targets:
            if target.sizes[0] in done or (target.most_bytes and long_done):
                continue
            for variation in self._reach(group, plans, target, done):
                long_done |= variation.step.stress == "long"
                yield variation

    def _reach(
        self, group: Group, plans: list[Plan], target: Target, done: set[int]
    ) -> Iterator[Variation]:
        """One that is accepted, after the plainest if that is not, for the report to list."""
        plainest = None
        for size in target.sizes:
            if size in done:
                break
            for plan in plans:
                parameter = self._shapes.parameter(plan)
                if plan is not plans[0] and self._failures[parameter] >= _MOST_FAILURES:
                    continue
                variation, is_accepted = self._tried(parameter, size, target)
                self._failures[parameter] += -math.inf if is_accepted else 1
                if not is_accepted:
                    if plainest is None or (plainest.obstacle and not variation.obstacle):
                        plainest = variation
                    continue
                done.add(size)
                self._note(group, parameter, variation)
                yield from [plainest] if plainest and not plainest.obstacle else []
                if target.most_bytes:
                    yield (variation := variation.but(stress="long"))
                else:
                    yield variation.setting(group, target.paired) if size else variation
                if target.most_bytes or (target.paired and size > max(_ACCUMULATES, group.size)):
                    yield from accumulation.derive(self._trial, variation)
                return
        yield from [plainest] if plainest else []

    def _tried(self, parameter: int, size: int, target: Target) -> tuple[Variation, bool]:
        shapes, plan = self._shapes, self._shapes.plan(parameter)
        described = f"{self._name(plan.group)} at {size}"
        if parameter not in self._costs:
            self._costs[parameter] = CostModel(
                self._budget, plan.group.size, lambda v: self._affordable({parameter: v})
            )
        try:
            growth, costs = shapes.growth(plan.targets(size)), self._costs[parameter]
            # Where many sizes follow one, a tensor grows by a high power of it.
            square = self._budget.usual * (size / max(plan.group.size, 1)) ** 2
            most = _TENSORS * target.most_bytes if target.most_bytes else max(_ALWAYS_BYTES, square)
            if not self._budget.affords(growth):
                return untried(Change.SIZE, described, self._budget.exceeded), False
            if growth > 1 and growth * self._budget.usual > most:
                return untried(Change.SIZE, described, _COSTLY), False
            if not costs.reaches(size, target.allows(self._budget)):
                why = _COSTLY if target.most_bytes else self._budget.exceeded
                return untried(Change.SIZE, described, why), False
            variation = shapes.variation({parameter: size})
        except OutsideDomain as outside:
            return untried(Change.SIZE, described, str(outside)), False
        return variation, costs.accepts(size)

    def _affordable(self, values: dict[Hashable, int]) -> Variation:
        if not self._budget.affords(self._shapes.growth(self._shapes.targets(values))):
            raise OutsideDomain(self._budget.exceeded)
        return self._shapes.variation(values)

    def _note(self, group: Group, parameter: int, variation: Variation) -> None:
        self.accepted.add(group)
        size = variation.values[parameter]
        if size and not variation.step.doubt:
            sizes = self._least if size < group.size else self._largest
            pick = min if size < group.size else max
            sizes[group] = pick(sizes.get(group, (size, parameter)), (size, parameter))

    def huge(self) -> Iterator[Variation]:
        """For the groups that have grown furthest."""
        least: dict[Hashable, int] = {p: size for g, (size, p) in self._least.items() if g.whole}
        grown = sorted(self._largest.items(), key=lambda item: -item[1][0])
        for group, (_, parameter) in grown[:_MOST_HUGE]:
            others = {p: v for p, v in least.items() if self._shapes.usual(p) != group.size}
            yield from size_targets.huge(
                self._budget, self._shapes, parameter, others, self._name(group)
            )
        names = [self._name(group) for group, _ in grown]
        yield from past_limit(Change.HUGE, "{} past 2^15", names, _MOST_HUGE)

    def splits(self, group: Group) -> list[frozenset[Axis]]:
        """The parts of a group that can change without the rest."""
        every = self.dimensions.parts(group)
        parts = every[:MOST_PARTS] + ([] if group.whole else [group.axes])
        apart = f"further dimensions of size {group.size} apart"
        if parts and has_indices(self._trial.case) and not self._budget.may_risk:
            self.left_out.append(untried(Change.SIZE, apart))
            return []
        taken = set(self.dimensions.sizes.values())
        # A step that keeps the parity, to a size that matches no other by chance.
        size = next(s for s in range(group.size + 2, 3 * group.size + 99, 2) if s not in taken)
        found: list[frozenset[Axis]] = []
        is_cut = len(every) > MOST_PARTS
        # Of a long list's elements, one stands for all.
        most = 1 if self._trial.is_shortened else _MOST_SPLITS
        for part in parts:
            if any(part >= smaller for smaller in found):
                continue
            growth = self._shapes.growth(dict.fromkeys(part, size))
            if len(found) == most or not self._budget.affords(2 * growth):
                is_cut = True
                break
            free = Group(group.size, part, whole=False)
            if (accepts := self._accepts(free, size)) is not None:
                (found.append(part) if accepts else self._refused.append(free))
        if is_cut:
            why = f"past the limit of {most}, or of {MOST_PARTS} trial calls"
            self.left_out.append(untried(Change.SIZE, apart, why))
        ties = [part for part in found if self._is_lax_tie(group, part)]
        # A feature may well be wider than what acts on it. Only a reference can say what is due.
        wider = [p for p in ties if self._trial.reference and all(dim > 0 for _, dim in p)]
        self.one_way.update(Group(group.size, part, whole=False) for part in wider)
        return [part for part in found if part not in ties or part in wider]

    def _is_lax_tie(self, group: Group, part: frozenset[Axis]) -> bool:
        """Whether the operator checks this size in one direction only.

        `part` may outgrow the other tensors, as when gather takes more rows than it has labels.
        """
        rest = Group(group.size, group.axes - part, whole=False)
        if group.whole and dict(part).keys().isdisjoint(dict(rest.axes)) and rest in self._refused:
            self._bounds.add(rest)
        return rest in self._bounds

    def ratios(self, resize: Callable[[int], int]) -> Iterator[Variation]:
        """A part that is tied to the rest may still be a multiple, as grouped heads are, or one."""
        done: list[frozenset[Axis]] = []
        # The first argument is the one that others are broadcast to.
        first = next(iter(self.dimensions.tensors), None)
        for part in self._refused:
            size = resize(part.size)
            if part in self._bounds or size == part.size or any(part.axes >= one for one in done):
                continue
            if size < part.size and first in dict(part.axes):
                continue
            growth = self._shapes.growth(dict.fromkeys(part.axes, size))
            if self._budget.affords(4 * growth) and self._accepts(part, size):
                done.append(part.axes)
                plan = Plan(part, ints_follow=False, doubt="the example has these sizes equal")
                variation = self._shapes.variation({self._shapes.parameter(plan): size})
                # Autograd sums a broadcast gradient, so its shape is no concern here.
                variation = variation.setting(part, paired=1 < size < part.size)
                yield variation.but(change=Change.BROADCAST, risky=False)

    def _accepts(self, part: Group, size: int) -> bool | None:
        """None if the case cannot be made."""
        parameter = self._shapes.parameter(Plan(part, ints_follow=False))
        try:
            case = self._shapes.variation({parameter: size})(self._trial.case)
        except OutsideDomain:
            return None
        tensors = {
            k: t for k, t in case.tensors.items() if k in self.dimensions.tensors and t.numel()
        }
        case = case.with_tensors({key: _with_room(tensor) for key, tensor in tensors.items()})
        strays = interpreter.strays()
        accepts = probe(self._trial.executor, case) is not None
        # Only a reference can show that a kernel should have coped with shapes that it overruns.
        return accepts and (interpreter.strays() == strays or self._trial.reference is not None)

    def _name(self, group: Group) -> str:
        return listed(spelt(axis) for axis in self.dimensions.sizes if axis in group.axes)


def _with_room(tensor: Tensor) -> Tensor:
    """A kernel that checks no shapes then overruns into the tensor's own storage."""
    flat = dense(tensor).reshape(-1)
    return flat.repeat(4)[: len(flat)].view(tensor.shape)
