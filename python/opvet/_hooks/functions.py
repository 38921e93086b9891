"""Emits a record for each forward and backward of an autograd.Function.

Triton, pybind and ctypes launches bypass the dispatcher, so the observer cannot see them.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from opvet import _torch_private
from opvet._hooks import patching, tree
from opvet._hooks.records import Call, Effects, Slot, Snapshot
from opvet._hooks.sources import location_of

Listener = Callable[[Call], None]

# torch.library wraps a custom operator's registered backward in a Function named like this.
_GENERATED = "GeneratedBackwardFor_"
# The attribute of ctx under which forward leaves a description of its arguments for backward.
_ARGUMENTS = "_opvet_arguments"


@dataclass
class _Forward:
    """A forward that has returned, and whose dirty tensors may not have been marked yet."""

    cls: type
    fn: Callable[..., Any]
    snapshot: Snapshot
    arguments: tuple[Slot, ...]
    output: Any


@dataclass
class _ThreadState(threading.local):
    contexts: list[Any] = field(default_factory=list)  # Of the methods in flight.
    awaiting_setup: _Forward | None = None
    saved: dict[int, Snapshot | None] = field(default_factory=dict)  # By id of a backward's ctx.


_thread = _ThreadState()
_lock = threading.Lock()
_listeners: list[Listener] = []
_patches = contextlib.ExitStack()


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Calls `listener` with each record, on the thread that made the call. It nests."""
    with _lock:
        if not _listeners:
            _patches.enter_context(patching.intercepting(_intercept, _on_saved_tensors))
        _listeners.append(listener)
    try:
        yield
    finally:
        with _lock:
            _listeners.remove(listener)
            if not _listeners:
                _patches.close()
                _thread.awaiting_setup = None


def _intercept(
    cls: type, method: str, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    ctx = args[0] if args and isinstance(args[0], FunctionCtx) else None
    # A method that passes its ctx on, as to a base class, answers for the whole of the work.
    delegated = ctx is not None and any(ctx is other for other in _thread.contexts)
    if not _listeners or delegated or cls.__module__.startswith("opvet."):
        return fn(*args, **kwargs)
    _thread.contexts.append(ctx)
    try:
        if method == "forward":
            return _forward(cls, fn, ctx, args, kwargs)
        if ctx is None:  # Called by hand, with a stand-in.
            return fn(*args, **kwargs)
        if method == "setup_context":
            return _setup_context(fn, ctx, args, kwargs)
        return _backward(cls, fn, ctx, args)
    finally:
        _thread.contexts.pop()


def _forward(
    cls: type, fn: Callable[..., Any], ctx: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    first = 0 if ctx is None else 1
    names, given = tree.positional_names(fn, len(args))[first:], args[first:]
    # The observer has checked the operator behind a generated Function.
    generated = cls.__name__.startswith(_GENERATED)
    snapshot = Snapshot({} if generated else tree.named_tensors(names, given, kwargs))
    arguments = tuple(Slot.of(*pair) for pair in [*zip(names, given, strict=True), *kwargs.items()])
    forward = _Forward(cls, fn, snapshot, arguments, fn(*args, **kwargs))
    if ctx is None:
        _thread.awaiting_setup = forward
    elif not generated:
        _finish_forward(forward, ctx)
    return forward.output


def _setup_context(
    fn: Callable[..., Any], ctx: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    forward, _thread.awaiting_setup = _thread.awaiting_setup, None
    returned = fn(*args, **kwargs)
    # torch.func calls setup_context once more for each level, with wrapped outputs.
    if forward is not None and forward.output is args[-1]:
        _finish_forward(forward, ctx)
    return returned


def _finish_forward(forward: _Forward, ctx: Any) -> None:
    dirty = {id(tensor) for tensor in ctx.dirty_tensors or ()}
    writable = [id(tensor) in dirty for tensor in forward.snapshot.tensors.values()]
    effects = forward.snapshot.finish(tree.tensors_in(forward.output, "result"), writable)
    setattr(ctx, _ARGUMENTS, forward.arguments)
    cls = forward.cls
    where = location_of(forward.fn, f"{cls.__name__}.forward")
    _emit(Call("forward", cls.__name__, _is_builtin(cls), where, effects))


def _backward(cls: type, fn: Callable[..., Any], ctx: Any, args: tuple[Any, ...]) -> Any:
    name, source = _describe_backward(cls, fn)
    names = tree.positional_names(source, len(args))
    cotangents = Snapshot(tree.named_tensors(names[1:], args[1:], {}))
    _thread.saved[id(ctx)] = None
    try:
        returned = fn(*args)
    finally:
        saved = _thread.saved.pop(id(ctx))
    parts = [snapshot.finish({}) for snapshot in (cotangents, saved) if snapshot]
    gradients = returned if isinstance(returned, tuple) else (returned,)
    call = Call(
        "backward",
        name,
        _is_builtin(cls) and source is fn,
        location_of(source, f"{name}.backward" if source is fn else None),
        Effects(
            writes=tuple(write for part in parts for write in part.writes),
            unchecked=tuple(argument for part in parts for argument in part.unchecked),
        ),
        arguments=getattr(ctx, _ARGUMENTS, None),
        needs_input_grad=tuple(ctx.needs_input_grad),
        gradients=tuple(None if g is None else Slot.of("gradient", g) for g in gradients),
    )
    _emit(call)
    return returned


def _on_saved_tensors(ctx: Any, tensors: tuple[torch.Tensor | None, ...]) -> None:
    if id(ctx) in _thread.saved and _thread.saved[id(ctx)] is None:
        _thread.saved[id(ctx)] = Snapshot(tree.tensors_in(tensors, "saved_tensors"))


def _describe_backward(cls: type, fn: Callable[..., Any]) -> tuple[str, Callable[..., Any]]:
    """The name and the function that the user knows: a custom_op's, behind a generated Function."""
    if cls.__name__.startswith(_GENERATED):
        for name, definition in list(_torch_private.CUSTOM_OPS.items()):
            registered = _torch_private.attribute(definition, "_backward_fn")
            if registered and cls.__name__ == f"{_GENERATED}{name.replace('::', '_')}_default":
                return name, registered
    return cls.__name__, fn


def _is_builtin(cls: type) -> bool:
    return cls.__module__.startswith("torch.")


def _emit(call: Call) -> None:
    for listener in tuple(_listeners):
        listener(call)
