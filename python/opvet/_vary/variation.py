"""What a kind of variation is given, and what it yields."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from opvet._numerics.dice import Dice
from opvet._numerics.nearby import is_movable
from opvet._subject import guard
from opvet._subject.copies import is_plain
from opvet._subject.sample import Sample
from opvet._subject.signature import REQUIRED
from opvet._subject.subject import ForwardRaised, Run, Subject

Strain = Literal["large", "cancelling", "long", "degenerate", "tied"]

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
# Variations that take one tensor at a time take no more than this many: a model has hundreds.
MOST_SINGLES = 6
_LISTED = 3
# Without max_bytes, a variation may take this much, or this many times the example if that is more.
_DEFAULT_BYTES = 64 << 20
_DEFAULT_GROWTH = 3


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
        may_refuse_late: It asks for a gradient that the example did not, so backward may refuse.
        strain: How its values strain the arithmetic, if they do.
        used: The results that get a cotangent. None stands for all.
        lay_cotangent: Gives a cotangent another layout, and perhaps other values.
        subject: What to call in the operator's place, such as a module in its other mode.
        obstacle: Why it cannot be tried here.
    """

    name: str
    description: str
    make: Callable[[], Sample]
    checks: tuple[str, ...]
    trusted: bool
    growth: float = 1.0
    same_values: bool = False
    twice: tuple[str, str] | None = None
    may_refuse_late: bool = False
    strain: Strain | None = None
    used: tuple[str, ...] | None = None
    lay_cotangent: Callable[[Tensor], Tensor] | None = None
    subject: Subject | None = None
    obstacle: str | None = None


@dataclass(frozen=True)
class Origin:
    """The example, as the variations see it."""

    subject: Subject
    sample: Sample
    results: Mapping[str, Tensor]
    writable: tuple[str, ...]  # The inputs that forward changes, or declares that it may.
    fixed: frozenset[str]  # The leaves that must stay as they are.
    seed: int
    max_bytes: int | None = None
    has_reference: bool = False

    @functools.cached_property
    def nbytes(self) -> int:
        """Of the arguments and the results, and at least one."""
        tensors = [*self.sample.tensors.values(), *self.results.values()]
        return sum(tensor.nbytes for tensor in tensors if is_plain(tensor)) or 1

    @property
    def budget(self) -> int:
        return self.max_bytes or max(_DEFAULT_BYTES, _DEFAULT_GROWTH * self.nbytes)

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Those that may be varied."""
        pinned = {id(value) for name, value in self.sample.values.items() if name in self.fixed}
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
        return growth * self.nbytes <= self.budget

    @functools.cached_property
    def omitted(self) -> dict[str, Any]:
        """The defaults of the parameters that the example does not pass."""
        given = {name for name, _ in (*self.sample.positional, *self.sample.keywords)}
        return {
            parameter.name: parameter.default
            for parameter in self.subject.identity.parameters
            if parameter.name not in given | self.fixed and parameter.default is not REQUIRED
        }

    @property
    def settings(self) -> dict[str, Any]:
        return self.scalars | self.omitted

    @functools.cached_property
    def is_random(self) -> bool:
        try:
            return self.subject.draws_random_numbers(self.sample)
        except ForwardRaised:
            return False

    def passing(self, changes: Mapping[str, Any]) -> Sample:
        """The example with other values for some leaves, or for parameters that it leaves out."""
        sample = self.sample.replace({k: v for k, v in changes.items() if k not in self.omitted})
        added = {name: value for name, value in changes.items() if name in self.omitted}
        if not added:
            return sample
        args, kwargs = sample.arguments()
        # By position where that can be done: Function.apply takes no keywords on older releases.
        for parameter in self.subject.identity.parameters[len(args) :]:
            if not added or parameter.keyword_only or parameter.name in kwargs:
                break
            args.append(added.pop(parameter.name, parameter.default))
        return self.subject.sample_of(args, kwargs | added)

    def dice(self, *purpose: object) -> Dice:
        return Dice(self.seed, "vary", *purpose)

    def attempt(self, sample: Sample) -> Run | None:
        """None if the operator refuses it."""
        try:
            return self.subject.run(sample)
        except ForwardRaised:
            return None

    @property
    def on_cpu(self) -> bool:
        """Only there is a guess safe: an accelerator's failed assertion ends the process."""
        return all(tensor.is_cpu for tensor in self.sample.tensors.values())

    def provides_for(self, sample: Sample) -> bool:
        """Whether it accepts a guess, and not merely by reading next to its arguments."""
        if not self.on_cpu:
            return False
        with guard.guarded(guard.NANS, devices=False) as fences:
            run = self.attempt(sample)
            if run is None or fences.inspect():
                return False
        return not any(r.isnan().any() for r in run.results.values() if is_movable(r))


def listed(names: Iterable[str]) -> str:
    """As in `x, w and b`."""
    *rest, last = names
    if len(rest) > _LISTED:
        rest, last = rest[:_LISTED], f"{len(rest) - _LISTED + 1} others"
    return f"{', '.join(rest)} and {last}" if rest else last


def stated(names: Collection[str], state: str) -> str:
    """As in `x and w are transposed`."""
    return f"{listed(names)} {'is' if len(names) == 1 else 'are'} {state}"
