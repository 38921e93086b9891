"""Collects the records of the operator observer and the Function hooks, in one order."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from opvet import _native
from opvet._hooks import functions
from opvet._hooks.records import Call, Effects
from opvet._hooks.sources import operator_location


@dataclass
class Recording:
    """Calls in the order of their return, so an inner call comes before the one that made it.

    PyTorch's own operators appear only where they write or alias.
    """

    calls: list[Call] = field(default_factory=list)
    blind_spots: list[str] = field(default_factory=list)  # Why some calls may be missing.


@contextlib.contextmanager
def recording() -> Iterator[Recording]:
    native = _native.load()
    found = Recording()
    if not native.observer_sees_this_thread():
        found.blind_spots.append("RecordFunction is switched off, so no operator call can be seen")
    recorder = native.Recorder()

    def collect_operators() -> None:
        found.calls.extend(map(_operator_call, recorder.take_records()))
        found.blind_spots.extend(recorder.take_failures())

    def on_function(call: Call) -> None:
        collect_operators()
        found.calls.append(call)

    with contextlib.closing(recorder), functions.listening(on_function):
        try:
            yield found
        finally:
            collect_operators()


def _operator_call(record: Any) -> Call:
    op = record.op
    effects = Effects.of(record.effects, op.argument_name, op.result_name)
    location = None if op.builtin else operator_location(op.name, op.registration)
    return Call("operator", op.name, op.builtin, location, effects, schema=op.schema)
