"""Decides whether an answer depends on the poison, and traces that to one allocation."""

import bisect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from opvet import _native
from opvet._checks.memory.passes import Allocation, Bench, Pass
from opvet._numerics.difference import Difference, difference
from opvet._subject.copies import is_plain
from opvet._subject.guard import ZEROS, Part, Poison

# Stands for a name when the poison makes the operator raise.
RAISES = ""

# Whether each confirming pass is poisoned. The order has no period, so that state which cycles
# from call to call cannot follow it, and a coin follows it once in 2**12.
_SCHEDULE = (False, True, True, False, True, False, False, False, True, True, True, False)

Cause = Literal["outside input", "outside buffer", "freed", "unwritten", "unwritten by torch"]

# What to poison, to test for each cause alone.
_CAUSES: dict[Cause, Callable[[Allocation], Part]] = {
    "outside input": lambda a: Part.FRESH | Part.FENCES if a.holds else Part.NONE,
    "outside buffer": lambda a: Part.NONE if a.holds else Part.FENCES,
    "freed": lambda a: Part.FREED,
    "unwritten": lambda a: Part.FRESH if a.left_to_caller and not a.holds else Part.NONE,
    "unwritten by torch": lambda a: Part.NONE if a.left_to_caller else Part.FRESH,
}


@dataclass(frozen=True)
class Dependence:
    name: str  # In the answer, or RAISES.
    poison: Poison
    clean: Pass
    poisoned: Pass
    evidence: str
    cause: Cause | None  # None if only several causes together show it.
    culprit: Allocation | None


class Comparison:
    """Holds poisoned passes against those with zeros in place of the poison."""

    def __init__(self, bench: Bench, clean: Pass) -> None:
        self._bench, self._clean = bench, clean
        self._repeats: list[Pass] = []  # They show the operator's own noise.

    def dependence(
        self, poison: Poison, poisoned: Pass, excused: Collection[str]
    ) -> Dependence | None:
        """The first one, in the order in which the answer is computed."""
        names = [RAISES] if poisoned.raised and not self._clean.raised else []
        names += [
            name
            for name, tensor in self._clean.answer.items()
            if name in poisoned.answer and not _same_bits(tensor, poisoned.answer[name])
        ]
        for name in names:
            if name in excused:
                continue
            if not self._repeats:
                self._repeats.append(self._bench.run(ZEROS))
            evidence = self._evidence(name, poisoned)
            if evidence and self._follows_poison(name, poison):
                found = self._trace(name, poison)
                return Dependence(name, poison, self._clean, poisoned, evidence, *found)
        return None

    def _follows_poison(self, name: str, poison: Poison) -> bool:
        for poisoned in _SCHEDULE:
            again = self._bench.run(poison if poisoned else ZEROS)
            if bool(self._evidence(name, again)) != poisoned:
                if not poisoned:
                    self._repeats.append(again)
                return False
        return True

    def _evidence(self, name: str, other: Pass) -> str | None:
        if name == RAISES:
            return other.raised if other.raised != self._clean.raised else None
        if name not in other.answer:
            return other.raised
        found = self._difference(name, other.answer[name])
        return f"{name}{found.description}" if found else None

    def _difference(self, name: str, actual: Tensor) -> Difference | None:
        expected = self._clean.answer[name]
        if _same_bits(expected, actual):
            return None
        repeats = [repeat.answer[name] for repeat in self._repeats if name in repeat.answer]
        return difference(actual, expected, repeats, self._bench.trial.baseline.coarsest)

    def _trace(self, name: str, poison: Poison) -> tuple[Cause | None, Allocation | None]:
        for cause, select in _CAUSES.items():
            traced = self._bench.run(poison, select)
            if self._evidence(name, traced):
                suspects = [made for made in traced.allocations.values() if select(made)]
                return cause, self._first_to_matter(name, poison, select, suspects)
        return None, None

    def _first_to_matter(
        self,
        name: str,
        poison: Poison,
        select: Callable[[Allocation], Part],
        suspects: list[Allocation],
    ) -> Allocation | None:
        def shows(last: Allocation) -> bool:
            traced = self._bench.run(
                poison, lambda made: select(made) if made.serial <= last.serial else Part.NONE
            )
            return bool(self._evidence(name, traced))

        index = bisect.bisect_left(suspects, True, key=shows)
        return suspects[index] if index < len(suspects) else None


def _same_bits(a: Tensor, b: Tensor) -> bool:
    """True also for tensors whose values cannot be compared."""
    if a.is_meta or a.is_nested or a.is_mkldnn:
        return True
    if not (is_plain(a) and is_plain(b)) or (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    try:
        return _native.load().first_difference(a, b) is None
    except ValueError:  # A gradient that is known to be zero may have no memory.
        return False
