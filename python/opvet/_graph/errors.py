"""The two ways in which a graph declines to give a wrong answer."""

import traceback
from pathlib import Path

import torch

from opvet._hooks.sources import shorten
from opvet._model.errors import OpvetError

_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")


class Untraceable(OpvetError):
    """The function does something that a graph cannot hold."""


class NotCovered(OpvetError, ValueError):
    """The function would have taken another course on these arguments than it did in the trace."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the graph does not cover this call: {reason}")


def user_line() -> str:
    """The innermost line in flight that is neither torch's nor opvet's, as `path:line`."""
    for frame, line in traceback.walk_stack(None):
        path = frame.f_code.co_filename
        if not path.startswith(_LIBRARIES) and not path.endswith("/contextlib.py"):
            return f"{shorten(path)}:{line}"
    return "an unknown line"
