"""Routes the methods of every autograd.Function through an interceptor, for a while.

`apply` is left alone: patching it would miss `f = Fn.apply`, bound earlier.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import Function

from opvet import _torch_private

_METHODS = ("forward", "setup_context", "backward", "vjp")
_ABSENT = object()

# (class, method name, the real function, args, kwargs) -> what the function returns
Interceptor = Callable[[type, str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class _Method:
    """Stands in a class for a static, class or plain method."""

    def __init__(self, original: Any, name: str, interceptor: Interceptor) -> None:
        self.original, self.name, self.interceptor = original, name, interceptor

    def __get__(self, instance: object, owner: type) -> Any:
        bind = getattr(type(self.original), "__get__", None)
        fn = bind(self.original, instance, owner) if bind else self.original
        return fn if torch.compiler.is_compiling() else _Bound(fn, owner, self)


class _Bound:
    """An object rather than a closure, since `apply` reads `__code__` to bind keywords."""

    def __init__(self, fn: Callable[..., Any], owner: type, method: _Method) -> None:
        self.__wrapped__, self._owner, self._method = fn, owner, method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        method = self._method
        return method.interceptor(self._owner, method.name, self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


@contextlib.contextmanager
def intercepting(
    interceptor: Interceptor, on_saved_tensors: Callable[[Any, tuple[Any, ...]], None]
) -> Iterator[None]:
    """Covers the Functions that exist and those defined meanwhile. It does not nest.

    `on_saved_tensors(ctx, tensors)` hears of each read of `ctx.saved_tensors`. A hook must not read
    that itself: non-reentrant checkpointing allows one read.
    """
    with contextlib.ExitStack() as undo:

        def patch(owner: type, name: str, value: Any) -> None:
            undo.callback(_unpatch, owner, name, value, vars(owner).get(name, _ABSENT))
            setattr(owner, name, value)

        def patch_class(cls: type) -> None:
            for name in _METHODS:
                found = inspect.getattr_static(cls, name)
                default = inspect.getattr_static(Function, name)
                if found is not default and not isinstance(found, _Method):
                    patch(cls, name, _Method(found, name, interceptor))

        def on_subclass(cls: type, /, **kwargs: Any) -> None:
            super(Function, cls).__init_subclass__(**kwargs)  # type: ignore[arg-type]
            patch_class(cls)

        def saved_tensors(ctx: Any) -> Any:
            tensors = _torch_private.FunctionBase.saved_tensors.__get__(ctx)
            on_saved_tensors(ctx, tensors)
            return tensors

        for cls in _subclasses(Function):
            patch_class(cls)
        patch(Function, "__init_subclass__", classmethod(on_subclass))
        patch(_torch_private.BackwardCFunction, "saved_tensors", property(saved_tensors))
        yield


def _subclasses(base: type) -> Iterator[type]:
    for cls in base.__subclasses__():
        yield cls
        yield from _subclasses(cls)


def _unpatch(owner: type, name: str, ours: Any, previous: Any) -> None:
    if vars(owner).get(name) is not ours:  # The program has set its own since.
        return
    if previous is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, previous)
