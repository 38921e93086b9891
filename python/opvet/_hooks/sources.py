"""Finds where in the source a function or an operator is defined."""

import contextlib
import functools
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opvet import _torch_private
from opvet._model.finding import Location

_REGISTRATION = re.compile(r"registered at (?P<path>.+):(?P<line>\d+)")

_homes: list[Path] = []


def location_of(fn: Any, function: str | None = None) -> Location | None:
    while isinstance(fn := inspect.unwrap(fn), functools.partial):
        fn = fn.func
    code = getattr(fn, "__code__", None)
    if code is None:
        return None
    name = function or code.co_qualname.rpartition("<locals>.")[2]
    return Location(shorten(code.co_filename), code.co_firstlineno, function=name)


def operator_location(name: str, registration: str = "") -> Location | None:
    """A custom_op's function, or else the line that the dispatcher says registered the schema."""
    if (definition := _torch_private.CUSTOM_OPS.get(name)) is not None:
        return location_of(_torch_private.attribute(definition, "_init_fn"))
    found = _REGISTRATION.fullmatch(registration)
    if found is None or found["path"] == "/dev/null":
        return None
    return Location(shorten(found["path"]), int(found["line"]))


def shorten(filename: str) -> str:
    path, here = Path(filename), _homes[-1] if _homes else Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


@contextlib.contextmanager
def shortened_from(folder: Path) -> Iterator[None]:
    """For a program that may change its working directory before the report is read."""
    _homes.append(folder)
    try:
        yield
    finally:
        _homes.pop()
