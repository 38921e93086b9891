"""Keeps the names of the calls in flight in a file, where they outlast a crash."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from opvet import _native

# The layout is that of csrc/watch/running.h.
_ROWS, _ROW_BYTES = 16, 1024

_showing = False


@contextlib.contextmanager
def shown_in(path: str | os.PathLike[str]) -> Iterator[None]:
    """Creates the file. Names appear in it while a watch is on. It does not nest."""
    global _showing
    with Path(path).open("w+b") as file:
        file.write(bytes(_ROWS * _ROW_BYTES))
        file.flush()
        _native.load().show_running_on(file.fileno())
    _showing = True
    try:
        yield
    finally:
        _stop()


def read(path: str | os.PathLike[str]) -> list[list[str]]:
    """For each thread that was inside a call, the names, outermost first."""
    board = Path(path).read_bytes()
    rows = (
        board[at : at + _ROW_BYTES].partition(b"\0")[0] for at in range(0, len(board), _ROW_BYTES)
    )
    return [row.decode(errors="replace").splitlines() for row in rows if row]


def call(name: str, body: Callable[[], Any]) -> Any:
    return _native.load().while_running(name, body) if _showing else body()


def _stop() -> None:
    global _showing
    if _showing:
        _showing = False
        _native.load().show_running_on(-1)


os.register_at_fork(after_in_child=_stop)
