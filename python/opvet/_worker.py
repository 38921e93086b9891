"""A child process that serves requests, and is replaced when one of them kills it."""

import contextlib
import multiprocessing
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerContext, SpawnContext
from typing import Any

from opvet._model.errors import OpvetError

# Runs in the child, and must pickle. Returns a greeting for the parent and the function that
# answers a request, or raises OpvetError. An answer that is an OpvetError is raised in the parent.
Opener = Callable[[], tuple[Any, Callable[[Any], Any]]]

_SIGNALS = {number.value: number.name for number in signal.Signals}


class Died(Exception):
    """The message says how."""


class Hung(Died):
    pass


class Worker:
    """With `preload`, children are forked from a server that has imported that module.

    A new child then takes milliseconds. The module must leave CUDA alone, which does not survive a
    fork, and a program has one such server for all of its workers.
    """

    def __init__(self, opener: Opener, timeout: float, preload: str | None = None) -> None:
        self._opener, self._timeout = opener, timeout
        self._context: SpawnContext | ForkServerContext = multiprocessing.get_context("spawn")
        if preload:
            self._context = multiprocessing.get_context("forkserver")
            self._context.set_forkserver_preload([preload])
        self.greeting = self._start()

    def _start(self) -> Any:
        self._pipe, theirs = self._context.Pipe()
        process = self._context.Process(target=_serve, args=(theirs, self._opener), daemon=True)
        process.start()
        self._process = process  # Only now, since `kill` may come from another thread.
        theirs.close()
        try:
            return self._receive(timeout=None)  # The first use may build the extension.
        except Died as died:
            raise OpvetError(f"while loading the operators, the process {died}") from None

    def run(self, request: object) -> Any:
        """The answer, or a str that says why opvet could not give one. Raises Died."""
        if self._pipe.closed:
            self._start()
        with contextlib.suppress(ConnectionError):  # Receiving tells how it ended.
            self._pipe.send(request)
        answer = self._receive(self._timeout)
        if isinstance(answer, str):
            self.close()  # A failed CUDA assertion, for one, spoils the process for good.
        return answer

    def _receive(self, timeout: float | None) -> Any:
        if not self._pipe.poll(timeout):
            self.close()
            raise Hung(f"gave no answer in {timeout:g} seconds")
        try:
            answer = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(self._timeout)
            self.close()
            raise Died(ending(self._process.exitcode or 0)) from None
        if isinstance(answer, OpvetError):
            self.close()
            raise answer
        return answer

    def kill(self) -> None:
        """Ends a `run` that another thread is waiting in."""
        self._process.kill()

    def close(self) -> None:
        """A later `run` starts a new process."""
        self.kill()
        self._process.join()
        self._pipe.close()


def ending(status: int) -> str:
    return f"ended by {signal_name(-status)}" if status < 0 else f"ended with status {status}"


def signal_name(number: int) -> str:
    return _SIGNALS.get(number, f"signal {number}")


def _serve(pipe: Connection, opener: Opener) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides.
    warnings.simplefilter("ignore")
    # The report has stdout to itself, also where a kernel calls printf.
    sys.stdout = sys.stderr
    os.dup2(2, 1)
    try:
        greeting, answer = opener()
        pipe.send(greeting)
    except OpvetError as error:
        pipe.send(OpvetError(str(error)))
        return
    with contextlib.suppress(EOFError, ConnectionError):  # The parent has gone.
        while True:
            request = pipe.recv()
            try:
                pipe.send(answer(request))
            except Exception as error:
                traceback.print_exc()
                pipe.send(f"{type(error).__name__}: {error}")
