"""Emits a record for each forward and backward of an autograd.Function.

Triton, pybind and ctypes launches bypass the dispatcher, so the observer cannot see them.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from opvet import _torch_private
from opvet._hooks import dispatching, patching, running, tree, uncompiled
from opvet._hooks.patching import Invocation
from opvet._hooks.records import (
    NO_EFFECTS,
    Call,
    Effects,
    Kind,
    Shared,
    Slot,
    Snapshot,
    native,
    unwrapped,
)
from opvet._hooks.sources import location_of
from opvet._model.finding import Location

Listener = Callable[[Call], None]
# Called before each forward with the class, whether it is PyTorch's, args and kwargs.
ForwardHook = Callable[[type, bool, tuple[Any, ...], dict[str, Any]], None]

# torch.library wraps a custom operator's registered backward in a Function named like this.
_GENERATED = "GeneratedBackwardFor_"
# The attribute of ctx under which forward leaves a _ForwardRecord for backward.
_FORWARD_RECORD = "_opvet_forward"
_SAVED = "saved_tensors"
# The modules whose Functions only carry others' work: vmap's rules call the user's Function, and a
# compiled graph reuses its inputs' memory by design.
_PLUMBING = ("opvet.", "torch._functorch.")


@dataclass(frozen=True)
class _Facts:
    """What the calls of one method have in common. Looking it up costs more than the check."""

    name: str
    label: str  # With the method's name.
    builtin: bool
    generated: bool
    location: Location | None
    parameters: list[str]
    # By what FlatForward.settle has said of the saved tensors.
    forward_records: dict[Any, "_ForwardRecord"] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class _Subscriber:
    listener: Listener
    live: bool
    before_forward: ForwardHook | None
    count: Callable[[str], None] | None


# Forward's arguments, and the inputs and results among the saved tensors.
_ForwardRecord = tuple[tuple[Slot, ...] | None, dict[str, Shared] | None]
_NO_RECORD: _ForwardRecord = (None, None)  # Forward ran before the hooks were in place.


class _Measurement:
    """Snapshots around one method. Whatever goes wrong in them stays away from the program."""

    def __init__(self, started: Any = None) -> None:
        self.live = all(subscriber.live for subscriber in _subscribers)
        self.failure: str | None = None
        self.snapshots: list[Snapshot[str]] = []
        self._collectives = native().collectives_on_this_thread
        self._collectives_before = started.collectives_at_start if started else self._collectives()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not (self.live and isinstance(error, Exception)):
            return False
        self.failure = f"{type(error).__name__}: {error}"
        return True

    def add(
        self, tensors: dict[str, torch.Tensor], saved: bool = False, started: Any = None
    ) -> None:
        self.snapshots.append(Snapshot(tensors, live=self.live, saved=saved, started=started))

    def communicated(self) -> bool:
        return bool(self._collectives() != self._collectives_before)


@dataclass
class _Forward:
    """A forward that has returned, and whose dirty tensors may not have been marked yet."""

    cls: type
    facts: _Facts
    measurement: _Measurement
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    arguments: tuple[Slot, ...] | None = None
    output: Any = None


@dataclass
class _ThreadState(threading.local):
    contexts: list[Any] = field(default_factory=list)  # Of the methods in flight.
    awaiting_setup: _Forward | None = None
    diversion: patching.Interceptor | None = None
    # By id of ctx, the backwards in flight that have not read their saved tensors yet.
    unread: dict[int, _Measurement] = field(default_factory=dict)


_thread = _ThreadState()
_lock = threading.Lock()
_subscribers: list[_Subscriber] = []
_counters: tuple[Callable[[str], None], ...] = ()  # Empty unless every subscriber has one.
_forward_hooks: tuple[ForwardHook, ...] = ()
_patches = contextlib.ExitStack()
_users = 0  # Of the patches.
_facts: weakref.WeakKeyDictionary[type, dict[object, _Facts]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """Keeps the hooks in place, idle. Patching every Function costs far more than a small call."""
    global _users
    with _lock:
        if not _users:
            _patches.enter_context(dispatching.observably())
            _patches.enter_context(
                patching.intercepting(_intercept, _on_saved_tensors, lambda: not _subscribers)
            )
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _patches.close()


@contextlib.contextmanager
def listening(
    listener: Listener,
    *,
    live: bool = False,
    before_forward: ForwardHook | None = None,
    count: Callable[[str], None] | None = None,
) -> Iterator[None]:
    """Calls `listener` with each record, on the thread that made the call. It nests.

    While all listeners are `live`, so are the snapshots, and the records have no slots. While all
    can also `count`, that may be given the Function's name in place of a record that says nothing.
    """
    subscriber = _Subscriber(listener, live, before_forward, count)
    with installed():
        _subscribers.append(subscriber)
        _note_subscribers()
        try:
            yield
        finally:
            _subscribers.remove(subscriber)
            _note_subscribers()
            if not _subscribers:
                _thread.awaiting_setup = None


def _note_subscribers() -> None:
    global _counters, _forward_hooks
    with _lock:
        counters = tuple(s.count for s in _subscribers if s.live and s.count)
        _counters = counters if len(counters) == len(_subscribers) else ()
        _forward_hooks = tuple(s.before_forward for s in _subscribers if s.before_forward)


@contextlib.contextmanager
def diverted(interceptor: patching.Interceptor) -> Iterator[None]:
    """Hands this thread's calls to `interceptor`. Meanwhile no listener hears of them."""
    previous, _thread.diversion = _thread.diversion, interceptor
    try:
        with listening(lambda _: None):
            yield
    finally:
        _thread.diversion = previous


