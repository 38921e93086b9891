"""Finds the Functions, the custom operators, and the calls of both."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from opvet._lint.modules import Modules
from opvet._lint.resolver import Apply, Expression, Resolver, Symbol
from opvet._lint.scopes import Scope, last_name
from opvet._lint.source import TOO_DEEP, Site, Source

_DEFINERS = {"custom_op", "triton_op"}
_REGISTRARS = {"register_autograd", "register_fake", "impl_abstract"}
# A file is searched if it has one of these words, or a name that has been found to matter.
_SEEDS = {"Function", "InplaceFunction", "apply", *_DEFINERS, *_REGISTRARS}
_METHODS = re.compile(rb"def (?:backward\(|vjp\(|forward\(\s*ctx)")
_WORD_BYTES = bytes(c if c > 127 or chr(c).isalnum() or c == ord("_") else 32 for c in range(256))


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


@dataclass
class Operator:
    """One that is defined elsewhere, such as in C++, has only its registrations."""

    name: str
    definition: Call | None = None
    function: Scope | None = None
    autograd: Call | None = None
    backward: Scope | None = None
    fakes: list[Scope] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)


class Index:
    def __init__(self, modules: Modules, resolver: Resolver) -> None:
        self._modules = modules
        self._resolver = resolver
        self.functions: dict[Scope, list[Call]] = {}
        self.operators: list[Operator] = []
        self._operators: dict[Symbol, Operator] = {}  # By every symbol that stands for one.
        self._calls: list[Call] = []
        self._registrations: list[tuple[Call, Symbol]] = []  # With what each is applied to.
        self._seen: set[ast.AST] = set()
        self._names: set[str] = set()
        self._search()
        for call, decorated in self._registrations:
            self._register(call, decorated)
        for call in self._calls:
            if operator := self._operator(resolver.resolve(call.node.func, call.scope)):
                operator.calls.append(call)

    def _search(self) -> None:
        """Each round finds new names, such as aliases, and the next looks where they occur."""
        words = {s: set(s.data.translate(_WORD_BYTES).split()) for s in self._modules.linted}
        names, known = set(_SEEDS), set(_SEEDS)
        forced = {source for source in words if _METHODS.search(source.data)}
        while names:
            encoded = {name.encode() for name in names}
            for source, present in words.items():
                hits = [word.decode() for word in present & encoded]
                if hits or source in forced:
                    self._search_file(source, hits + ["class"] * (source in forced))
            names = self._names - known
            known |= names
            forced = set()

    def _search_file(self, source: Source, words: list[str]) -> None:
        try:
            lines = list(_lines_with(source.text, words))
            for node, scope in self._modules.scope(source).nodes_on(lines):
                if isinstance(node, ast.alias):
                    if node.asname and node.name in words:
                        self._names.add(node.asname)
                elif node not in self._seen:
                    self._visit(node, scope, words)
        except RecursionError:
            source.problem = 1, TOO_DEEP

    def _visit(self, node: ast.AST, scope: Scope, words: list[str]) -> None:
        if isinstance(node, ast.ClassDef):
            if self._resolver.is_function_class(scope.child(node)):
                self._add_function(scope.child(node))
        elif isinstance(node, ast.FunctionDef):
            for decorator in node.decorator_list:
                self._visit_library_call(_as_call(decorator), scope, scope.child(node))
                self._seen.add(decorator)
            self._seen.add(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            value = node.value
            while isinstance(value, ast.Call) or last_name(value) == "default":
                value = value.func if isinstance(value, ast.Call) else value.value  # type: ignore[union-attr]
            is_alias = not isinstance(node.value, ast.Call) or last_name(value) in _DEFINERS
            if is_alias and last_name(value) in words:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                self._names.update(t.id for t in targets if isinstance(t, ast.Name))
        elif isinstance(node, ast.Call):
            self._visit_call(node, scope, words)

    def _visit_call(self, node: ast.Call, scope: Scope, words: list[str]) -> None:
        func = node.func
        if isinstance(func, ast.Call) and len(node.args) == 1:  # A decorator, applied by hand.
            if last_name(func.func) in words:
                target = self._resolver.resolve(node.args[0], scope)
                self._visit_library_call(func, scope, target, Expression(node, scope))
                self._seen.update([node, func])
            return
        if isinstance(func, ast.Attribute) and func.attr == "default":
            func = func.value
        if last_name(func) not in words:
            return
        self._seen.add(node)
        if not self._visit_library_call(node, scope, None, Expression(node, scope)):
            symbol = self._resolver.resolve(node.func, scope)
            if isinstance(symbol, Apply):
                self._add_function(symbol.owner).append(Call(node, scope))
            elif symbol:
                self._calls.append(Call(node, scope))

    def _add_function(self, cls: Scope) -> list[Call]:
        self._names.add(cls.name)
        return self.functions.setdefault(cls, [])

    def _visit_library_call(
        self, node: ast.Call, scope: Scope, decorated: Symbol, result: Symbol = None
    ) -> bool:
        call = Call(node, scope)
        if last_name(node.func) in _REGISTRARS:
            self._registrations.append((call, decorated))
            return True
        if call.argument(None, "mutates_args") is None:
            return False
        definer = self._resolver.resolve(node.func, scope)
        if not _is_in_torch(definer) or str(definer).rpartition(".")[2] not in _DEFINERS:
            return False
        function = decorated or self._resolver.resolve(call.argument(1, "fn"), scope)
        if not _is_function(function):
            return False
        assert isinstance(function, Scope)
        name = self._resolver.literal(call.argument(0, "name"), scope)
        operator = Operator(name if isinstance(name, str) else function.name, call, function)
        self.operators.append(operator)
        self._operators[result or function] = self._operators[_ops_path(operator.name)] = operator
        self._names.update([function.name, operator.name.rpartition(":")[2]])
        return True

    def _operator(self, symbol: Symbol) -> Operator | None:
        key = symbol.removesuffix(".default") if isinstance(symbol, str) else symbol
        return self._operators.get(key)

    def _register(self, call: Call, decorated: Symbol) -> None:
        resolve, func = self._resolver.resolve, call.node.func
        is_free = _is_in_torch(resolve(func, call.scope))
        subject = call.argument(0, "op") if is_free else getattr(func, "value", None)
        name = self._resolver.literal(subject, call.scope)
        symbol = _ops_path(name) if isinstance(name, str) else resolve(subject, call.scope)
        operator = self._operator(symbol)
        if last_name(func) != "register_autograd":
            fake = decorated or resolve(
                call.argument(is_free, "func" if is_free else "fn"), call.scope
            )
            if operator and isinstance(fake, Scope) and _is_function(fake):
                operator.fakes.append(fake)
            return
        if operator is None or operator.autograd:
            if not is_free and operator is None:
                return  # Some other object's method of that name.
            shown = name if isinstance(name, str) else last_name(subject) or "an operator"
            operator = Operator(shown)
            self.operators.append(operator)
        backward = decorated or resolve(call.argument(is_free, "backward"), call.scope)
        operator.autograd = call
        if isinstance(backward, Scope) and _is_function(backward):
            operator.backward = backward


def _lines_with(text: str, words: Iterable[str]) -> Iterator[int]:
    line, counted = 1, 0
    for match in re.finditer("|".join(map(re.escape, words)), text):
        line += text.count("\n", counted, match.start())
        counted = match.start()
        yield line


def _as_call(decorator: ast.expr) -> ast.Call:
    if isinstance(decorator, ast.Call):
        return decorator
    return ast.copy_location(ast.Call(decorator, [], []), decorator)


def _is_in_torch(symbol: Symbol) -> bool:
    return isinstance(symbol, str) and symbol.startswith(("torch.library.", "torch._library."))


def _is_function(symbol: Symbol) -> bool:
    return isinstance(symbol, Scope) and not isinstance(symbol.node, ast.ClassDef)


def _ops_path(name: str) -> str:
    return "torch.ops." + name.replace("::", ".")
