"""What a name refers to, through assignments, imports, re-exports and inheritance."""

import ast
import builtins
import functools
import itertools
from dataclasses import dataclass
from typing import Any

from opvet._lint import literals
from opvet._lint.literals import NOT_LITERAL
from opvet._lint.modules import LIBRARIES, Modules
from opvet._lint.scopes import Binding, Scope, last_name

_FUNCTION_BASES = {
    "torch.autograd.Function",
    "torch.autograd.function.Function",
    "torch.autograd.function.InplaceFunction",
}
_APPLIES = {f"{base}.apply" for base in _FUNCTION_BASES}
# Bases that add no forward, backward or apply.
_EMPTY_BASES = {"builtins.object", "abc.ABC", "typing.Generic"}


@dataclass(frozen=True)
class Module:
    path: str


@dataclass(frozen=True)
class Apply:
    """`Fn.apply` of an autograd.Function."""

    owner: Scope


@dataclass(frozen=True)
class Expression:
    """The value of an assignment that is not just another name."""

    node: ast.expr
    scope: Scope


# A str is the dotted name of something in torch, Triton or the standard library. A Scope is a class
# or a function. None is anything unknown or ambiguous.
Symbol = str | Scope | Module | Apply | Expression | None


class Resolver:
    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self._bound: dict[tuple[ast.AST, str], Symbol] = {}
        self._exported: dict[tuple[str, str], Symbol] = {}
        self._lineages: dict[Scope, list[Symbol]] = {}
        self._literals: dict[Expression, Any] = {}

    def resolve(self, node: ast.AST | None, scope: Scope) -> Symbol:
        if isinstance(node, ast.Name):
            return self._lookup(node, scope)
        if isinstance(node, ast.Attribute):
            return self.attribute(self.resolve(node.value, scope), node.attr)
        if isinstance(node, ast.Lambda):
            return scope.child(node)
        if isinstance(node, ast.Call) and last_name(node.func) == "staticmethod" and node.args:
            return self.resolve(node.args[0], scope)
        return Expression(node, scope) if isinstance(node, ast.expr) else None

    def outer(self, name: str, function: Scope) -> Symbol:
        """What a name means in a function that does not bind it. The function is not parsed."""
        scope = next(itertools.islice(function.visible(), 1, None))
        return self._lookup(ast.Name(name, lineno=None), scope)  # type: ignore[arg-type]

    def literal(self, node: ast.AST | None, scope: Scope) -> Any:
        """The value of a literal or of a name for one, else NOT_LITERAL."""
        symbol = self.resolve(node, scope)
        if not isinstance(symbol, Expression):
            return NOT_LITERAL
        if symbol not in self._literals:
            self._literals[symbol] = NOT_LITERAL  # In case of a cycle.
            value_of = functools.partial(self.literal, scope=symbol.scope)
            self._literals[symbol] = literals.evaluate(symbol.node, value_of)
        return self._literals[symbol]

    def attribute(self, base: Symbol, name: str) -> Symbol:
        if isinstance(base, str):
            return f"{base}.{name}"
        if isinstance(base, Module):
            return self._export(base.path, name)
        if isinstance(base, Scope) and base.is_class:
            member = self.member(self.lineage(base), name)
            return Apply(base) if member in _APPLIES else member
        if isinstance(base, Expression) and name == "apply" and isinstance(base.node, ast.Call):
            member = self.attribute(self.resolve(base.node.func, base.scope), name)
            return member if isinstance(member, Apply) else None  # `Fn().apply` still works.
        return None

    def member(self, lineage: list[Symbol], name: str) -> Symbol:
        """A class's attribute. It is a str if it is autograd.Function's own, or nowhere."""
        for base in lineage:
            if isinstance(base, Scope):
                if name in base.bindings:
                    return self._choose(base, name, None)
            elif base not in _EMPTY_BASES:
                return f"{base}.{name}" if base in _FUNCTION_BASES else None
        return None

    def is_function_class(self, scope: Scope) -> bool:
        return not _FUNCTION_BASES.isdisjoint(self.lineage(scope))

    def lineage(self, cls: Scope) -> list[Symbol]:
        """The method resolution order, with None for a base that cannot be found."""
        if cls not in self._lineages:
            assert isinstance(cls.node, ast.ClassDef) and cls.parent
            self._lineages[cls] = [cls, None]  # In case it inherits from itself.
            order: list[Symbol] = [cls]
            for node in cls.node.bases:
                base = self.resolve(node.value if type(node) is ast.Subscript else node, cls.parent)
                if isinstance(base, Scope) and base.is_class:
                    order += self.lineage(base)
                else:
                    order.append(base if isinstance(base, str) else None)
            # A shared base comes after all that derive from it.
            last = {base: i for i, base in enumerate(order)}
            self._lineages[cls] = [b for i, b in enumerate(order) if b is None or last[b] == i]
        return self._lineages[cls]

    def _lookup(self, node: ast.Name, start: Scope) -> Symbol:
        for scope in start.visible():
            if node.id in scope.bindings and not scope.is_unbound_in_class(node):
                return self._choose(scope, node.id, node.lineno if scope is start else None)
        if hasattr(builtins, node.id):
            return f"builtins.{node.id}"
        return self._starred(scope, node.id)

    def _choose(self, scope: Scope, name: str, line: int | None) -> Symbol:
        bindings = scope.reaching(name, line)
        if len(bindings) > 1:  # `except ImportError: name = None` leaves one thing to call.
            bindings = [b for b in bindings if not _is_none(b.value)]
        symbols = {self._of_binding(binding, name, scope) for binding in bindings}
        symbol = symbols.pop() if len(symbols) == 1 else None
        if isinstance(symbol, Expression | Apply) and _is_reassigned(scope, name):
            return None
        return symbol

    def _of_binding(self, binding: Binding, name: str, scope: Scope) -> Symbol:
        value = binding.value
        if value is None:
            return None
        key = value, name
        if key not in self._bound:
            self._bound[key] = None  # In case of a cycle.
            if isinstance(value, ast.alias):
                self._bound[key] = self._imported(binding.statement, value, scope)
            elif isinstance(value, ast.FunctionDef | ast.ClassDef):
                self._bound[key] = scope.child(value)
            else:
                self._bound[key] = self.resolve(value, scope)
        return self._bound[key]

    def _imported(self, statement: ast.stmt | None, alias: ast.alias, scope: Scope) -> Symbol:
        if not isinstance(statement, ast.ImportFrom):
            return self._module(scope, alias.name if alias.asname else alias.name.split(".")[0])
        module = self._module(scope, statement.module or "", statement.level)
        if isinstance(module, Module) and self._modules.load(module.path) is scope:
            return self._submodule(module.path, alias.name)  # `from . import x` in __init__.py.
        return self.attribute(module, alias.name)

    def _module(self, scope: Scope, name: str, level: int = 0) -> Symbol:
        if not level and name.partition(".")[0] in LIBRARIES:
            return name
        path = self._modules.find(scope.source, name, level)
        return Module(path) if path else None

    def _submodule(self, package: str, name: str) -> Symbol:
        path = f"{package}/{name}"
        return Module(path) if self._modules.exists(path) else None

    def _export(self, module: str, name: str) -> Symbol:
        key = module, name
        if key not in self._exported:
            self._exported[key] = None  # In case of a cycle.
            scope = self._modules.load(module)
            if scope and name in scope.bindings:
                symbol = self._choose(scope, name, None)
            else:
                symbol = self._submodule(module, name) or (scope and self._starred(scope, name))
            self._exported[key] = symbol
        return self._exported[key]

    def _starred(self, scope: Scope, name: str) -> Symbol:
        for binding in reversed(scope.bindings.get("*", [])):
            assert isinstance(binding.statement, ast.ImportFrom)
            module = self._module(scope, binding.statement.module or "", binding.statement.level)
            if isinstance(module, Module):
                if self._is_public(module, name) and (symbol := self._export(module.path, name)):
                    return symbol
            elif f"{module}.{name}" in _FUNCTION_BASES:
                return f"{module}.{name}"
        return None

    def _is_public(self, module: Module, name: str) -> bool:
        listed = self._export(module.path, "__all__")
        names = self.literal(listed.node, listed.scope) if type(listed) is Expression else None
        return name in names if isinstance(names, list | tuple) else not name.startswith("_")


def _is_none(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _is_reassigned(scope: Scope, name: str) -> bool:
    """Whether another scope may assign the variable."""
    if scope.is_class:
        return name in scope.source.assigned_attributes
    return name in scope.source.rebound
