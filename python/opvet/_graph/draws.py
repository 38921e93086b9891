"""Keeps in the graph what a function does to its random generators between operators.

Checkpointing rewinds the generator to draw the same dropout mask again. The dispatcher does not see
that, but it shows as a state that is not the one that the last random operator left.
"""

from collections.abc import Iterable

import torch
from torch import fx

from opvet import _torch_private
from opvet._graph.tape import Tape


def key_of(generator: torch.Generator) -> int:
    """An operator gets a new Python object for the same generator each time."""
    return int(_torch_private.attribute(generator, "_cdata"))


class Draws:
    """No dispatch mode may be active while it is used."""

    def __init__(self, tape: Tape, lasting: Iterable[torch.Generator], *, pretend: bool) -> None:
        """`pretend`: the operators are fake and draw nothing, so each is followed by a draw."""
        self._tape, self._pretend = tape, pretend
        self._defaults = [torch.default_generator, *torch.cuda.default_generators]
        self._marks: dict[tuple[int, bytes], fx.Node] = {}
        self._present: dict[int, bytes] = {}
        for generator in self._with_defaults(lasting):
            tape.surroundings.meet_generator(key_of(generator), generator, lasting=True)
            _advance(generator)  # Off any state that the function might set by seeding.
            self._mark(generator)

    def before(self, generators: Iterable[torch.Generator] = ()) -> None:
        for generator in self._with_defaults(generators):
            key, state = key_of(generator), generator.get_state()
            self._tape.surroundings.meet_generator(key, generator, lasting=False)
            if (content := bytes(state.tolist())) != self._present.get(key):
                source = self._marks.get((key, content)) or self._tape.emit(state.clone)
                self._tape.emit(generator.set_state, source)
                self._present[key] = content

    def after(self, generators: Iterable[torch.Generator] = ()) -> None:
        for generator in self._with_defaults(generators):
            if self._pretend:
                _advance(generator)
            self._mark(generator)

    def _with_defaults(self, generators: Iterable[torch.Generator]) -> Iterable[torch.Generator]:
        return {key_of(g): g for g in [*self._defaults, *generators]}.values()

    def _mark(self, generator: torch.Generator) -> None:
        key, content = key_of(generator), bytes(generator.get_state().tolist())
        self._present[key] = content
        self._marks[key, content] = self._tape.emit(generator.get_state)


def _advance(generator: torch.Generator) -> None:
    torch.rand(1, generator=generator, device=generator.device)
