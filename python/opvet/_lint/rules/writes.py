"""The tensors that a method writes, each with the clearest write."""

from typing import NamedTuple

from opvet._lint.flow.facts import cases
from opvet._lint.flow.trace import Stack, Trace
from opvet._lint.flow.values import Unknown
from opvet._lint.source import Site


class Written(NamedTuple):
    stack: Stack
    doubt: str  # What the write depends on, or "".

    @property
    def sites(self) -> Stack:
        """The method's own line comes first, since a kernel may serve others that do no wrong."""
        return self.stack[::-1]

    @property
    def notes(self) -> list[tuple[str, str | Site]]:
        notes: list[tuple[str, str | Site]] = [("write", self.stack[0])] * (len(self.stack) > 1)
        return [*notes, *([("when", self.doubt)] if self.doubt else [])]


def written(trace: Trace) -> dict[Unknown, Written]:
    """By the memory that is written."""
    found: dict[Unknown, Written] = {}
    for write in trace.writes:
        for target, _ in cases(write.target, write.facts):
            if not isinstance(target, Unknown):
                continue
            if write.needs_tensor and not (target.tensor or target.memory.tensor):
                continue
            doubt = "a condition in the kernel holds" if write.guarded else ""
            doubt = (
                "it already has the dtype that it is converted to" if target.converted else doubt
            )
            earlier = found.get(target.memory)
            if earlier is None or (earlier.doubt and not doubt):
                found[target.memory] = Written(write.stack, doubt)
    return found
