"""Forks a process that runs the operator, and that may crash without disturbing its parent."""

import ctypes
import faulthandler
import os
import resource
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import NoReturn

import torch

_PR_SET_PDEATHSIG = 1


def fork(work: Callable[[], object]) -> int:
    """The id of a new process that does `work` and exits."""
    for stream in filter(None, (sys.stdout, sys.stderr)):  # Or both processes would write it.
        stream.flush()
    with warnings.catch_warnings(action="ignore"):  # That this process has threads.
        child = os.fork()
    return child or _run_and_exit(work)


def _run_and_exit(work: Callable[[], object]) -> NoReturn:
    status = 1
    try:
        become_child()
        work()
        status = 0
    except SystemExit as exit:  # From the operator.
        status = exit.code if isinstance(exit.code, int) else 1
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)


def become_child() -> None:
    """Leaves interrupts and the reporting of a crash to the parent."""
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    torch.set_num_threads(1)  # The parent's pool has no threads here.


def end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
