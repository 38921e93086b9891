"""Replaces attributes for a while, and tells which are bound methods."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def replaced(owner: Any, /, **attributes: Any) -> Iterator[None]:
    """One that `owner` only inherits is inherited again afterwards."""
    before = {name: vars(owner).get(name, _ABSENT) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)


def is_method(value: Any) -> bool:
    """Also a class's native method, as `Function.apply` is in torch 2.16."""
    is_native = type(value) is types.BuiltinMethodType and isinstance(value.__self__, type)
    return is_native or isinstance(value, types.MethodType)
