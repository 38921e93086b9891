"""Runs the pieces of a check so that a crash is pinned on one, and is survived where it can be.

On the CPU, all that opvet makes up is first run in a forked process. What kills that one is never
run in the caller's. Under `isolate` the whole check is in a child already.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from opvet._core import guard
from opvet._core.heartbeat import Death, Fatal, Heartbeat, Position, context_checked
from opvet._core.rehearsal import Rehearsal
from opvet._engine import child, crash_context
from opvet._engine.child import Deaths, Died, Send, Task

_T = TypeVar("_T")
# A call has hung after this many seconds, and sooner once the operator is known to hang.
PATIENCE_SECONDS, _HANGING_SECONDS = 20.0, 2.0
# The example has returned in the caller's process. If it does not in a fork, it waits for a thread.
_EXAMPLE_SECONDS = 5.0
# After this many deaths no further case is rehearsed, and after twice as many the check ends.
_MOST_DEATHS = 48
EXAMPLE: Task = ("example",)


class Crashed(Exception):
    """The task has killed a child process."""

    def __init__(self, death: Death) -> None:
        self.death = death


class TooManyDeaths(Exception):
    pass


@dataclass
class Memory:
    """What outlasts a child."""

    deaths: Deaths = field(default_factory=Deaths)
    results: dict[Task, Any] = field(default_factory=dict)

    def note(self, died: Died) -> None:
        self.deaths.note(died.position, died.death)
        if self.deaths.count > 2 * _MOST_DEATHS:
            raise TooManyDeaths

    def patience(self, usual: float) -> float:
        return min(usual, _HANGING_SECONDS) if self.deaths.hangs else usual


class Tasks:
    """`send` is given in a child process, and hears of each result."""

    def __init__(self, heartbeat: Heartbeat, memory: Memory, send: Send | None = None) -> None:
        self.heartbeat, self.memory, self._send = heartbeat, memory, send
        self._forks = False
        # Where backward cannot run in a fork, a child only tells which tasks it has survived.
        self._survived: set[Task] | None = None

    @property
    def is_contained(self) -> bool:
        """Whether what `once` runs cannot harm the caller."""
        return (self._forks and self._survived is None) or self._send is not None

    def do(self, task: Task, message: str, work: Callable[[], _T], avoiding: bool = False) -> _T:
        """In this process. Raises Crashed instead if it has killed others, and Fatal.

        A small overrun does not corrupt the heap, and a crash says what was running.
        """
        if death := self.memory.deaths.ends(task, avoiding):
            raise Crashed(death)
        with self.heartbeat.doing(task, avoiding), context_checked(), guard.padded_allocator():
            return crash_context.call_named(message, work)

    def once(self, task: Task, message: str, work: Callable[[], _T]) -> _T:
        """As `do`, but in a child where one can be forked. The result must pickle, and is kept."""
        if task not in self.memory.results and not self.memory.deaths.ends(task):
            if self.memory.deaths.count > _MOST_DEATHS:
                raise TooManyDeaths
            # It ends with a result or with deaths, unless it gives up forking.
            if self._forks and task not in (self._survived or ()):
                self.ahead(lambda: self.once(task, message, work))
                return self.once(task, message, work)
        if task not in self.memory.results:
            self.memory.results[task] = self.do(task, message, work)
            if self._send:
                self._send((task, self.memory.results[task]))
        result: _T = self.memory.results[task]
        return result

    def ahead(self, work: Callable[[], object]) -> None:
        """Does `work` in a child, for its results and its deaths. One fork serves many tasks."""

        def there(send: Send) -> None:
            self._forks, self._send = False, send
            with contextlib.suppress(Crashed, TooManyDeaths):
                work()

        while self._forks:
            try:
                child.run(there, self._receive, self.heartbeat, self._patience, quiet=True)
            except OSError:  # There is no room for another process.
                self._forks = False
            except Died as died:
                if died.position.task == EXAMPLE:
                    self._forks = False
                else:
                    self.memory.note(died)
            else:
                return

    def start_forking(
        self, usual: Rehearsal, example: Callable[[], Rehearsal], work: Callable[[], object]
    ) -> None:
        """As `ahead`, if the `example` returns in a child. Else all is done in this process."""
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._forks = not (self._send or distributed)  # A child would use the group's sockets.

        def there() -> None:
            assert self._send is not None
            again = self.do(EXAMPLE, "opvet was running the example", example)
            if again.refusal:
                raise Fatal(Death("the example needs what a fork does not copy"))
            self._send((EXAMPLE, again.backward_raised == usual.backward_raised))
            work()

        self.ahead(there)

    def _patience(self, position: Position) -> float:
        return (
            _EXAMPLE_SECONDS if position.task == EXAMPLE else self.memory.patience(PATIENCE_SECONDS)
        )

    def _receive(self, message: tuple[Task, Any]) -> None:
        task, result = message
        if task == EXAMPLE:
            self._survived = None if result else self._survived or set()
        elif self._survived is None:
            self.memory.results[task] = result
        else:
            self._survived.add(task)
