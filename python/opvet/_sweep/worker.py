"""A child process that runs the cases, and is replaced when one of them kills it."""

import contextlib
import multiprocessing
import signal
import sys
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import Any

from opvet._model.errors import OpvetError
from opvet._report.report import Report
from opvet._sweep.plan import Case, Plan


class Died(Exception):
    """The message says how."""


class Worker:
    def __init__(self, plan: Plan, timeout: float) -> None:
        self._plan, self._timeout = plan, timeout
        self.cases: list[Case] = self._start()

    def _start(self) -> Any:
        # Spawned, not forked: CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._plan), daemon=True)
        self._process.start()
        theirs.close()
        try:
            return self._receive(timeout=None)  # The first use may build the extension.
        except Died as died:
            raise OpvetError(f"while loading the operators, the process {died}") from None

    def run(self, case: Case) -> Report | str:
        """The report, or why opvet could not make one. Raises Died."""
        if not self._process.is_alive():
            self._start()
        self._pipe.send(case)
        answer: Report | str = self._receive(self._timeout)
        if isinstance(answer, str):
            self.close()  # A failed CUDA assertion, for one, spoils the process for good.
        return answer

    def _receive(self, timeout: float | None) -> Any:
        if not self._pipe.poll(timeout):
            self.close()
            raise Died(f"gave no answer in {timeout:g} seconds")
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

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(pipe: Connection, plan: Plan) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides.
    warnings.simplefilter("ignore")
    sys.stdout = sys.stderr  # The report has stdout to itself.
    from opvet._sweep.cases import Database

    try:
        database = Database(plan)
        pipe.send(database.cases())
    except OpvetError as error:
        pipe.send(OpvetError(str(error)))
        return
    with contextlib.suppress(EOFError):
        while case := pipe.recv():
            try:
                pipe.send(database.run(case))
            except Exception as error:
                traceback.print_exc()
                pipe.send(f"{type(error).__name__}: {error}")
