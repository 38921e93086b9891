"""Runs scripts. This is the worker's side."""

import contextlib
import io
import linecache
import logging
import os
import runpy
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from opvet._fuzz.outcome import Outcome, Probe, Raised
from opvet._fuzz.probe import load, probe
from opvet._fuzz.program import Operator
from opvet._model.errors import OpvetError

_TORCH = str(Path(torch.__file__).parent)
# These raise on behalf of their callers, for any number of causes.
_BYSTANDERS = ("nn/modules/module.py", "fx/node.py", "_dynamo/exc.py", "torch/_ops.py")


def start(operator: str | None, folder: Path) -> tuple[str, Callable[[Probe | str], object]]:
    """Returns torch's version, and the function that answers requests."""
    torch.set_num_threads(1)
    logging.disable()
    if operator:
        load(operator)  # It may build an extension, which must not count against a time limit.
    path = folder / f"program_{os.getpid()}.py"

    def answer(request: Probe | str) -> object:
        return _probe(request.operator) if isinstance(request, Probe) else _run(request, path)

    return str(torch.__version__), answer


def _probe(operator: str) -> Operator | OpvetError:
    try:
        return probe(operator)
    except OpvetError as error:
        return error


def _run(text: str, path: Path) -> Outcome:
    path.write_text(text, "utf-8")
    linecache.clearcache()
    torch.compiler.reset()
    # A failed export prints its partial graph.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            runpy.run_path(str(path), run_name="__main__")
        except (Exception, SystemExit) as error:
            return Outcome(_describe(error, str(path)))
    return Outcome(None)


def _describe(error: BaseException, script: str) -> Raised:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename == script]
    if not own:  # The script did not start, which is the renderer's fault.
        raise error
    compared = own[-1].name == "same" or frames[-1] is own[0]
    # Dynamo wraps what a backend raises.
    if inner := getattr(error, "inner_exception", None):
        error, frames = inner, traceback.extract_tb(inner.__traceback__)
    inside = [
        frame
        for frame in frames
        if frame.filename.startswith(_TORCH) and not frame.filename.endswith(_BYSTANDERS)
    ]
    return Raised(
        line=own[0].lineno or 1,
        compared=compared,
        kind=type(error).__name__,
        message=str(error),
        function=inside[-1].name if inside else "",
    )
