"""Other sizes: smaller, just past a power of two, one, several times larger, long, and empty."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from opvet._subject import interpreter
from opvet._subject.copies import as_like
from opvet._vary import costs, dtypes, ranks, strides
from opvet._vary.costs import Cost
from opvet._vary.dimensions import Axis, Dimensions, Group
from opvet._vary.resizing import Resizing
from opvet._vary.variation import EVERY_CHECK, Origin, Variation

# "Several times" is five, and at least past a block of 64. An odd factor leaves a partial block.
_SEVERAL = 5
_BLOCK = 64
# Primes just past blocks of 1024, 256 and 128, each with the bytes that a tensor may then take.
_LONG = ((1031, 128 << 10), (263, 256 << 10), (131, 512 << 10))
# A long variation may make this many more allocations than the example, each some microseconds.
_LONG_ALLOCATIONS = 1000
_MOST_GROUPS = 6
_MOST_SPLITS = 3
_MOST_RATIOS = 3


@dataclass(frozen=True)
class _Target:
    sizes: tuple[int, ...]  # The first that the operator accepts is used.
    trusted: bool = True
    most_bytes: int | None = None  # For one tensor. Only one target that has this is used.


def derive(origin: Origin) -> Iterator[Variation]:
    dimensions = Dimensions(origin)
    groups = list(dimensions.groups())[:_MOST_GROUPS]
    explorer = _Explorer(origin, dimensions)
    for group in groups:
        if group.whole:
            # A dimension of one may be there to broadcast, unless it is a batch.
            trusted = group.size > 1 or all(dim == 0 for _, dim in group.axes)
            yield from explorer.vary(group, _targets(group), trusted)
    splits = [(group, part) for group in groups for part in explorer.splits(group)]
    for group, part in splits:
        # An operator that has refused a mismatch checks its shapes, so it means what it accepts.
        alone = group.whole and len({name for name, _ in group.axes}) == 1
        trusted = (explorer.checks_shapes or alone) and group.size > 1
        trusted |= explorer.checks_shapes and all(dim == 0 for _, dim in part)
        free = Group(group.size, part, whole=False)
        targets = list(_targets(free))
        if group.whole and explorer.accepted(group):
            # One size to either side tells the parts apart, and a size of one may broadcast.
            targets = targets[:3]
        yield from explorer.vary(free, targets, trusted)
    yield from itertools.islice(explorer.ratios(lambda size: 2 * size), _MOST_RATIOS)
    yield from itertools.islice(explorer.ratios(lambda _: 1), _MOST_RATIOS)
    yield from ranks.derive(origin)


def _targets(group: Group) -> Iterator[_Target]:
    size = group.size
    if size > 2:
        yield _Target(tuple(dict.fromkeys([size - 1, max(size // 2, 2)])))
    past = (1 << max(size - 1, 1).bit_length()) + 1
    yield _Target((past, 3 * size // 2 if size % 2 == 0 else 2 * size))
    if size > 1:
        yield _Target((1,))
    several = size * max(_SEVERAL, (_BLOCK // size + 1) | 1)
    yield _Target((several, 4 * size))
    for length, most in _LONG:
        if several < length and not interpreter.in_use():
            # So far from the example, a sound recurrence or product may overflow.
            yield _Target((length, length - length % size + size), False, most)
    # An empty batch is an everyday event, and an empty feature dimension is not.
    yield _Target((0,), trusted=all(dim == 0 for _, dim in group.axes))


def _growth(dimensions: Dimensions, targets: Mapping[Axis, int], name: str) -> float:
    return math.prod(
        new / dimensions.sizes[axis] for axis, new in targets.items() if axis[0] == name
    )


class _Explorer:
    """Asks the operator what it accepts."""

    def __init__(self, origin: Origin, dimensions: Dimensions) -> None:
        self._origin, self._dimensions = origin, dimensions
        self._accepted: set[frozenset[Axis]] = set()
        self._refused: list[Group] = []  # The parts that cannot take just any size.
        self._bounds: set[Group] = set()  # Those of them that may only be the smaller.
        self._usual = costs.measured(origin, origin.sample) or Cost(0, 0)

    @property
    def checks_shapes(self) -> bool:
        return bool(self._refused)

    def accepted(self, group: Group) -> bool:
        return group.axes in self._accepted

    def vary(self, group: Group, targets: Iterable[_Target], trusted: bool) -> Iterator[Variation]:
        known, long_done = {group.size: self._usual}, False
        for target in targets:
            if not (target.most_bytes and long_done):
                count = len(known)
                yield from self._reach(group, target, trusted, known)
                long_done |= bool(target.most_bytes) and len(known) > count

    def _reach(
        self, group: Group, target: _Target, trusted: bool, known: dict[int, Cost]
    ) -> Iterator[Variation]:
        """One that is accepted, after the plainest if that is refused, for the report to list."""
        refused = None
        for size in target.sizes:
            cost = costs.foretold(known, size) if size > group.size else Cost(0, 0)
            for targets, sure in self._plans(group, size):
                if target.most_bytes and not self._is_cheap(targets, cost, target.most_bytes):
                    continue
                growth = max(self._growth(targets), cost.largest / self._origin.nbytes)
                if not self._origin.affords(growth):
                    yield self._variation(targets, None, False, growth)
                    return
                for ints_follow in (True, False):
                    resizing = Resizing(self._origin, self._dimensions, targets, ints_follow)
                    if resizing.impossible:
                        break
                    sure_of_all = trusted and target.trusted and sure and not resizing.doubtful
                    variation = self._variation(targets, resizing, sure_of_all, growth)
                    if spent := costs.measured(self._origin, resizing.sample):
                        known[size] = spent
                        self._accepted.add(group.axes)
                        if target.most_bytes:
                            variation = dataclasses.replace(variation, strain="long")
                        yield from filter(None, (refused, variation))
                        if target.most_bytes:
                            yield from dtypes.narrowed(self._origin, variation, torch.bfloat16)
                        return
                    refused = refused or variation
                    if not resizing.has_followers:
                        break
        if refused:
            yield refused

    def splits(self, group: Group) -> list[frozenset[Axis]]:
        """The parts of a group that can change without the rest."""
        parts = self._dimensions.parts(group)
        if not group.whole:
            parts.append(group.axes)
        taken = set(self._dimensions.sizes.values())
        # A step that keeps the parity, to a size that matches no other by chance.
        size = next(s for s in range(group.size + 2, 3 * group.size + 99, 2) if s not in taken)
        found: list[frozenset[Axis]] = []
        for part in parts:
            targets = dict.fromkeys(part, size)
            if len(found) == _MOST_SPLITS or not self._origin.affords(2 * self._growth(targets)):
                break
            if any(part >= smaller for smaller in found):
                continue
            resizing = Resizing(self._origin, self._dimensions, targets, ints_follow=False)
            if self._accepts_with_room(resizing):
                found.append(part)
            else:
                self._refused.append(Group(group.size, part, whole=False))
        return [part for part in found if not self._is_lax_tie(group, part)]

    def _is_lax_tie(self, group: Group, part: frozenset[Axis]) -> bool:
        """Whether `part` may outgrow the other tensors, and they may not outgrow it.

        That is one dimension with half a check, as when gather takes more rows than it has labels.
        """
        rest = Group(group.size, group.axes - part, whole=False)
        if group.whole and dict(part).keys().isdisjoint(dict(rest.axes)) and rest in self._refused:
            self._bounds.add(rest)
        return rest in self._bounds

    def ratios(self, resize: Callable[[int], int]) -> Iterator[Variation]:
        """A part that is tied to the rest may still be a multiple, as grouped heads are, or one."""
        done: list[frozenset[Axis]] = []
        # The first argument is the one that others are broadcast to.
        first = next(iter(self._dimensions.tensors), None)
        for part in self._refused:
            size = resize(part.size)
            targets = dict.fromkeys(part.axes, size)
            growth = self._growth(targets)
            if (
                part in self._bounds
                or size == part.size
                or (size == 1 and first in dict(part.axes))
            ):
                continue
            if any(part.axes >= smaller for smaller in done) or not self._origin.affords(
                4 * growth
            ):
                continue
            resizing = Resizing(self._origin, self._dimensions, targets, ints_follow=False)
            if not resizing.impossible and self._accepts_with_room(resizing):
                done.append(part.axes)
                variation = self._variation(targets, resizing, False, growth)
                # Autograd sums a broadcast gradient, so its shape is no concern here.
                yield dataclasses.replace(variation, checks=("gradient", "reference", "compile"))

    def _plans(self, group: Group, size: int) -> Iterator[tuple[dict[Axis, int], bool]]:
        """Ways to reach a size, each with whether it surely keeps the shapes consistent."""
        dimensions = self._dimensions
        alone = dict.fromkeys(group.axes, size)
        if not group.whole:
            yield alone, True
            return
        relatives = dimensions.relatives(group)
        together = dict(alone)
        for axis, other in dimensions.sizes.items():
            if other in relatives:
                step = other - group.size
                together[axis] = size + step if abs(step) == 1 else other * size // group.size
        if relatives and min(together.values()) >= 0:
            exact = all(abs(r - group.size) == 1 or r * size % group.size == 0 for r in relatives)
            yield together, exact
        yield alone, not relatives
        multiples = {axis: size * factor for axis, factor in dimensions.multiples(group).items()}
        if multiples and alone | multiples != together:
            yield alone | multiples, not relatives

    def _growth(self, targets: Mapping[Axis, int]) -> float:
        """A result may hold a size more often than any input, as attention's scores do."""
        dimensions = self._dimensions
        ratios = {
            dimensions.sizes[axis]: new / dimensions.sizes[axis] for axis, new in targets.items()
        }
        results = [r for r in self._origin.results.values() if not r.is_nested]
        return max(
            *(_growth(dimensions, targets, name) for name in dimensions.tensors),
            *(math.prod(ratios.get(size, 1) for size in r.shape if size > 1) for r in results),
            0,
        )

    def _is_cheap(self, targets: Mapping[Axis, int], cost: Cost, most_bytes: int) -> bool:
        dimensions = self._dimensions
        inputs = (_growth(dimensions, targets, n) * t.nbytes for n, t in dimensions.tensors.items())
        few = cost.allocations <= self._usual.allocations + _LONG_ALLOCATIONS
        return few and max(cost.largest, *inputs) <= most_bytes

    def _accepts_with_room(self, resizing: Resizing) -> bool:
        sample = resizing.sample
        tensors = {name: sample.values[name] for name in self._dimensions.tensors}
        sample = sample.replace({k: _with_room(v) for k, v in tensors.items() if v.numel()})
        return self._origin.attempt(sample) is not None

    def _variation(
        self, targets: Mapping[Axis, int], resizing: Resizing | None, trusted: bool, growth: float
    ) -> Variation:
        changes: list[str] = []
        for name in dict.fromkeys(name for name, _ in sorted(targets, key=self._order)):
            old = list(self._dimensions.tensors[name].shape)
            extra = name in self._dimensions.offsets
            new = [
                targets[name, d] + extra if (name, d) in targets else s for d, s in enumerate(old)
            ]
            changes.append(f"{name} is {new}" + ("" if changes else f" (varied from {old})"))
        resized = {self._dimensions.sizes[axis] for axis in targets}
        sizes, tensors = self._dimensions.sizes, self._dimensions.tensors
        matched = [name for (name, _), size in sizes.items() if size in resized and size > 1]
        left = [name for name in matched if all(name != changed for changed, _ in targets)]
        changes += [f"{name} is still {list(tensors[name].shape)}" for name in left[:1]]
        if resizing:
            changes += [f"{k} is {v}" for k, v in resizing.changes.items() if type(v) is int]
        return Variation(
            name="sizes",
            description=", ".join(changes),
            make=lambda: resizing.sample if resizing else self._origin.sample,
            checks=EVERY_CHECK,
            trusted=trusted,
            growth=growth,
        )

    def _order(self, axis: Axis) -> int:
        return list(self._dimensions.tensors).index(axis[0])


def _with_room(tensor: Tensor) -> Tensor:
    """A kernel that checks no shapes then overruns into the tensor's own storage."""
    flat = strides.dense(tensor).reshape(-1)
    return as_like(tensor, flat.repeat(4)[: len(flat)].view(tensor.shape))
