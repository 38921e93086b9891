"""What a kind of variation is given, and what it yields."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from opvet._numerics.dice import Dice
from opvet._subject.copies import is_plain
from opvet._subject.sample import Sample
from opvet._subject.subject import ForwardRaised, Run, Subject

# For a sample that may take other branches than the example. Causes come before their symptoms.
EVERY_CHECK = (
    "memory",
    "mutation",
    "alias",
    "backward",
    "state",
    "gradient",
    "reference",
    "compile",
)


@dataclass(frozen=True, kw_only=True)
class Variation:
    """One departure from the example.

    Attributes:
        name: Its kind, as `vary` names it.
        description: Completes "when ...".
        make: Builds the sample. It is not called if that would go over the memory budget.
        checks: The checks that it feeds, in the order in which they run.
        trusted: It uses only what the user supplied, or cannot leave the operator's domain.
            Otherwise its errors are reported as warnings.
        growth: The memory of its arguments and results, as a multiple of the example's.
        same_values: The arguments mean what they do in the example, so the answer must too.
        twice: A tensor's name, and the argument that it is also passed as.
        used: The results that get a cotangent. None stands for all.
        lay_cotangent: Gives a cotangent another layout, and perhaps other values.
    """

    name: str
    description: str
    make: Callable[[], Sample]
    checks: tuple[str, ...]
    trusted: bool
    growth: float = 1.0
    same_values: bool = False
    twice: tuple[str, str] | None = None
    used: tuple[str, ...] | None = None
    lay_cotangent: Callable[[Tensor], Tensor] | None = None


@dataclass(frozen=True)
class Origin:
    """The example, as the variations see it."""

    subject: Subject
    sample: Sample
    results: Mapping[str, Tensor]
    writable: tuple[str, ...]  # Those that it may, by some declaration.
    fixed: frozenset[str]  # The leaves that must stay as they are.
    seed: int
    most_growth: float  # What the memory budget allows, as a multiple of the example.

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Those that may be varied."""
        pinned = {id(self.sample.values[name]) for name in self.fixed}
        return {
            name: tensor
            for name, tensor in self.sample.tensors.items()
            if id(tensor) not in pinned and is_plain(tensor)
        }

    @functools.cached_property
    def scalars(self) -> dict[str, Any]:
        """The other leaves that may be varied."""
        return {
            name: value
            for name, value in self.sample.values.items()
            if name not in self.fixed and not isinstance(value, Tensor)
        }

    def affords(self, growth: float) -> bool:
        return growth <= self.most_growth

    def dice(self, *purpose: object) -> Dice:
        return Dice(self.seed, "vary", *purpose)

    def attempt(self, sample: Sample) -> Run | None:
        """None if the operator refuses it."""
        try:
            return self.subject.run(sample)
        except ForwardRaised:
            return None
