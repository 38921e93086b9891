"""Lets host code read a meta tensor's value, as in `assert target.max() < n`."""

import contextlib
import sys
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from opvet._hooks import frames
from opvet._hooks.attributes import replaced

_FUNCTIONS = ("equal", "allclose")
_METHODS = ("item", "__bool__", "__int__", "__float__", "__index__", *_FUNCTIONS)


@contextlib.contextmanager
def as_last_read() -> Iterator[None]:
    """A meta tensor gives what the same place in the code last read from a real one."""
    values: dict[Hashable, Any] = {}

    def reader(original: Any) -> Any:
        @frames.forwarding
        def read(*args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1)
            place = caller.f_code, caller.f_lasti
            if not (place in values and any(getattr(arg, "is_meta", False) for arg in args)):
                values[place] = original(*args, **kwargs)
            return values[place]

        return read

    methods = {name: reader(getattr(Tensor, name)) for name in _METHODS}
    functions = {name: reader(getattr(torch, name)) for name in _FUNCTIONS}
    with replaced(Tensor, **methods), replaced(torch, **functions):
        yield
