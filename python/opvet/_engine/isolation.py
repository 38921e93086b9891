"""Runs a check here, or in a child process that is replaced when the operator kills it."""

import contextlib
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from opvet._core import forking
from opvet._core.heartbeat import Heartbeat, Position
from opvet._engine import child, runner
from opvet._engine.child import Died, Send
from opvet._engine.collector import FindingCollector
from opvet._engine.options import Job, Options
from opvet._engine.tally import Tally
from opvet._engine.tasks import PATIENCE_SECONDS, Memory, Tasks
from opvet._model.errors import CannotIsolate, OpvetError
from opvet._worker import ending

# The example's first forward and backward may build an extension, or tune a kernel.
_FIRST_SECONDS = 300.0
_FIRST_TASKS = {(), ("arguments",), ("forward",)}
# Under max_seconds a call has hung after this share of it, a first call after twice that, and
# none sooner than this.
_SHARE, _LEAST_SECONDS = 0.25, 2.0
_BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from opvet._engine import isolation; isolation.main(sys.argv[1])"
)


def check(job: Job) -> Tally:
    """Raises as `runner.run` does, and CannotIsolate."""
    options = job.options
    deadline = None if options.max_seconds is None else time.monotonic() + options.max_seconds
    if not options.isolate:
        tally, memory = Tally(FindingCollector(options)), Memory()
        runner.run(job, tally, Tasks(Heartbeat(deadline, memory.deaths), memory))
        return tally
    # A fork has none of this process's threads.
    must_spawn = not options.forks and needs_new_interpreter()
    if must_spawn or (not options.forks and threading.active_count() > 1):
        from opvet._engine import transfer  # It needs cloudpickle, which nothing else does.

        try:
            return _in_new_interpreter(transfer.dumps(job), options, deadline)
        except CannotIsolate:
            if must_spawn:
                raise
    return _supervise(lambda: job, options, deadline)


def needs_new_interpreter() -> bool:
    """A fork cannot use a device that this process has, nor autograd's threads."""
    return torch.accelerator.is_available() or not child.can_differentiate()


def _supervise(load: Callable[[], Job], options: Options, deadline: float | None) -> Tally:
    tally, memory = Tally(FindingCollector(options)), Memory()
    heartbeat = Heartbeat(deadline, memory.deaths)

    def work(send: Send) -> None:
        runner.run(load(), tally, Tasks(heartbeat, memory, send), lambda: send(tally))
        send(tally)

    def receive(message: Any) -> None:
        if isinstance(message, Tally):
            vars(tally).update(vars(message))
        else:
            memory.results[message[0]] = message[1]

    def patience(position: Position) -> float:
        # The first call of backward is among the first of a check on the example.
        first = position.task in _FIRST_TASKS or (len(position.task) == 1 and position.call <= 2)
        if options.max_seconds is None:
            usual = _FIRST_SECONDS if first else PATIENCE_SECONDS
        elif first:
            usual = max(2 * _SHARE * options.max_seconds, _LEAST_SECONDS)
        else:
            usual = min(max(_SHARE * options.max_seconds, _LEAST_SECONDS), PATIENCE_SECONDS)
        return memory.patience(usual) if position.task else _FIRST_SECONDS

    with runner.stopping(tally, options):
        while True:
            try:
                child.run(work, receive, heartbeat, patience, quiet=False)
                break
            except Died as died:
                if not died.position.task:
                    raise CannotIsolate(f"while it loaded the operator, {died.death.how}") from None
                memory.note(died)
    return tally


def _in_new_interpreter(job: bytes, options: Options, deadline: float | None) -> Tally:
    """That one imports torch once and never starts CUDA, so it can fork a child for each crash."""
    limits = Options(
        options.checks, options.ignored, options.waivers, max_seconds=options.max_seconds
    )
    with TemporaryDirectory(prefix="opvet-") as folder:
        file = Path(folder, "exchange")
        file.write_bytes(pickle.dumps((job, limits, deadline)))
        # In a session of its own, so that it hears of an interrupt once, and from here.
        command = [sys.executable, "-c", _BOOT, str(file), *sys.path]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True) as process:
            try:
                process.wait()
            except KeyboardInterrupt:
                process.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_LEAST_SECONDS)
                if process.returncode != 0:
                    process.kill()
                    raise
        if process.returncode:
            raise CannotIsolate(f"a new Python process {ending(process.returncode)}")
        answer: Tally | Exception = pickle.loads(file.read_bytes())
    if isinstance(answer, Exception):
        raise answer
    return answer


def main(path: str) -> None:
    """Of the new interpreter. The answer takes the request's place."""
    from opvet._engine import transfer

    forking.end_with_parent()
    job, options, deadline = pickle.loads(Path(path).read_bytes())
    answer: Tally | Exception
    try:
        answer = _supervise(lambda: transfer.loads(job), options, deadline)
    except OpvetError as error:
        answer = error
    Path(path).write_bytes(pickle.dumps(answer))
