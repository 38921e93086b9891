"""Keeps torch.compile out of the hooks.

After a graph break, Dynamo compiles each Python frame that starts, whoever wrote it.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from opvet import _torch_private

_F = TypeVar("_F", bound=Callable[..., Any])
# Before 2.13, is_compiling is true only in the code that Dynamo traces, and not in Dynamo itself.
_ONLY_WHEN_TRACED = torch.__version__ < "2.13"


def dynamo_is_looking() -> bool:
    """Whether Dynamo is tracing or evaluating guards, and so must find the user's own functions.

    A guard that met a stand-in would fail, and force a recompilation at every call. Guards run with
    all of __torch_function__ off, which is the only sign that they give.
    """
    guarding = _torch_private.torch_function_all_disabled() and "torch._dynamo" in sys.modules
    if _ONLY_WHEN_TRACED and _torch_private.compile_context():
        return True
    return guarding or torch.compiler.is_compiling()


def this_frame(fn: _F) -> _F:
    """Dynamo leaves `fn` alone, and treats what it calls as usual."""
    return _skip(fn, _torch_private.FrameAction.DEFAULT)


def all_frames(fn: _F) -> _F:
    """Dynamo leaves alone `fn` and all that it calls."""
    return _skip(fn, _torch_private.FrameAction.SKIP)


def _skip(fn: _F, callees: Any) -> _F:
    strategy = _torch_private.FrameExecStrategy(_torch_private.FrameAction.SKIP, callees)
    _torch_private.set_code_exec_strategy(fn.__code__, strategy)
    return fn
