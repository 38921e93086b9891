"""Predicts what the operator will allocate at a larger size, from what it did at smaller ones.

The arguments do not show it: attention's scores grow with the square of the length, and a
recurrence written in Python makes a few tensors for each step.
"""

import math
from collections.abc import Callable

from opvet._core.domain import OutsideDomain
from opvet._core.rehearsal import Cost
from opvet._vary.variation import Budget, Variation

# A measured power of 1.05 is 1, and one of 1.2 is a square that is taking over.
_SLACK = 0.1
# Sizes that are nearer than this ratio may differ only by the padding of a block.
_APART = 2
# No cost is predicted from further below than this ratio, until growth has been seen at a size
# from which no block's padding hides it.
_REACH, _SETTLED = 4, 256


class CostModel:
    """The costs of one parameter's values. `make` gives the variation for a value."""

    def __init__(
        self, budget: Budget, usual: int, make: Callable[[int], Variation], cost: Cost | None = None
    ) -> None:
        self._budget, self._make, self._usual = budget, make, max(usual, 1)
        self._known = {self._usual: cost or budget.cost}
        self._fatal = math.inf

    def accepts(self, value: int) -> bool:
        if value > self._fatal:
            return False
        try:
            rehearsal = self._budget.rehearse(self._make(value))
        except OutsideDomain:
            return False
        if rehearsal and rehearsal.cost.number:
            self._known[value] = rehearsal.cost
        elif rehearsal and value > self._usual:  # It has crashed, and larger ones would too.
            self._fatal = value
        return rehearsal is not None

    def reaches(self, value: int, allows: Callable[[Cost], bool] | None = None) -> bool:
        """Whether it is predicted to be within the budget, once nearer sizes have been tried."""
        allows, size = allows or self._budget.allows, self._usual
        while (size := _REACH * size) < value and size <= _REACH * _SETTLED:
            if not allows(self.predicted(size)):
                return False
            self.accepts(size)
        return value <= self._usual or allows(self.predicted(value))

    def predicted(self, value: int) -> Cost:
        """By the power that leads up to the largest known value below it, or else in proportion."""
        below = sorted(known for known in self._known if 0 < known <= value) or [self._usual]
        high = below[-1]
        low = max((known for known in below if _APART * known <= high), default=None)

        def grown(before: float, after: float) -> float:
            power = 1.0
            if low is not None:
                power = math.log(after / before, high / low) if 0 < before < after else 0
            return after * float(max(value / high, 1) ** math.ceil(power - _SLACK))

        return Cost(*map(grown, self._known[low or high], self._known[high]))
