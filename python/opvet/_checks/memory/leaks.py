"""Does memory stay in use once the caller has dropped everything that a call gave it?"""

import contextlib
import gc
import time
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.autograd.function import FunctionCtx

from opvet import _torch_private
from opvet._checks.baseline import backward_answer
from opvet._checks.memory.passes import Bench
from opvet._checks.trial import Trial, counted
from opvet._hooks import tree
from opvet._model.finding import Finding, Severity
from opvet._subject import guard, interpreter
from opvet._subject.subject import BackwardRaised

# The rounds double. The last starts after 256 calls, by when a cache of twice the default size of
# functools.lru_cache is full.
_ROUNDS = 8
# Growth that lasts until either of these is spent counts as unbounded.
_MOST_BYTES = 256 << 20
_MOST_SECONDS = 5.0


class _Meter:
    """Calls the operator, keeps nothing, and measures what stays."""

    def __init__(self, bench: Bench, native: Any) -> None:
        self._bench, self._native = bench, native
        # A result that wraps memory from NumPy or another library is not the allocator's.
        self._results: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.calls = 0

    def call(self, times: int) -> None:
        """A graph that backward has run through lets go of more, so both kinds of call are made."""
        for with_backward in (False, True) * times:
            run = self._bench.trial.subject.run(self._bench.trial.sample)
            self._results.update((id(result), result) for result in run.results.values())
            if with_backward:
                cotangents = {k: v.clone() for k, v in self._bench.cotangents.items()}
                backward_answer(run, cotangents)
            self.calls += 1

    def held(self) -> int:
        return int(self._native.live_bytes()) or sum(t.itemsize for t in self._results.values())


def leak(bench: Bench) -> Finding | None:
    with (
        _collector_paused(),
        guard.guarded(guard.ZEROS, devices=bench.devices, inspect=False) as native,
        contextlib.suppress(BackwardRaised),  # The traceback would hold the tensors.
    ):
        return _measure(bench.trial, _Meter(bench, native))
    return None


def _measure(trial: Trial, meter: _Meter) -> Finding | None:
    meter.call(1)
    warm = meter.held()
    meter.call(1)
    grown = meter.held()
    if grown <= warm:
        return None
    kept = ("kept", f"{counted((grown - warm) // 2, 'byte')} a call, on average")
    if attribute := _result_on_ctx(trial):
        message = f"`{attribute}` holds a result, and the result holds ctx: a reference cycle"
        return _finding(trial, "error", message, kept, "pass it to ctx.save_for_backward")

    gc.collect(0)  # With the collector paused, all that is new is in the youngest generation.
    collected = meter.held() < grown
    if _keeps_growing(meter):
        message = f"the memory in use grew throughout {meter.calls} calls"
        hint = "look for a list, hook or cache that gains an entry with each call, and bound it"
        return _finding(trial, "warning", message, kept, hint)
    if collected and not interpreter.in_use():
        message = "a reference cycle keeps tensors alive until the garbage collector runs"
        hint = "look for a closure or an object that refers to itself, or to the ctx that holds it"
        return _finding(trial, "warning", message, kept, hint)
    return None


def _keeps_growing(meter: _Meter) -> bool:
    first = before = meter.held()
    deadline = time.monotonic() + _MOST_SECONDS
    for doublings in range(_ROUNDS):
        meter.call(2**doublings)
        gc.collect(0)
        if (after := meter.held()) <= before:
            return False
        before = after
        if after > _MOST_BYTES or time.monotonic() > deadline:
            break
    gc.collect()  # What died after it had survived a collection.
    return meter.held() > first


def _result_on_ctx(trial: Trial) -> str | None:
    results = trial.observation.run.results.values()
    pending, seen = [result.grad_fn for result in results], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [successor for successor, _ in node.next_functions]
        for key, value in vars(node).items() if isinstance(node, FunctionCtx) else ():
            for name, tensor in tree.tensors_in(value, f"ctx.{key}").items():
                base = _torch_private.base_of(tensor)
                if (tensor if base is None else base).grad_fn is node:
                    return name
    return None


def _finding(
    trial: Trial, severity: Severity, message: str, kept: tuple[str, str], hint: str
) -> Finding:
    return Finding(
        code="memory-leak",
        severity=severity,
        message=message,
        subject=trial.subject.name,
        location=trial.subject.identity.location,
        notes=(kept, ("hint", hint)),
    )


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
