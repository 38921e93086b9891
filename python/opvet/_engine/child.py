"""Does work in a forked process, which reports as it goes and may die at any call."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import select
import signal
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable
from multiprocessing.connection import Connection
from typing import Any

import torch

from opvet._core import forking
from opvet._core.heartbeat import Death, Fatal, Heartbeat, OutOfTime, Position
from opvet._model.errors import InternalError, OpvetError
from opvet._worker import ending

Task = tuple[Hashable, ...]
Send = Callable[[Any], None]
# The seconds that the call at a position may take, however quick the others have been.
Patience = Callable[[Position], float]

_FINISHED = "finished"
# A child ends by itself at the deadline, unless it is inside a call.
_GRACE_SECONDS = 0.5
# A call has not hung before it has taken this many times as long as the others.
_TIMES_THE_LONGEST, _TIMES_THE_MEAN = 3, 50
_TRIAL_SECONDS = 20.0  # For a backward of one element.
# A death counts once it has come again in a fresh process.
_CONFIRMED = 2
# Trial calls are avoided one by one, up to these numbers in a task.
_MOST_AVOIDED, _MOST_HANGS = 16, 2


class Deaths(dict[Position, Death]):
    """Where children have died."""

    def __init__(self) -> None:
        super().__init__()
        self._by_task: dict[Task, list[Position]] = defaultdict(list)
        self.count = 0

    def note(self, position: Position, death: Death) -> None:
        self[position] = death
        self._by_task[position.task].append(position)
        self.count += 1

    @property
    def hangs(self) -> int:
        return sum(death.hung for death in self.values())

    def of(self, task: Task) -> list[Death]:
        return [self[position] for position in self._by_task.get(task, ())]

    def ends(self, task: Task, avoiding: bool = False) -> Death | None:
        """The death for which the task is not to be done again."""
        deaths = self.of(task)
        hangs = sum(death.hung for death in deaths)
        if avoiding:
            again = len(set(self._by_task.get(task, ()))) < len(deaths)
            over = again or len(deaths) > _MOST_AVOIDED or hangs > _MOST_HANGS
        else:
            over = len(deaths) >= _CONFIRMED or hangs > 0
        return deaths[-1] if over else None


class Died(Exception):
    def __init__(self, position: Position, death: Death) -> None:
        self.position, self.death = position, death


def run(
    work: Callable[[Send], object],
    receive: Send,
    heartbeat: Heartbeat,
    patience: Patience,
    quiet: bool,
) -> None:
    """`receive` gets what `work` sends. Raises Died, OutOfTime, or what `work` raised."""
    ours, theirs = multiprocessing.Pipe(duplex=False)

    def serve() -> None:
        ours.close()
        _serve(work, theirs, heartbeat, quiet)

    child = forking.fork(serve)
    theirs.close()
    died = None
    try:
        died = _listen(ours, receive, heartbeat, patience)
    finally:
        ours.close()
        os.kill(child, signal.SIGKILL)  # One that has died keeps its status.
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if died:
        raise Died(died[0], died[1] or Death(f"the process {ending(status)}"))


def can_differentiate() -> bool:
    """Whether autograd runs in a fork. It refuses once it has started threads for devices.

    A CUDA build of torch starts them even without a GPU, if anything has been traced before the
    first backward.
    """

    def backward(send: Send) -> None:
        with contextlib.suppress(RuntimeError), torch.inference_mode(False), torch.enable_grad():
            torch.ones((), device="cpu", requires_grad=True).backward()
            send(True)

    answers: list[bool] = []
    with contextlib.suppress(Died):
        run(backward, answers.append, Heartbeat(), lambda _: _TRIAL_SECONDS, quiet=True)
    return bool(answers)


def _listen(
    pipe: Connection, receive: Send, heartbeat: Heartbeat, patience: Patience
) -> tuple[Position, Death | None] | None:
    position, longest, calls = Position((), 0), 0.0, 0
    start = since = time.monotonic()
    readable = select.poll()
    readable.register(pipe, select.POLLIN)
    while True:
        mean = (since - start - longest) / max(calls - 1, 1)  # Without an import or a compilation.
        limit = max(patience(position), _TIMES_THE_LONGEST * longest, _TIMES_THE_MEAN * mean)
        left = limit if heartbeat.deadline is None else heartbeat.deadline + _GRACE_SECONDS - since
        if not readable.poll(1e3 * max(min(limit, left), 0)):
            if left < limit:
                raise OutOfTime
            return position, Death(f"a call gives no answer in {limit:.0f} seconds", hung=True)
        try:
            message = pipe.recv()
        except (EOFError, OSError):
            return position, None
        longest, since = max(longest, time.monotonic() - since), time.monotonic()
        if isinstance(message, Position):
            position, calls = message, calls + 1
        elif isinstance(message, Fatal):
            return position, message.death
        elif isinstance(message, Exception):
            raise message
        elif isinstance(message, str) and message == _FINISHED:
            return None
        else:
            receive(message)


def _serve(
    work: Callable[[Send], object], pipe: Connection, heartbeat: Heartbeat, quiet: bool
) -> None:
    def send(message: Any) -> None:
        pipe.send_bytes(pickle.dumps(message))  # Connection.send makes a new pickler each time.

    gc.freeze()  # A collection would write to every object, and so copy the parent's pages.
    if quiet:
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115, PTH123
        for descriptor in (1, 2):
            os.dup2(sys.stdout.fileno(), descriptor)
    heartbeat.listener = send
    try:
        work(send)
        sys.stdout.flush()
        send(_FINISHED)
    except Exception as error:
        with contextlib.suppress(BrokenPipeError):  # The parent has stopped listening.
            send(_sendable(error))


def _sendable(error: Exception) -> Exception:
    """A traceback does not pickle, and an exception of any other type may not."""
    if isinstance(error, OpvetError) and not isinstance(error, InternalError):
        return error
    cause = error.args[0] if isinstance(error, InternalError) else error
    failure = InternalError(RuntimeError(f"in a child process, {type(cause).__name__}: {cause}"))
    failure.add_note("".join(traceback.format_exception(cause)))
    return failure
