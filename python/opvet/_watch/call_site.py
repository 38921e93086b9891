"""Finds the line of the user's program that led to the call in flight."""

import inspect
import sys
from pathlib import PurePath

from opvet._hooks.sources import shorten
from opvet._model.finding import Location

_PLUMBING = frozenset({"torch", "opvet"})
_LIBRARY_FOLDERS = frozenset({"site-packages", "dist-packages"})
_STANDARD_LIBRARY = PurePath(inspect.__file__).parent
# What torch.fx calls the code that it generates, and Python its built-in modules.
_NO_SOURCE = ("<eval_with_key>", "<frozen ", "fx_generated_")


def call_site() -> Location | None:
    """The innermost line outside installed packages, or else the innermost outside torch.

    None on a thread that runs only PyTorch's code, such as autograd's for a GPU.
    """
    in_library = None
    frame = sys._getframe()
    while (caller := frame.f_back) is not None:
        frame, filename = caller, caller.f_code.co_filename
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _PLUMBING or filename.startswith(_NO_SOURCE):
            continue
        function = frame.f_code.co_qualname.rpartition("<locals>.")[2]
        here = Location(shorten(filename), frame.f_lineno or 0, function=function)
        path = PurePath(filename)
        if _LIBRARY_FOLDERS.isdisjoint(path.parts):
            if not path.is_relative_to(_STANDARD_LIBRARY):
                return here
        elif package not in ("_pytest", "pluggy"):
            in_library = in_library or here
    return in_library
