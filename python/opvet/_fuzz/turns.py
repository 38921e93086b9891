"""Hands programs to jobs, and has failures with one symptom filed in the order of their programs.

The first is shrunk and may explain the others, so the findings do not depend on the number of jobs.
"""

import threading
from collections.abc import Collection, Iterable

from opvet._fuzz.symptoms import Symptom


class Turns:
    def __init__(self, indices: Iterable[int]) -> None:
        self._indices = iter(indices)
        # For each program under way, the symptoms that it has yet to file, once they are known.
        self._unfiled: dict[int, Collection[Symptom] | None] = {}
        self._changed = threading.Condition()

    def take(self) -> int | None:
        """The next program. The caller must `release` it."""
        with self._changed:
            if (index := next(self._indices, None)) is not None:
                self._unfiled[index] = None
            return index

    def wait(self, index: int, unfiled: list[Symptom]) -> None:
        """Returns once no earlier program can still file the first of `unfiled`."""

        def is_turn() -> bool:
            earlier = [symptoms for other, symptoms in self._unfiled.items() if other < index]
            return all(symptoms is not None and unfiled[0] not in symptoms for symptoms in earlier)

        with self._changed:
            self._unfiled[index] = unfiled
            self._changed.notify_all()
            self._changed.wait_for(is_turn)

    def release(self, index: int) -> None:
        with self._changed:
            del self._unfiled[index]
            self._changed.notify_all()
