"""A call in the source, and the ways to reach `apply` that a name alone does not show."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from opvet._lint.decorators import names_of
from opvet._lint.scopes import Scope, last_name
from opvet._lint.source import Site

_EXPECTS_ERROR = re.compile(r"raises|assert_?[Rr]aises\w*")


@dataclass(frozen=True)
class Call:
    node: ast.Call
    scope: Scope

    @property
    def site(self) -> Site:
        return Site(self.scope.source, self.node)

    def argument(self, position: int | None, name: str) -> ast.expr | None:
        if position is not None and position < len(self.node.args):
            return self.node.args[position]
        return next((k.value for k in self.node.keywords if k.arg == name), None)


def spelt_out(node: ast.Call, scope: Scope) -> Call:
    """The call, with the items of each starred tuple that its function writes out once."""
    args: list[ast.expr] = []
    for arg in node.args:
        value: ast.AST | None = arg.value if type(arg) is ast.Starred else None
        if type(value) is ast.Name and value.id not in scope.source.rebound:
            bindings = scope.bindings.get(value.id, [])
            value = bindings[0].value if len(bindings) == 1 else None
        args += value.elts if type(value) is ast.Tuple else [arg]
    if args != node.args:
        node = ast.copy_location(ast.Call(node.func, args, node.keywords), node)
    return Call(node, scope)


def expects_error(node: ast.With) -> bool:
    """A test's `with pytest.raises(...)`, whose calls are wrong on purpose."""
    managers = (item.context_expr for item in node.items)
    return any(
        type(m) is ast.Call and _EXPECTS_ERROR.fullmatch(last_name(m.func)) for m in managers
    )


def own_class(node: ast.Call, method: Scope) -> Scope | None:
    """The class whose class method has this `cls.apply(...)` or `super().apply(...)`."""
    cls = method.parent
    if not (cls and cls.is_class and "classmethod" in names_of(method)):
        return None
    if type(node.func) is not ast.Attribute or node.func.attr != "apply":
        return None
    owner = node.func.value
    if type(owner) is ast.Call:
        return cls if last_name(owner.func) == "super" and method.name == "apply" else None
    is_class = (
        type(owner) is ast.Name and owner.id == "cls" and len(method.bindings.get("cls", ())) == 1
    )
    return cls if is_class and "apply" not in cls.bindings else None


def through_attribute(target: ast.expr, method: Scope) -> Iterator[Call]:
    """The calls of `self.name` in the class that has `target` as its only assignment to it."""
    cls = method.parent
    if not (cls and cls.is_class and type(target) is ast.Attribute and _is_of_self(target)):
        return
    if cls.source.assigned_attributes[target.attr] != 1:
        return
    assert isinstance(cls.node, ast.ClassDef)
    lines = range(cls.node.lineno, (cls.node.end_lineno or 0) + 1)
    for node, scope in cls.nodes_on([n for n in lines if target.attr in cls.source.lines[n - 1]]):
        if (
            type(node) is ast.Call
            and _is_of_self(node.func)
            and last_name(node.func) == target.attr
        ):
            yield spelt_out(node, scope)


def _is_of_self(node: ast.expr) -> bool:
    return type(node) is ast.Attribute and type(node.value) is ast.Name and node.value.id == "self"
