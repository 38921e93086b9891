"""One forward and backward that judges nothing: is the case accepted, and what does it cost?"""

import contextlib
import resource
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from opvet._core import guard, interpreter
from opvet._core.case import Case
from opvet._core.coverage import Coverage, Tracer
from opvet._core.executor import BackwardRaised, Executor, Raised, Run
from opvet._core.heartbeat import Death, Fatal, raise_if_context_is_lost
from opvet._hooks.frames import invoke
from opvet._numerics.rng import Rng
from opvet._numerics.structure import all_finite, is_movable

# An allocation, with the operator that fills it, takes about as long as this many bytes do.
_BYTES_PER_ALLOCATION = 4 << 10
# The least and the greatest width of a fence, as in csrc/guard.
_FENCES = (4 << 10, 256 << 10)
# A write that ends this near to a fence's far end may have gone on: zeros leave no trace in it.
_NEAR = 64
# What a child process may allocate for a call, beyond what it holds.
_LEAST_HEADROOM, _HEADROOM_PER_BYTE = 2 << 30, 64


class Cost(NamedTuple):
    """Of the allocations. Unlike time, it is the same in every run."""

    largest: float = 0
    total: float = 0
    number: float = 0
    interpreted: float = 0  # The work of Triton kernels under the interpreter.

    @property
    def work(self) -> float:
        """In small operators, each some microseconds."""
        return self.interpreted + self.number + self.total / _BYTES_PER_ALLOCATION


@dataclass(frozen=True)
class Rehearsal:
    refusal: str | None = None  # What forward raised.
    backward_raised: bool = False
    finite: bool = True
    reference_accepts: bool | None = None  # With finite results. None if there is no reference.
    cost: Cost = field(default_factory=Cost)
    coverage: Coverage = field(default_factory=Coverage)
    strays: bool = False  # Whether an interpreted kernel left one of its arguments.
    raised: str = ""  # The name of the exception's class, which may not pickle.


def rehearse(executor: Executor, case: Case, tracer: Tracer | None = None) -> Rehearsal:
    """Raises Fatal."""
    refusal, backward_raised, finite, exhausted, kind = None, False, True, False, ""
    before, strays = interpreter.work(), interpreter.strays()
    tracing = tracer.tracing if tracer else contextlib.nullcontext

    def traced(*args: Any, **kwargs: Any) -> Any:
        with tracing():
            return invoke(executor.fn, *args, **kwargs)

    with _watched(executor, case) as seen:
        try:
            run = executor.calling(traced).run(case)
            finite = is_finite(run)
            cotangents = case.select_cotangents(run.random_cotangents(Rng(0)))
            with tracing():
                run.gradients(cotangents)
        except Raised as raised:
            backward_raised = isinstance(raised, BackwardRaised)
            refusal = None if backward_raised else str(raised)
            exhausted, kind = raised.out_of_memory, type(raised.error).__name__
    # What a child's limit has stopped must not be tried where there is none.
    cost = Cost(sys.maxsize, sys.maxsize, seen.cost.number + 1) if exhausted else seen.cost
    cost = cost._replace(interpreted=interpreter.work() - before)
    coverage, strayed = tracer.coverage() if tracer else Coverage(), interpreter.strays() > strays
    return Rehearsal(refusal, backward_raised, finite, None, cost, coverage, strayed, kind)


def probe(executor: Executor, case: Case, poison: guard.Poison = guard.ZEROS) -> Run | None:
    """Forward alone, on a guess. None if it is refused, or writes to `poison`. Raises Fatal."""
    with _watched(executor, case, poison) as seen:
        run = executor.attempt(case)
    return None if seen.breached and poison is not guard.ZEROS else run


def is_finite(run: Run) -> bool:
    return all(all_finite(result) for result in run.results.values() if is_movable(result))


@dataclass
class _Allocations:
    cost: Cost = field(default_factory=Cost)
    breached: bool = False


@contextlib.contextmanager
def _watched(
    executor: Executor, case: Case, poison: guard.Poison = guard.ZEROS
) -> Iterator[_Allocations]:
    seen, in_child = _Allocations(), executor.heartbeat.in_child
    devices = not all(tensor.is_cpu for tensor in case.tensors.values())
    limited = memory_limit(case) if in_child and not devices else contextlib.nullcontext()
    inspects = in_child or poison is not guard.ZEROS
    with limited, guard.guarded(poison, devices=devices, inspect=inspects) as fences:
        yield seen
        seen.cost = Cost(*fences.allocated())
        raise_if_context_is_lost()
        for _, _, size, begin, end in fences.inspect() if inspects else ():
            seen.breached = True
            if in_child and max(-begin, end - size) + _NEAR >= min(
                max(size, _FENCES[0]), _FENCES[1]
            ):
                how = f"it writes far outside a buffer of {size} bytes"
                raise Fatal(Death(how, "out-of-bounds-write"))


@contextlib.contextmanager
def memory_limit(case: Case) -> Iterator[None]:
    """An operator that asks for gigabytes then raises, and does not exhaust the machine."""
    held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    given = sum(t.nbytes for t in case.tensors.values() if is_movable(t))
    wanted = held + max(_LEAST_HEADROOM, _HEADROOM_PER_BYTE * given)
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or wanted < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (wanted, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
