"""The values to try for a size, whether it is a dimension's or a builder's parameter."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from opvet._core import interpreter
from opvet._core.case import Change
from opvet._core.domain import OutsideDomain
from opvet._core.rehearsal import Cost
from opvet._vary.costs import CostModel
from opvet._vary.variation import Budget, Space, Variation, untried

# "Several times" is five, and at least past a block of 64. An odd factor leaves a partial block.
_SEVERAL = 5
_BLOCK = 64
# Primes just past blocks of 1024, 256 and 128, each with the bytes that a tensor may then take.
_LONG = ((1031, 128 << 10), (263, 256 << 10), (131, 512 << 10))
# Past the limits of a grid and of 16 bits, by enough for the rest to be a plain share.
_HUGE = ((1 << 16) + (1 << 12) + 1, (1 << 15) + (1 << 11) + 1)
# For one tensor, and for all arguments and results together: a list may hold hundreds.
_HUGE_BYTES, _HUGE_BYTES_IN_ALL = 5 << 20, 40 << 20
# Predicted from far below, a buffer is this much too large if its size does not grow at all.
_HOPEFUL = 16
# A long variation may make this many more allocations than the example, each some microseconds.
# That is enough for a loop that makes one in each step.
_LONG_ALLOCATIONS = 1500
MOST_CONSTANTS = 6
_PAIRED_CONSTANTS = 2


@dataclass(frozen=True)
class Target:
    sizes: tuple[int, ...]  # The first that the operator accepts is used.
    paired: bool = False
    most_bytes: int | None = None  # For one tensor. Only one target that has this is used.

    def allows(self, budget: Budget) -> Callable[[Cost], bool]:
        return budget.allows if self.most_bytes is None else _cheap(budget, self.most_bytes)


def targets(size: int, constants: Sequence[int] = ()) -> Iterator[Target]:
    """The simplest first. `constants` are those of the operator's source."""
    if size > 2:
        yield Target(tuple(dict.fromkeys([size - 1, max(size // 2, 2)])), paired=True)
    past = (1 << max(size - 1, 1).bit_length()) + 1
    yield Target((past, 3 * size // 2 if size % 2 == 0 else 2 * size), paired=size <= 2)
    if size > 1:
        yield Target((1,), paired=True)
    # A fast path may take only whole blocks, or only multiples of the example's.
    yield Target((2 * size,) if size % 16 == 0 else (-(-size // 16) * 16, 2 * size), paired=True)
    several = size * max(_SEVERAL, (_BLOCK // size + 1) | 1)
    yield Target((several, 4 * size, 3 * size), paired=True)
    yield Target((2 * size,))
    if size % _BLOCK:
        yield Target((-(-size // _BLOCK) * _BLOCK,))
    for place, constant in enumerate(constants[:MOST_CONSTANTS]):
        for side in (0, 1, -1) if constant <= _LONG[0][0] * _SEVERAL else ():
            yield Target((constant + side,), paired=place < _PAIRED_CONSTANTS and side >= 0)
    for length, most in _LONG:
        if several < length and not interpreter.is_stock():
            yield Target((length, length - length % size + size), most_bytes=most)


def huge(
    budget: Budget, space: Space, parameter: Hashable, least: Mapping[Hashable, int], name: str
) -> Iterator[Variation]:
    """One size past 2^16 or 2^15. The others take their `least` values as far as they can."""
    usual, small, cost = space.usual(parameter), dict[Hashable, int](), budget.cost
    if interpreter.is_stock() or usual > _HUGE[-1]:
        return
    others = [other for other in least if other != parameter]
    for other in others:
        # A size of one hides most faults, but each of two doubles the cost.
        for size in dict.fromkeys(
            [max(least[other], 2) if len(others) <= 2 else least[other], least[other]]
        ):
            with contextlib.suppress(OutsideDomain):
                variation = space.variation({**small, other: size})
                if (
                    not variation.step.doubt
                    and (found := budget.rehearse(variation))
                    and found.cost.number
                ):
                    small[other], cost = size, found.cost
                    break
    costs = CostModel(
        budget, usual, lambda value: space.variation({**small, parameter: value}), cost
    )
    allows = _cheap(budget, _HUGE_BYTES)
    # A small size of the same form tells whether only multiples of the example's are accepted.
    step = 1 if costs.accepts(2 * usual + 1) else max(usual, 1)
    for size in (-(-past // step) * step for past in _HUGE):
        if costs.predicted(size).largest <= _HUGE_BYTES * _HOPEFUL and costs.reaches(size, allows):
            try:
                variation = space.variation({**small, parameter: size})
            except OutsideDomain as outside:
                yield untried(Change.HUGE, f"{name} past 2^15", str(outside))
                return
            if variation.growth * budget.usual <= max(_HUGE_BYTES_IN_ALL, 2 * budget.usual):
                yield variation.but(change=Change.HUGE, stress="long")
                return
    yield untried(Change.HUGE, f"{name} past 2^15", "too costly")


def _cheap(budget: Budget, most_bytes: int) -> Callable[[Cost], bool]:
    def allows(cost: Cost) -> bool:
        few = cost.number <= budget.cost.number + _LONG_ALLOCATIONS
        return few and cost.largest <= max(most_bytes, budget.cost.largest) and budget.allows(cost)

    return allows
