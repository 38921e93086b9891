"""The classes of a program: who holds whom, and what each constructor makes.

An attribute exists only once a forward refers to it, so a shrunk program has nothing to spare.
"""

import itertools
from dataclasses import dataclass, field

from opvet._fuzz.program import Module, Operand, Operator, Program

SIDE = 4  # Tensors are SIDE x SIDE. Under dynamic sizes inputs vary in rows, and state has one.

_ATTRIBUTES: dict[Operand, tuple[str, str]] = {
    "buffer": ("buf", 'self.register_buffer("buf", {})'),
    "cache": ("cache", 'self.register_buffer("cache", {}, persistent=False)'),
    "constant": ("const", "self.const = {}"),
    "parameter": ("weight", "self.weight = {}"),
}


@dataclass(frozen=True)
class Reference:
    """A module as one of its ancestors, or the module itself, spells it."""

    expression: str = "self"
    path: tuple[str, ...] = ()

    def child(self, spelling: str, *names: str) -> "Reference":
        return Reference(self.expression + spelling, self.path + names)


@dataclass(eq=False)
class Class:
    module: Module
    place: int  # Among the program's modules.
    parent: "Class | None"
    number: int | None = None  # Given at its first use.
    descendants: list["Class"] = field(default_factory=list)
    state: list[Operand] = field(default_factory=list)
    named_twice: bool = False
    shortcuts: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"M{self.number}" if self.parent else "Model"


class Classes:
    def __init__(self, program: Program, operator: Operator | None) -> None:
        self.program, self.operator = program, operator
        self.features: set[str] = set()
        self.dynamic = self.has("dynamic") and (operator is None or operator.any_rows)
        self._numbers = itertools.count(1)
        present = [(place, module) for place, module in enumerate(program.modules) if module]
        place, module = present[0] if present else (0, Module())
        self.all = [Class(module, place, None, number=0)]
        for place, module in present[1:]:
            wanted = place - 1 - (module.parent % place if self.has("trees") else 0)
            earlier = [each for each in self.all if each.place <= wanted]
            new = Class(module, place, earlier[-1] if earlier else self.all[0])
            self.all.append(new)
            for ancestor in _line(self.all[0], new)[:-1]:
                ancestor.descendants.append(new)

    def has(self, family: str) -> bool:
        return family in self.program.families

    def choose(self, start: Class, target: int, itself: bool) -> Class | None:
        """A descendant of `start`. If the one meant was deleted, the next takes its place."""
        first = start.place + (not itself)
        wanted = first + target % max(1, len(self.program.modules) - first)
        members = [start] * itself + start.descendants
        later = [each for each in members if each.place >= wanted]
        return next(iter(later or members), None)

    def reference(self, start: Class, end: Class, route: int = 0) -> Reference:
        """Route 1 takes the second name of `end`, and route 2 a shortcut from `start`."""
        reference = Reference()
        line = _line(start, end)[1:]
        for step in line:
            step.number = step.number or next(self._numbers)
            second = step is end and route == 1 and self.has("sharing")
            step.named_twice |= second
            name, key = f"m{step.number}", "ab"[second]
            match step.module.holder if self.has("trees") else "attribute":
                case "attribute":
                    name += "b" * second
                    reference = reference.child(f".{name}", name)
                case "list":
                    reference = reference.child(f".{name}[{second:d}]", name, f"{second:d}")
                case "dict":
                    reference = reference.child(f'.{name}["{key}"]', name, key)
        if route == 2 and len(line) > 1 and self.has("sharing"):
            name = f"same{end.number}"
            start.shortcuts[name] = reference.expression
            self.features.add("shared-module")
            return Reference().child(f".{name}", name)
        return reference

    def attribute(self, start: Class, owner: Class, kind: Operand, route: int = 0) -> str:
        if kind not in owner.state:
            owner.state.append(kind)
            if self._is_tied(owner):
                self.attribute(owner, owner.descendants[0], kind)
        self.features.add("non-persistent" if kind == "cache" else kind)
        return f"{self.reference(start, owner, route).expression}.{_ATTRIBUTES[kind][0]}"

    def used(self) -> list[Class]:
        """In the order of their definitions."""
        return [each for each in reversed(self.all) if each.number is not None]

    def constructor(self, owner: Class) -> list[str]:
        lines = []
        for child in owner.descendants:
            if child.parent is owner and child.number is not None:
                lines += self._holding(child)
        lines += [f"self.{name} = {other}" for name, other in owner.shortcuts.items()]
        fresh = f"torch.rand({1 if self.dynamic else SIDE}, {SIDE})"
        for kind in owner.state:
            if self._is_tied(owner):
                self.features.add("tied")
                value = self.attribute(owner, owner.descendants[0], kind)
            else:
                value = f"nn.Parameter({fresh})" if kind == "parameter" else fresh
            lines.append(_ATTRIBUTES[kind][1].format(value))
        if self.has("sharing") and owner.module.quirk == "unused":
            self.features.add("unused-state")
            lines.append(f'self.register_buffer("unused", {fresh})')
        return lines

    def _is_tied(self, owner: Class) -> bool:
        return self.has("sharing") and owner.module.quirk == "tied" and bool(owner.descendants)

    def _holding(self, child: Class) -> list[str]:
        own, new = f"self.m{child.number}", f"{child.name}()"
        shared = child.named_twice and child.module.second == "shared"
        if child.named_twice:
            self.features.add("shared-module" if shared else "twin-module")
        holder = child.module.holder if self.has("trees") else "attribute"
        if holder == "attribute":
            second = f"{own}b = {own if shared else new}"
            return [f"{own} = {new}", second] if child.named_twice else [f"{own} = {new}"]
        self.features.add("container")
        if holder == "list":
            separate = f"[{new}, {new}]" if child.named_twice else f"[{new}]"
            members = f"[{new}] * 2" if shared else separate
            return [f"{own} = nn.ModuleList({members})"]
        second = f'{own}["b"] = ' + (f'{own}["a"]' if shared else new)
        return [f'{own} = nn.ModuleDict({{"a": {new}}})'] + [second] * child.named_twice


def _line(start: Class, end: Class) -> list[Class]:
    """From an ancestor down to its descendant, both included."""
    line = [end]
    while line[0] is not start and line[0].parent:
        line.insert(0, line[0].parent)
    return line
