"""A case with what has been measured of it, which the checks and the variations share."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opvet._compare.comparator import Comparator
from opvet._compare.rounding import RoundingMeter
from opvet._core import interpreter
from opvet._core.case import Case, Change, Step
from opvet._core.coverage import Tracer
from opvet._core.domain import Domain
from opvet._core.executor import Executor, Raised, Run
from opvet._core.key import Key
from opvet._core.observation import Observation, observe
from opvet._core.rehearsal import Cost, Rehearsal, is_finite, probe, rehearse
from opvet._core.subject import Subject
from opvet._hooks import frames
from opvet._model.finding import Finding, Location, Severity, demoted
from opvet._model.laws import Law
from opvet._numerics.formats import Format
from opvet._numerics.rng import Rng

_OTHER_VALUES = Change.VALUES | Change.MAGNITUDE | Change.RANGE | Change.NARROWED | Change.TIES
_TOO_FEW = "returned an incorrect number of gradients"


@dataclass(frozen=True)
class Trial:
    executor: Executor
    domain: Domain
    case: Case
    parent: "Trial | None" = None  # That of the case before its last step.
    reference: Callable[..., Any] | None = None
    # How the user waives a code, given the code and the subject.
    waiver: str = 'ignore=["{code}"]'
    work: float = 0  # Of one pass, where that has been measured.
    is_combined: bool = False  # Whether it makes several changes, each of which was tried alone.
    is_shortened: bool = False  # Whether its lists are the first elements of long ones.
    precision: Format | None = None  # The coarsest that the operator is declared to compute in.
    laws: Sequence[Law] = ()  # The declared ones.
    # The example at the other sizes that are known to be safe to run.
    other_sizes: Callable[[], Iterable[Case]] = tuple
    # A check that stops at its first finding must not stop at one of these.
    is_waived: Callable[[Finding], bool] = lambda _: False

    @property
    def subject(self) -> Subject:
        return self.executor.subject

    @property
    def step(self) -> Step | None:
        """None on the example."""
        return self.case.steps[-1] if self.case.steps else None

    @property
    def example(self) -> "Trial":
        return self.parent.example if self.parent else self

    def changes(self, change: Change) -> bool:
        """Whether any step since its parent does."""
        known = len(self.parent.case.steps) if self.parent else 0
        return any(step.change & change for step in self.case.steps[known:])

    @property
    def has_doubtful_values(self) -> bool:
        """Whether its values are new, and may lie outside the operator's domain."""
        return self.changes(_OTHER_VALUES) and self.domain.doubt(self.case) is not None

    def varied(self, case: Case, **more: Any) -> "Trial":
        return dataclasses.replace(self, case=case, parent=self, **more)

    @functools.cached_property
    def observation(self) -> Observation:
        return observe(self.executor, self.case)

    @functools.cached_property
    def is_finite(self) -> bool:
        """Whether its results are."""
        return is_finite(self.observation.run)

    @functools.cached_property
    def comparator(self) -> Comparator:
        return self.comparator_for(self.case)

    def comparator_for(
        self,
        case: Case,
        executor: Executor | None = None,
        adjust: Callable[[Key, Tensor], Tensor] = lambda _, cotangent: cotangent,
    ) -> Comparator:
        """With the same cotangents, where the results have the same shapes."""
        rng, executor = self.rng("comparator"), executor or self.executor
        comparator = Comparator(executor, self.domain, case, self.written, rng, adjust)
        return comparator.as_coarse_as(self.precision.dtype) if self.precision else comparator

    @functools.cached_property
    def rounding(self) -> RoundingMeter:
        return RoundingMeter(self.executor, self.domain, self.case, self.rng("rounding"))

    @functools.cached_property
    def wide_rounding(self) -> RoundingMeter:
        """In float32, where the rounding of a 16-bit dtype hides nothing."""
        case = self.domain.widened(self.case, torch.bfloat16)
        if not case.changed_from(self.case):
            return self.rounding
        return RoundingMeter(self.executor, self.domain, case, self.rng("rounding"))

    def quantisation(self, thorough: bool) -> Format | None:
        """The format of at most eight bits that the operator computes in, if any.

        Unless it is `thorough`, only forward is asked, and only where it may have changed.
        """
        if self.precision and self.precision.is_quantised:
            return self.precision
        example = self.example
        meters = [self.rounding] if self.changes(Change.SETTING | Change.MODE) else []
        meters = meters or [example.rounding]
        meters += [example.wide_rounding, self.wide_rounding] if thorough else []
        for meter in meters:
            found = [meter.forward, meter.backward] if thorough else [meter.forward]
            if coarse := [one.format for one in found if one and one.format.is_quantised]:
                return max(coarse, key=lambda one: one.noise)
        return None

    @property
    def written(self) -> tuple[Key, ...]:
        """The inputs that forward changes."""
        writes = self.observation.effects.writes
        return tuple(w.argument for w in writes if w.change in ("values", "metadata"))

    @property
    def writable(self) -> tuple[Key, ...]:
        """Those, and the ones that it declares that it may."""
        return tuple(write.argument for write in self.observation.effects.writes)

    @property
    def is_pytorchs(self) -> bool:
        """Whether the subject is one of PyTorch's functions, and calls no code of the user's."""
        inner = self.observation.inner
        return self.subject.identity.is_pytorchs and all(call.builtin for call in inner)

    @functools.cached_property
    def constants(self) -> list[int]:
        """The integers in the operator's Python and Triton source that a size may be held to."""
        rehearse(self.executor, self.case, tracer := Tracer(constants=True))
        return tracer.constants()

    def rehearse(self, case: Case, tracer: Tracer | None = None) -> Rehearsal:
        """The cost includes the reference's, whose loop may be far slower than the kernel."""
        found = rehearse(self.executor, case, tracer)
        compared = case.steps and case.steps[-1].change & (
            Change.LAYOUT | Change.COTANGENT_LAYOUT | Change.FAR
        )
        if self.reference is None or found.refusal or (compared and not self.domain.doubt(case)):
            return found
        reference = self.executor.calling(self.reference)
        theirs = rehearse(reference, case)
        if (
            theirs.refusal or not theirs.finite
        ):  # It may only lack the kernel's dtype, or its range.
            theirs = rehearse(reference, self.domain.widened(case, torch.float32, fixed_too=True))
        finite = theirs.finite or not self.is_finite
        cost = Cost(*map(max, found.cost, theirs.cost))
        return dataclasses.replace(
            found, cost=cost, reference_accepts=not theirs.refusal and finite
        )

    def reference_run(self, case: Case) -> Run | None:
        """None without a reference, or if that refuses the case."""
        if self.reference is None:
            return None
        reference = self.executor.calling(self.reference)
        return probe(reference, case) or probe(reference, self.domain.widened(case, torch.float32))

    def run(self, case: Case | None = None, **options: Any) -> Run:
        return self.executor.run(case or self.case, **options)

    def rng(self, *purpose: str | int | Key) -> Rng:
        """The same numbers whichever other checks run, and whatever the arguments are called."""
        places = [list(self.case.leaves).index(p) if isinstance(p, Key) else p for p in purpose]
        # Each variation has its own, lest all of them share one unlucky draw.
        return Rng(self.executor.seed, *places, *((s.kind, s.number) for s in self.case.steps))

    def finding(
        self,
        code: str,
        severity: Severity,
        message: str,
        *,
        argument: object = None,
        at: Key | Location | None = None,
        **notes: str | None,
    ) -> Finding:
        """It points `at` a line, at backward for a gradient's key, and else at forward."""
        identity = self.subject.identity
        if not isinstance(at, Location):
            in_backward = at is not None and at.role in ("gradient", "cotangent")
            at = (in_backward and identity.backward_location) or identity.location
        return Finding(
            code=code,
            severity=severity,
            message=message,
            subject=identity.name,
            argument=None if argument is None else str(argument),
            location=at,
            notes=notes_of(notes),
        )

    def backward_failure(self, raised: Raised) -> Finding:
        if raised.torch_says(_TOO_FEW) and _returned_too_few(raised):
            code, message = "too-few-gradients", "backward returns fewer gradients than it must"
            hint = "return one for each argument passed to apply, and None for those that need none"
        elif raised.no_formula:
            code, message = "missing-autograd", "an input requires grad, and there is no backward"
            hint = "register one, or pass inputs that do not require grad"
        else:
            code, message = "backward-error", "forward accepts the arguments, and backward raises"
            hint = "handle the case in backward, or refuse it in forward"
        at = frames.raise_site(raised.error) or self.subject.identity.backward_location
        finding = self.finding(code, "error", message, at=at, raised=str(raised), hint=hint)
        if interpreter.raised(raised.error):
            return demoted(finding, "Triton's interpreter cannot run every sound kernel")
        if self.step and raised.not_implemented:
            return demoted(finding, "NotImplementedError is a refusal, if a late one")
        return finding


def notes_of(notes: Mapping[str, str | None]) -> tuple[tuple[str, str], ...]:
    return tuple((label, text) for label, text in notes.items() if text)


def _returned_too_few(raised: Raised) -> bool:
    """PyTorch's message ends in "(expected 3, got 2)"."""
    expected, _, got = str(raised.error).rpartition("(expected ")[2].partition(", got ")
    return int(got.partition(")")[0]) < int(expected)
