"""Python's scopes: which statement binds a name, and in which scope a node lies."""

import ast
import bisect
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opvet._lint.source import Source

Definition = ast.FunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SCOPES = {*_DEFINITIONS, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp}


class Binding(NamedTuple):
    statement: ast.stmt | None  # None for a parameter.
    value: ast.AST | None  # An expression, a definition or an import's alias, if it is that plain.
    block: Sequence[ast.stmt]  # The statement and its siblings.


class Scope:
    def __init__(self, source: Source, node: ast.AST, parent: "Scope | None") -> None:
        self.source = source
        self._node = node
        self.parent = parent
        self._children: dict[ast.AST, Scope] = {}

    def child(self, node: ast.AST) -> "Scope":
        if node not in self._children:
            self._children[node] = Scope(self.source, node, self)
        return self._children[node]

    @functools.cached_property
    def node(self) -> ast.AST:
        self.source.complete(self._node)
        return self._node

    @property
    def is_def(self) -> bool:
        return type(self._node) is ast.FunctionDef

    @property
    def text(self) -> str:
        """Of a definition, without its decorators. Unlike `node`, it costs no parse."""
        assert isinstance(self._node, ast.stmt)
        return "\n".join(self.source.lines[self._node.lineno - 1 : self._node.end_lineno])

    def release(self) -> None:
        """Unties it and all within it, so that their trees are freed without the collector."""
        for child in self._children.values():
            child.release()
        vars(self).clear()

    @property
    def name(self) -> str:
        return getattr(self._node, "name", "<lambda>")

    @property
    def is_class(self) -> bool:
        return type(self._node) is ast.ClassDef

    @property
    def is_readable(self) -> bool:
        """It is a function, and parses."""
        return isinstance(self.node, Definition) and self.node not in self.source.broken

    @property
    def decorators(self) -> list[ast.expr]:
        return getattr(self._node, "decorator_list", [])

    @functools.cached_property
    def bindings(self) -> dict[str, list[Binding]]:
        """In the order of the source. Star imports are under "*"."""
        node = self.node
        names = []
        if isinstance(node, Definition | ast.AsyncFunctionDef):
            names = [arg.arg for arg in ast.iter_child_nodes(node.args) if isinstance(arg, ast.arg)]
        elif isinstance(node, Comprehension):
            names = [name for each in node.generators for name in target_names(each.target)]
        found = {name: [Binding(None, None, ())] for name in names}
        if isinstance(body := getattr(node, "body", None), list):
            for name, binding in bindings_in(body):
                found.setdefault(name, []).append(binding)
        return found

    def visible(self) -> Iterator["Scope"]:
        """Where a name is looked up, in order. A class's names are not visible from its methods."""
        yield self
        scope = self.parent
        while scope:
            if not scope.is_class:
                yield scope
            scope = scope.parent

    def is_within(self, other: "Scope") -> bool:
        return self is other or (self.parent is not None and self.parent.is_within(other))

    def is_unbound_in_class(self, use: ast.Name) -> bool:
        """In a class's `forward = staticmethod(forward)`, the second is an outer scope's."""
        return self.is_class and use.lineno <= _last_line(self.bindings[use.id][0])

    def reaching(self, name: str, line: int | None) -> list[Binding]:
        """The bindings that a use can see: on `line` of this scope, or later from an inner one."""
        bindings = self.bindings[name]
        end = len(bindings)
        if end > 1 and line is not None:
            end = bisect.bisect_left(bindings, line, key=_last_line)
        elif not isinstance(self.node, ast.Module | ast.ClassDef):
            return bindings  # A closure may run between any two of them.
        if line is not None and end < len(bindings) and self._is_in_loop(line):
            return bindings  # A later one may come round.
        for start in reversed(range(end)):
            block = bindings[start].block
            encloses = line is not None and block and line <= (block[-1].end_lineno or 0)
            if encloses or block is getattr(self.node, "body", None):
                return bindings[start:end]
        return bindings[:end]

    def _is_in_loop(self, line: int) -> bool:
        block = self.node.body if isinstance(self.node, ast.Module | ast.FunctionDef) else []
        while at := bisect.bisect_right(block, line, key=_first_line):
            around = block[at - 1]
            if isinstance(around, ast.For | ast.While) and line <= (around.end_lineno or 0):
                return True
            block = sorted((s for inner in blocks_of(around) for s in inner), key=_first_line)
        return False

    def nodes_on(self, lines: Sequence[int]) -> Iterator[tuple[ast.AST, "Scope"]]:
        """The nodes that span one of the sorted lines. A whole walk costs as much as a parse."""
        pending = [(self.node, self)] if lines else []
        while pending:
            node, scope = pending.pop()
            yield node, scope
            inner = scope.child(node) if type(node) in _SCOPES else scope
            decorators = getattr(node, "decorator_list", ())
            if type(node) is ast.FunctionDef and _spans(lines, node.lineno, node.end_lineno or 0):
                self.source.complete(node)
            for child in ast.iter_child_nodes(node):
                if last := getattr(child, "end_lineno", None):
                    first = (getattr(child, "decorator_list", None) or [child])[0].lineno
                    if not _spans(lines, first, last):
                        continue
                pending.append((child, scope if child in decorators else inner))


def _spans(lines: Sequence[int], first: int, last: int) -> bool:
    at = bisect.bisect_left(lines, first)
    return at < len(lines) and lines[at] <= last


def _first_line(statement: ast.stmt) -> int:
    return statement.lineno


def _last_line(binding: Binding) -> int:
    statement = binding.statement
    if statement is None:
        return 0
    compound = isinstance(statement, ast.For | ast.With | ast.Try | ast.Match)
    return statement.lineno if compound else statement.end_lineno or 0


def bindings_in(block: Sequence[ast.stmt]) -> Iterator[tuple[str, Binding]]:
    for statement in block:
        if isinstance(statement, _DEFINITIONS):
            yield statement.name, Binding(statement, statement, block)
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                yield alias.asname or alias.name.partition(".")[0], Binding(statement, alias, block)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            for target in targets if statement.value else ():
                value = statement.value if isinstance(target, ast.Name) else None
                for name in target_names(target):
                    yield name, Binding(statement, value, block)
        elif not isinstance(statement, ast.Expr | ast.Return):
            for name in _other_names(statement):
                yield name, Binding(statement, None, block)
            for inner in blocks_of(statement):
                yield from bindings_in(inner)


def _other_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.For | ast.AugAssign):
        return target_names(statement.target)
    if isinstance(statement, ast.With):
        return [name for item in statement.items for name in target_names(item.optional_vars)]
    if isinstance(statement, ast.Global | ast.Nonlocal):
        return statement.names
    if isinstance(statement, ast.Match):
        patterns = (node for case in statement.cases for node in ast.walk(case.pattern))
        return [name for node in patterns if (name := getattr(node, "name", None))]
    return []


def blocks_of(statement: ast.stmt) -> list[list[ast.stmt]]:
    parts = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    fields = ("body", "orelse", "finalbody")
    return [block for part in parts for field in fields if (block := getattr(part, field, None))]


def target_names(target: ast.expr | None) -> list[str]:
    if isinstance(target, ast.Name):
        return [target.id]
    if isinstance(target, ast.Starred):
        return target_names(target.value)
    if isinstance(target, ast.Tuple | ast.List):
        return [name for element in target.elts for name in target_names(element)]
    return []


def last_name(node: ast.AST | None) -> str:
    """`c` of `a.b.c`, and "" for anything that is not a name."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""
