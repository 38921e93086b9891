"""A child process that serves requests, and is replaced when one of them kills it."""

import contextlib
import multiprocessing
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from opvet._model.errors import OpvetError

# Runs in the child, and must pickle. Returns a greeting for the parent and the function that
# answers a request, or raises OpvetError.
Opener = Callable[[], tuple[Any, Callable[[Any], Any]]]


class Died(Exception):
    """The message says how."""


class Hung(Died):
    pass


class Worker:
    def __init__(self, opener: Opener, timeout: float) -> None:
        self._opener, self._timeout = opener, timeout
        self.greeting = self._start()

    def _start(self) -> Any:
        # Spawned, not forked: CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._opener), daemon=True)
        self._process.start()
        theirs.close()
        try:
            return self._receive(timeout=None)  # The first use may build the extension.
        except Died as died:
            raise OpvetError(f"while loading the operators, the process {died}") from None

    def run(self, request: object) -> Any:
        """The answer, or a str that says why opvet could not give one. Raises Died."""
        if not self._process.is_alive():
            self._start()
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
        except (EOFError, ConnectionError):
            self._process.join()
            status = self._process.exitcode or 0
            how = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
            raise Died(f"ended {how}") from None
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


def _serve(pipe: Connection, opener: Opener) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides.
    warnings.simplefilter("ignore")
    sys.stdout = sys.stderr  # The report has stdout to itself.
    try:
        greeting, answer = opener()
        pipe.send(greeting)
    except OpvetError as error:
        pipe.send(OpvetError(str(error)))
        return
    with contextlib.suppress(EOFError):
        while request := pipe.recv():
            try:
                pipe.send(answer(request))
            except Exception as error:
                traceback.print_exc()
                pipe.send(f"{type(error).__name__}: {error}")
