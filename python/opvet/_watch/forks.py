"""Collects what forked children, such as a DataLoader's workers, have seen."""

import io
import os
import pickle
import tempfile
import uuid

from opvet._watch.totals import Totals


class ChildTotals:
    """A nameless file that children inherit and append to. Each child's last entry counts."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 - See close.
        self._sender = uuid.uuid4()

    def become_child(self) -> None:
        self._sender = uuid.uuid4()  # Process ids come round again.

    def post(self, totals: Totals) -> None:
        self._file.write(pickle.dumps((self._sender, totals)))  # One write, so entries do not mix.

    def collect(self) -> list[Totals]:
        """What other processes have posted."""
        descriptor = self._file.fileno()
        content = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        entries, last = io.BytesIO(content), {}
        while entries.tell() < len(content):
            try:
                sender, totals = pickle.load(entries)
            except (EOFError, pickle.UnpicklingError):  # It is still being written.
                break
            last[sender] = totals
        return [totals for sender, totals in last.items() if sender != self._sender]

    def close(self) -> None:
        self._file.close()