def _intercept(call: Invocation) -> Any:
    if _thread.diversion is not None:
        return _thread.diversion(call)
    args = call.args
    ctx = args[0] if args and isinstance(args[0], FunctionCtx) else None
    contexts = _thread.contexts
    # A method that passes its ctx on, as to a base class, answers for the whole of the work.
    delegated = contexts and ctx is not None and any(ctx is other for other in contexts)
    if not _subscribers or delegated:
        return call.run()
    if (facts := call.memo.get(len(args))) is None:
        if call.cls.__module__.startswith(_PLUMBING):
            return call.run()
        facts = call.memo[len(args)] = _facts_of(call)
    contexts.append(ctx)
    try:
        if call.method == "forward":
            return _forward(call, facts, ctx)
        if call.method == "setup_context":
            return _setup_context(call)
        # Without a real ctx, it was called by hand.
        return call.run() if ctx is None else _backward(call, facts, ctx)
    finally:
        contexts.pop()


def _forward(call: Invocation, facts: _Facts, ctx: Any) -> Any:
    given = call.args if ctx is None else call.args[1:]
    for before_forward in () if facts.generated else _forward_hooks:
        before_forward(call.cls, facts.builtin, given, call.kwargs)
    # Naming the tensors takes longer than checking them, so a watch does it only if it must.
    may_be_flat = _counters and not (facts.generated or facts.builtin or call.kwargs)
    if may_be_flat and (check := native().start_flat_forward(given)):
        output = running.call(facts.label, call.run)
        if ctx is not None and _settled(check, facts, output, ctx):
            return output
        forward = _named(call, facts, given, check)
    else:
        forward = _named(call, facts, given)
        output = running.call(facts.label, call.run)
    forward.output = output
    if ctx is None:
        _thread.awaiting_setup = forward
    else:
        _finish_forward(forward, ctx)
    return output


def _named(
    call: Invocation, facts: _Facts, given: tuple[Any, ...], started: Any = None
) -> _Forward:
    names, measurement = facts.parameters[len(call.args) - len(given) :], _Measurement(started)
    forward = _Forward(call.cls, facts, measurement)
    with measurement:
        forward.tensors = tree.named_tensors(names, given, call.kwargs)
        # The observer checks the operator behind a generated Function.
        if not facts.generated:
            measurement.add(forward.tensors, started=started)
        if not measurement.live and not facts.generated:
            pairs = [*zip(names, given, strict=True), *call.kwargs.items()]
            forward.arguments = tuple(Slot.of(*pair) for pair in pairs)
    return forward


def _settled(check: Any, facts: _Facts, output: Any, ctx: Any) -> bool:
    """Whether the extension has found nothing to tell. The call is then counted."""
    if (shared := check.settle(output, ctx)) is None:
        return False
    if (recorded := facts.forward_records.get(shared)) is None:
        named = {}
        for place, is_result, other, is_buffer in shared:
            result = "result" if other < 0 else f"result[{other}]"
            name = result if is_result else facts.parameters[1 + other]
            named[f"{_SAVED}[{place}]"] = Shared(name, is_result, is_buffer)
        recorded = facts.forward_records[shared] = (None, named)
    setattr(ctx, _FORWARD_RECORD, recorded)
    for count in _counters:
        count(facts.name)
    return True


def _setup_context(call: Invocation) -> Any:
    # torch.func calls setup_context once more for each level. Only the first finds a forward.
    forward, _thread.awaiting_setup = _thread.awaiting_setup, None
    returned = call.run()
    # Under vmap, ctx is a proxy.
    if forward and forward.cls is call.cls and call.args and hasattr(call.args[0], "dirty_tensors"):
        _finish_forward(forward, call.args[0])
    return returned


def _finish_forward(forward: _Forward, ctx: Any) -> None:
    facts, measurement, effects = forward.facts, forward.measurement, NO_EFFECTS
    with measurement:
        results = tree.tensors_in(forward.output, "result")
        marked = ctx.dirty_tensors or ()
        dirty = set(map(id, unwrapped(t for t in marked if isinstance(t, torch.Tensor))))
        # PyTorch's own Functions, such as SyncBatchNorm, update their buffers unmarked.
        writable = [
            bool(dirty and id(torch.func.debug_unwrap(tensor)) in dirty)
            or (facts.builtin and not tensor.requires_grad)
            for tensor in forward.tensors.values()
        ]
        for snapshot in measurement.snapshots:
            effects = snapshot.finish(results, writable)
        setattr(
            ctx,
            _FORWARD_RECORD,
            (forward.arguments, _shared(ctx, forward.tensors, writable, results)),
        )
    if not facts.generated:
        _emit("forward", facts, measurement, effects)


