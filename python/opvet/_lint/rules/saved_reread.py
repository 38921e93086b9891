"""`saved_tensors` is read once: a second read raises under non-reentrant checkpointing."""

from collections.abc import Iterator

from opvet._lint.rules.fault import Fault
from opvet._lint.subject import Subject


def check(subject: Subject) -> Iterator[Fault]:
    for first, stack in subject.backward.rereads[:1]:
        how = "a second time" if first else "in a loop"
        message = f"saved_tensors is read {how}, which raises under checkpointing"
        notes = [("first", first)] if first else []
        yield Fault("saved-tensors-reread", "warning", message, stack, notes=notes)
