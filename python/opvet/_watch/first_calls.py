"""Offers the first call of each custom operator and Function, before it runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from opvet import _torch_private
from opvet._hooks import uncompiled


@dataclass(frozen=True)
class FirstCall:
    """`args` and `kwargs` are the program's own objects: whoever keeps them makes copies."""

    kind: Literal["operator", "function"]
    name: str
    fn: Any  # The OpOverload, or the class.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    builtin: bool = False


# Returns false to be offered the next call of the same thing too.
OnFirstCall = Callable[[FirstCall], bool]


def overload_named(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


class Offers:
    def __init__(self, callback: OnFirstCall, on_failure: Callable[[str, str], None]) -> None:
        self._callback, self._on_failure = callback, on_failure
        # By name, since a program may define a Function afresh in every step.
        self._offered: set[tuple[str, str]] = set()

    @uncompiled.all_frames
    def operator(self, name: str, values: list[Any]) -> bool:
        """The extension remembers which operators are done with."""
        fn = overload_named(name)
        pairs = list(zip(_torch_private.attribute(fn, "_schema").arguments, values, strict=True))
        args = tuple(value for argument, value in pairs if not argument.kwarg_only)
        kwargs = {argument.name: value for argument, value in pairs if argument.kwarg_only}
        return self._offer(FirstCall("operator", name, fn, args, kwargs))

    def function(
        self, cls: type, builtin: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        key = (cls.__module__, cls.__qualname__)
        if key in self._offered:
            return
        self._offered.add(key)
        if not self._offer(FirstCall("function", cls.__name__, cls, args, dict(kwargs), builtin)):
            self._offered.discard(key)

    def _offer(self, call: FirstCall) -> bool:
        try:
            return self._callback(call)
        except Exception as error:
            self._on_failure(call.name, f"{type(error).__name__}: {error}")
            return True
