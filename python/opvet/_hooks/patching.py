"""Routes the methods of every autograd.Function through an interceptor, for a while.

`apply` is left alone: patching it would miss `f = Fn.apply`, bound earlier.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.autograd import Function

from opvet import _torch_private
from opvet._hooks import frames, uncompiled

_METHODS = ("forward", "setup_context", "backward", "vjp")


def _inherited(cls: type, name: str) -> Any:
    """As it stands in the class, unbound."""
    return next(vars(owner)[name] for owner in cls.__mro__ if name in vars(owner))


_DEFAULTS = {name: _inherited(Function, name) for name in _METHODS}


@dataclass(slots=True)
class Invocation:
    """A call of one of a Function's methods, yet to be made."""

    cls: type
    method: str
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamo: Any  # Dynamo's hook on frames, which is off while the interceptor runs.
    memo: dict[Any, Any]  # For the interceptor. Later calls of this `fn` in `cls` may get the same.

    @frames.forwarding
    def run(self) -> Any:
        if self.dynamo is None:
            return self.fn(*self.args, **self.kwargs)
        ours = _torch_private.set_eval_frame(self.dynamo)
        try:
            return self.fn(*self.args, **self.kwargs)
        finally:
            _torch_private.set_eval_frame(ours)


Interceptor = Callable[[Invocation], Any]


class _Method:
    """Stands in a class for a static, class or plain method."""

    def __init__(
        self,
        original: Any,
        name: str,
        interceptor: Interceptor,
        is_idle: Callable[[], bool],
        *,
        own: bool,
    ) -> None:
        self.original, self.name = original, name
        self.interceptor, self.is_idle = interceptor, is_idle
        self.own = own  # As opposed to inherited from a mixin.
        self._latest: _Bound | None = None  # Only of a static method, which binds nothing.

    @uncompiled.all_frames
    def __get__(self, instance: object, owner: type) -> Any:
        bound = self._latest
        if (
            bound
            and bound._owner is owner
            and not (self.is_idle() or uncompiled.dynamo_is_looking())
        ):
            return bound
        bind = getattr(type(self.original), "__get__", None)
        fn = bind(self.original, instance, owner) if bind else self.original
        if isinstance(fn, _Bound):  # As after `forward = staticmethod(Other.forward)`.
            fn = fn.__wrapped__
        if self.is_idle() or uncompiled.dynamo_is_looking():
            return fn
        bound = _Bound(fn, owner, self)
        if type(self.original) is staticmethod:
            self._latest = bound
        return bound


class _Bound:
    """An object rather than a closure, since `apply` reads `__code__` to bind keywords."""

    def __init__(self, fn: Callable[..., Any], owner: type, method: _Method) -> None:
        self.__wrapped__, self._owner, self._method = fn, owner, method
        self._memo: dict[Any, Any] = {}

    @uncompiled.this_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        method = self._method
        dynamo = _torch_private.set_eval_frame(None)
        try:
            return method.interceptor(
                Invocation(
                    self._owner, method.name, self.__wrapped__, args, kwargs, dynamo, self._memo
                )
            )
        finally:
            if dynamo is not None:
                _torch_private.set_eval_frame(dynamo)

    @frames.forwarding
    @uncompiled.all_frames
    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


@contextlib.contextmanager
def intercepting(
    interceptor: Interceptor,
    on_saved_tensors: Callable[[Any, tuple[Any, ...]], None],
    is_idle: Callable[[], bool] = lambda: False,
) -> Iterator[None]:
    """Covers the Functions that exist and those defined meanwhile. It does not nest.

    `on_saved_tensors(ctx, tensors)` hears of each read of `ctx.saved_tensors`. A hook must not read
    that itself: non-reentrant checkpointing allows one read. While it `is_idle`, the methods are
    called directly.
    """
    # Weakly, since a program may define a Function afresh in every step.
    patched: weakref.WeakSet[type] = weakref.WeakSet()

    def patch(cls: type) -> None:
        for name in _METHODS:
            found = _inherited(cls, name)
            if found is not _DEFAULTS[name] and not isinstance(found, _Method):
                own = name in vars(cls)
                setattr(cls, name, _Method(found, name, interceptor, is_idle, own=own))
                patched.add(cls)

    @uncompiled.all_frames
    def on_subclass(cls: type[Function], /, **kwargs: Any) -> None:
        super(Function, cls).__init_subclass__(**kwargs)
        patch(cls)

    @frames.forwarding  # Autograd's version check raises here.
    @uncompiled.this_frame
    def saved_tensors(ctx: Any) -> Any:
        tensors = _torch_private.FunctionBase.saved_tensors.__get__(ctx)
        on_saved_tensors(ctx, tensors)
        return tensors

    with contextlib.ExitStack() as undo:
        undo.callback(_unpatch, patched)
        for cls in _subclasses(Function):
            patch(cls)
        # Both are inherited, so deleting ours restores them.
        for owner, name, value in (
            (Function, "__init_subclass__", classmethod(on_subclass)),
            (_torch_private.BackwardCFunction, "saved_tensors", property(saved_tensors)),
        ):
            setattr(owner, name, value)
            undo.callback(delattr, owner, name)
        yield


def _subclasses(base: type) -> Iterator[type]:
    children: list[type] = base.__subclasses__()
    for cls in children:
        yield cls
        yield from _subclasses(cls)


def _unpatch(classes: Iterable[type]) -> None:
    for cls in list(classes):
        for name in _METHODS:
            method = vars(cls).get(name)
            if not isinstance(method, _Method):  # The program may have set its own since.
                continue
            if method.own:
                setattr(cls, name, method.original)
            else:
                delattr(cls, name)
