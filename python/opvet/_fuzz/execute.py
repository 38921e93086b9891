"""Runs scripts. This is the worker's side."""

import contextlib
import gc
import io
import linecache
import logging
import os
import runpy
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from opvet._fuzz.outcome import Environment, Outcome, Raised
from opvet._fuzz.probe import probe

_TORCH = str(Path(torch.__file__).parent)
# These raise on behalf of their callers, for any number of causes.
_BYSTANDERS = ("nn/modules/module.py", "fx/node.py", "_dynamo/exc.py", "torch/_ops.py")


def start(operator: str | None, folder: Path) -> tuple[Environment, Callable[[str], Outcome]]:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # A daemon may not have children.
    torch.set_num_threads(1)
    logging.disable()
    environment = Environment(str(torch.__version__), probe(operator) if operator else None)
    # The imports that a first export sets off must not count against a script's time limit.
    torch.export.export(torch.nn.ReLU(), (torch.ones(1),))
    # torch collects garbage often, and would walk all of its own modules each time.
    gc.collect()
    gc.freeze()
    path = folder / f"program_{os.getpid()}.py"
    return environment, lambda text: _run(text, path)


def _run(text: str, path: Path) -> Outcome:
    path.write_text(text, "utf-8")
    linecache.clearcache()
    torch.compiler.reset()
    # A failed export prints its partial graph.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            runpy.run_path(str(path), run_name="__main__")
        except Exception as error:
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
