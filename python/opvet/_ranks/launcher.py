"""A process that forks ranks on demand, each from the state in which `sharded` was entered.

Ranks are started again after a crash and for each world size. By then the caller's process is in
the middle of a check, with its allocator and its hooks in place, and is no longer fit to fork.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from opvet._core import forking
from opvet._model.errors import OpvetError
from opvet._ranks import messages

# Runs in a rank, given its pipe, its number, the world size and the file of the store.
Serve = Callable[[Connection, int, int, str], None]

_BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from opvet._ranks import launcher; launcher.main(int(sys.argv[1]))"
)
_CLOSING_SECONDS = 10.0


class Launcher:
    """`load` gives what each rank runs. For a `new_interpreter` it must pickle."""

    def __init__(self, load: Callable[[], Serve], new_interpreter: bool) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._owner, self._process = os.getpid(), None
        if new_interpreter:
            command = [sys.executable, "-c", _BOOT, str(theirs.fileno()), *sys.path]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
            self._pid = self._process.pid
        else:
            self._pid = forking.fork(lambda: _launch(theirs, load))
        theirs.close()
        if new_interpreter:
            messages.send(self._pipe, load)

    @property
    def is_usable(self) -> bool:
        """False once it is closed, and in a forked child, which must leave its pipes alone."""
        return os.getpid() == self._owner and not self._pipe.closed

    def start(self, size: int) -> tuple[list[Connection], list[int]]:
        """A pipe to each new rank, and their process ids."""
        pipes = [multiprocessing.Pipe() for _ in range(size)]
        try:
            return [ours for ours, _ in pipes], self._ask(size, [b.fileno() for _, b in pipes])
        finally:
            for _, theirs in pipes:
                theirs.close()

    def stop(self, pids: list[int]) -> list[int]:
        """Their statuses, as subprocess gives them. One that has died keeps its own."""
        return self._ask(pids)

    def close(self) -> None:
        """Returns when all its processes have ended."""
        if not self.is_usable:
            return
        try:
            with contextlib.suppress(OSError, EOFError):
                messages.send(self._pipe, None)
                while self._pipe.poll(_CLOSING_SECONDS):
                    self._pipe.recv_bytes()
        finally:
            self._pipe.close()
            os.kill(self._pid, signal.SIGKILL)
            self._process.wait() if self._process else os.waitpid(self._pid, 0)

    def _ask(self, request: Any, descriptors: Sequence[int] = ()) -> list[int]:
        try:
            messages.send(self._pipe, request)
            if descriptors:
                with _socket_of(self._pipe) as channel:
                    socket.send_fds(channel, [b"."], descriptors)
            answer: list[int] = messages.receive(self._pipe)
        except BaseException as error:
            self.close()  # Its next answer would be to this request.
            if isinstance(error, OSError | EOFError):
                raise OpvetError("the process that starts the ranks has ended") from None
            raise
        return answer


def main(descriptor: int) -> None:
    """Of the new interpreter."""
    forking.become_child()
    pipe = Connection(descriptor)
    _launch(pipe, messages.receive(pipe))


def _launch(pipe: Connection, load: Callable[[], Serve]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    ranks: set[int] = set()

    def stop(pids: Sequence[int]) -> list[int]:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        ranks.difference_update(pids)
        return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]

    def start(size: int) -> list[int]:
        with _socket_of(pipe) as channel:
            descriptors = socket.recv_fds(channel, 1, size)[1]
        with tempfile.TemporaryFile() as file:  # It leaves nothing behind, and takes no port.
            store = os.dup(file.fileno())

        def become(rank: int) -> None:
            pipe.close()
            for other in descriptors[:rank] + descriptors[rank + 1 :]:
                os.close(other)
            serve(Connection(descriptors[rank]), rank, size, f"/proc/self/fd/{store}")

        pids = [forking.fork(lambda rank=rank: become(rank)) for rank in range(size)]  # type: ignore[misc]
        for descriptor in (store, *descriptors):
            os.close(descriptor)
        ranks.update(pids)
        return pids

    serve = load()
    gc.freeze()  # Or each rank's first collection would copy every page that it shares.
    with contextlib.suppress(EOFError, ConnectionError):
        while (request := messages.receive(pipe)) is not None:
            messages.send(pipe, start(request) if isinstance(request, int) else stop(request))
    stop(list(ranks))


def _socket_of(pipe: Connection) -> socket.socket:
    return socket.socket(fileno=os.dup(pipe.fileno()))