def _shared(
    ctx: Any,
    inputs: dict[str, torch.Tensor],
    written: list[bool],
    results: dict[str, torch.Tensor],
) -> dict[str, Shared]:
    saved = tree.tensors_in(ctx.to_save, _SAVED)
    if not saved:
        return {}
    visible = [*inputs.items(), *results.items()]
    indices = native().first_overlapping(
        unwrapped(saved.values()), unwrapped(tensor for _, tensor in visible)
    )
    found = {}
    for key, index in zip(saved, indices, strict=True):
        if index < 0:
            continue
        name, tensor = visible[index]
        if index < len(inputs):
            found[key] = Shared(name, False, written[index] or not tensor.requires_grad)
        else:
            inexact = tensor.dtype.is_floating_point or tensor.dtype.is_complex
            marked = any(tensor is other for other in ctx.non_differentiable or ())
            found[key] = Shared(name, True, marked or not inexact)
    return found


def _backward(call: Invocation, facts: _Facts, ctx: Any) -> Any:
    measurement, effects = _Measurement(), NO_EFFECTS
    with measurement:
        measurement.add(tree.named_tensors(facts.parameters[1:], call.args[1:], call.kwargs))
    _thread.unread[id(ctx)] = measurement
    try:
        returned = running.call(facts.label, call.run)
    finally:
        _thread.unread.pop(id(ctx), None)
    with measurement:
        for snapshot in measurement.snapshots:
            effects = (
                snapshot.finish({}) if effects is NO_EFFECTS else effects + snapshot.finish({})
            )
    recorded: _ForwardRecord = getattr(ctx, _FORWARD_RECORD, _NO_RECORD)
    details: dict[str, Any] = {"arguments": recorded[0], "shared": recorded[1]}
    if not measurement.live:
        gradients = returned if isinstance(returned, tuple) else (returned,)
        details["needs_input_grad"] = tuple(ctx.needs_input_grad)
        details["gradients"] = tuple(
            None if gradient is None else Slot.of("gradient", gradient) for gradient in gradients
        )
    _emit("backward", facts, measurement, effects, **details)
    return returned


@uncompiled.all_frames
def _on_saved_tensors(ctx: Any, tensors: tuple[torch.Tensor | None, ...]) -> None:
    if measurement := _thread.unread.pop(id(ctx), None):
        with measurement:
            saved = tree.tensors_in(tensors, _SAVED)
            if measurement.live:  # The others are the Function's own, to use up as it likes.
                saved = {
                    name: saved[name] for name in getattr(ctx, _FORWARD_RECORD, _NO_RECORD)[1] or ()
                }
            measurement.add(saved, saved=True)


def _facts_of(call: Invocation) -> _Facts:
    known = _facts.get(call.cls) or _facts.setdefault(call.cls, {})
    key = (call.method, len(call.args), getattr(call.fn, "__code__", None))
    if facts := known.get(key):
        return facts
    method = "forward" if call.method == "forward" else "backward"
    name, source = custom_op_behind(call.cls) or (call.cls.__name__, call.fn)
    own = source is call.fn
    if method == "forward" and not own:
        kernel = _torch_private.attribute(_torch_private.CUSTOM_OPS[name], "_init_fn")
        parameters = ["ctx", *tree.positional_names(kernel, len(call.args) - 1)]
    else:
        parameters = tree.positional_names(source, len(call.args))
    facts = known[key] = _Facts(
        name,
        f"{name}.{method}",
        own and call.cls.__module__.startswith("torch."),
        call.cls.__name__.startswith(_GENERATED),
        location_of(source, f"{name}.{method}" if own else None),
        parameters,
    )
    return facts


def custom_op_behind(cls: type) -> tuple[str, Callable[..., Any]] | None:
    """The name and the backward that the user knows, if `cls` is a generated Function."""
    if cls.__name__.startswith(_GENERATED):
        for name, definition in list(_torch_private.CUSTOM_OPS.items()):
            registered = _torch_private.attribute(definition, "_backward_fn")
            if registered and cls.__name__ == f"{_GENERATED}{name.replace('::', '_')}_default":
                return name, registered
    return None


def _emit(
    kind: Kind, facts: _Facts, measurement: _Measurement, effects: Effects[str], **details: Any
) -> None:
    call = Call(
        kind,
        facts.name,
        facts.builtin,
        facts.location,
        effects,
        communicated=measurement.communicated(),
        failure=measurement.failure,
        **details,
    )
    for subscriber in tuple(_subscribers):
        subscriber.listener(call)
