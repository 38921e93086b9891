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
from opvet._hooks import patching, tree, uncompiled
from opvet._hooks.patching import Invocation
from opvet._hooks.records import Call, Effects, Slot, Snapshot
from opvet._hooks.sources import location_of
from opvet._model.finding import Location

Listener = Callable[[Call], None]

# torch.library wraps a custom operator's registered backward in a Function named like this.
_GENERATED = "GeneratedBackwardFor_"
# The attribute of ctx under which forward leaves a description of its arguments for backward.
_ARGUMENTS = "_opvet_arguments"
# The modules whose Functions only carry others' work: vmap's rules call the user's Function, and a
# compiled graph reuses its inputs' memory by design.
_PLUMBING = ("opvet.", "torch._functorch.")


@dataclass(frozen=True)
class _Facts:
    """What the calls of one method have in common. Looking it up costs more than the check."""

    name: str
    builtin: bool
    location: Location | None
    parameters: list[str]


@dataclass
class _Forward:
    """A forward that has returned, and whose dirty tensors may not have been marked yet."""

    cls: type
    facts: _Facts
    snapshot: Snapshot
    arguments: tuple[Slot, ...]
    output: Any


@dataclass
class _ThreadState(threading.local):
    contexts: list[Any] = field(default_factory=list)  # Of the methods in flight.
    awaiting_setup: _Forward | None = None
    diversion: patching.Interceptor | None = None
    saved: dict[int, Snapshot | None] = field(default_factory=dict)  # By id of a backward's ctx.


_thread = _ThreadState()
_lock = threading.Lock()
_listeners: list[Listener] = []
_patches = contextlib.ExitStack()
_users = 0  # Of the patches.
_facts: weakref.WeakKeyDictionary[type, dict[object, _Facts]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """Keeps the hooks in place, idle. Patching every Function costs far more than a small call."""
    global _users
    with _lock:
        if not _users:
            _patches.enter_context(patching.intercepting(_intercept, _on_saved_tensors))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _patches.close()


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Calls `listener` with each record, on the thread that made the call. It nests."""
    with installed():
        _listeners.append(listener)
        try:
            yield
        finally:
            _listeners.remove(listener)
            if not _listeners:
                _thread.awaiting_setup = None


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
    ctx = call.args[0] if call.args and isinstance(call.args[0], FunctionCtx) else None
    # A method that passes its ctx on, as to a base class, answers for the whole of the work.
    delegated = ctx is not None and any(ctx is other for other in _thread.contexts)
    if not _listeners or delegated or call.cls.__module__.startswith(_PLUMBING):
        return call.run()
    _thread.contexts.append(ctx)
    try:
        if call.method == "forward":
            return _forward(call, ctx)
        if call.method == "setup_context":
            return _setup_context(call)
        # Without a real ctx, it was called by hand.
        return call.run() if ctx is None else _backward(call, ctx)
    finally:
        _thread.contexts.pop()


def _forward(call: Invocation, ctx: Any) -> Any:
    first = 0 if ctx is None else 1
    facts = _facts_of(call)
    names, given, kwargs = facts.parameters[first:], call.args[first:], call.kwargs
    # The observer has checked the operator behind a generated Function.
    generated = call.cls.__name__.startswith(_GENERATED)
    snapshot = Snapshot({} if generated else tree.named_tensors(names, given, kwargs))
    arguments = tuple(Slot.of(*pair) for pair in [*zip(names, given, strict=True), *kwargs.items()])
    forward = _Forward(call.cls, facts, snapshot, arguments, call.run())
    if ctx is None:
        _thread.awaiting_setup = forward
    elif not generated:
        _finish_forward(forward, ctx)
    return forward.output


def _setup_context(call: Invocation) -> Any:
    # torch.func calls setup_context once more for each level. Only the first finds a forward.
    forward, _thread.awaiting_setup = _thread.awaiting_setup, None
    returned = call.run()
    # Under vmap, ctx is a proxy.
    if forward and forward.cls is call.cls and call.args and hasattr(call.args[0], "dirty_tensors"):
        _finish_forward(forward, call.args[0])
    return returned


def _finish_forward(forward: _Forward, ctx: Any) -> None:
    unwrap = torch.func.debug_unwrap
    dirty = {id(unwrap(t)) for t in ctx.dirty_tensors or () if isinstance(t, torch.Tensor)}
    writable = [id(unwrap(tensor)) in dirty for tensor in forward.snapshot.tensors.values()]
    effects = forward.snapshot.finish(tree.tensors_in(forward.output, "result"), writable)
    setattr(ctx, _ARGUMENTS, forward.arguments)
    facts = forward.facts
    _emit(Call("forward", facts.name, facts.builtin, facts.location, effects))


def _backward(call: Invocation, ctx: Any) -> Any:
    facts = _facts_of(call)
    cotangents = Snapshot(tree.named_tensors(facts.parameters[1:], call.args[1:], call.kwargs))
    _thread.saved[id(ctx)] = None
    try:
        returned = call.run()
    finally:
        saved = _thread.saved.pop(id(ctx))
    parts = [snapshot.finish({}) for snapshot in (cotangents, saved) if snapshot]
    gradients = returned if isinstance(returned, tuple) else (returned,)
    record = Call(
        "backward",
        facts.name,
        facts.builtin,
        facts.location,
        Effects(
            writes=tuple(write for part in parts for write in part.writes),
            unchecked=tuple(argument for part in parts for argument in part.unchecked),
        ),
        arguments=getattr(ctx, _ARGUMENTS, None),
        needs_input_grad=tuple(ctx.needs_input_grad),
        gradients=tuple(None if g is None else Slot.of("gradient", g) for g in gradients),
    )
    _emit(record)
    return returned


@uncompiled.all_frames
def _on_saved_tensors(ctx: Any, tensors: tuple[torch.Tensor | None, ...]) -> None:
    if id(ctx) in _thread.saved and _thread.saved[id(ctx)] is None:
        _thread.saved[id(ctx)] = Snapshot(tree.tensors_in(tensors, "saved_tensors"))


def _facts_of(call: Invocation) -> _Facts:
    known = _facts.setdefault(call.cls, {})
    key = (call.method, len(call.args), getattr(call.fn, "__code__", None))
    if key not in known:
        method = "forward" if call.method == "forward" else "backward"
        name, source = custom_op_behind(call.cls) or (call.cls.__name__, call.fn)
        own = source is call.fn
        known[key] = _Facts(
            name,
            own and call.cls.__module__.startswith("torch."),
            location_of(source, f"{name}.{method}" if own else None),
            tree.positional_names(source if method == "backward" else call.fn, len(call.args)),
        )
    return known[key]


def custom_op_behind(cls: type) -> tuple[str, Callable[..., Any]] | None:
    """The name and the backward that the user knows, if `cls` is a generated Function."""
    if cls.__name__.startswith(_GENERATED):
        for name, definition in list(_torch_private.CUSTOM_OPS.items()):
            registered = _torch_private.attribute(definition, "_backward_fn")
            if registered and cls.__name__ == f"{_GENERATED}{name.replace('::', '_')}_default":
                return name, registered
    return None


def _emit(call: Call) -> None:
    for listener in tuple(_listeners):
        listener(call)
