"""Finds the Functions, the custom operators, and the calls of both."""

import ast
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from opvet._lint import call_sites
from opvet._lint.call_sites import Call
from opvet._lint.modules import Modules
from opvet._lint.resolver import Apply, Expression, Resolver, Symbol
from opvet._lint.scopes import Scope, last_name
from opvet._lint.source import TOO_DEEP, Source
from opvet._lint.vocabulary import Vocabulary, lines_with

_DEFINERS = {"custom_op", "triton_op"}
_REGISTRARS = {"register_autograd", "register_fake", "impl_abstract", "register_kernel"}
# A file is searched if it has one of these words, or a name that has been found to matter.
_SEEDS = {"Function", "InplaceFunction", "apply", *_DEFINERS, *_REGISTRARS}
_METHODS = re.compile(rb"def (?:backward\(|vjp\(|forward\(\s*ctx)")
_TORCH_MODULES = ("torch.autograd.", "torch.library.", "torch._library.", "torch.ops.")


@dataclass
class Operator:
    """One that is defined elsewhere, such as in C++, has only its registrations."""

    name: str
    definition: Call | None = None
    function: Scope | None = None
    autograd: Call | None = None
    backward: Scope | None = None
    fakes: list[Scope] = field(default_factory=list)
    kernels: list[Scope] = field(default_factory=list)  # For one kind of device each.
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
        self._names: set[tuple[str, Source]] = set()  # With the file that binds each.
        self._local_names: set[str] = set()
        self._own_calls: list[tuple[Scope, Call]] = []
        self._expected_errors: set[tuple[Source, int]] = set()  # Lines.
        self._search()
        self.bases = {base for cls in self.functions for base in resolver.lineage(cls)[1:]}
        for cls, call in self._own_calls:
            if cls in self.functions and cls not in self.bases:  # Else `cls` may be a subclass.
                self.functions[cls].append(call)
        for call, decorated in self._registrations:
            with _within_depth(call.scope.source):
                self._register(call, decorated)
        for call in self._calls:
            if operator := self._operator(resolver.resolve(call.node.func, call.scope)):
                operator.calls.append(call)

    def _search(self) -> None:
        """Each round finds new names, such as aliases, and the next looks where they occur."""
        for source in self._modules.linted:
            seeds = {seed for seed in _SEEDS if seed.encode() in source.data}
            self._search_file(source, seeds | {"class"} if _METHODS.search(source.data) else seeds)
        vocabulary = Vocabulary(self._modules.linted)
        known: set[tuple[str, Source]] = set()
        while names := self._names - known:
            known |= names
            for source, words in vocabulary.users(names):
                self._search_file(source, words)

    def _search_file(self, source: Source, words: set[str]) -> None:
        """The names of variables inside functions are looked for in this file alone."""
        known = set(words)
        while words:
            self._local_names = set()
            with _within_depth(source):
                if lines := lines_with(source.text, words):
                    for node, scope in self._modules.scope(source).nodes_on(lines):
                        if node not in self._seen:
                            self._visit(node, scope, words)
            words = self._local_names - known
            known |= words

    def _visit(self, node: ast.AST, scope: Scope, words: set[str]) -> None:
        if isinstance(node, ast.ClassDef):
            if self._resolver.is_function_class(scope.child(node)):
                self._add_function(scope.child(node))
        elif isinstance(node, ast.FunctionDef):
            for decorator in node.decorator_list:
                self._visit_library_call(_as_call(decorator), scope, scope.child(node))
                self._seen.add(decorator)
            self._seen.add(node)
        elif isinstance(node, ast.alias):
            if node.asname and node.name in words:
                self._add_name(node.asname, scope)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            if self._is_alias(node.value, scope, words):
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    if isinstance(target, ast.Name):
                        self._add_name(target.id, scope)
                    elif isinstance(symbol := self._resolver.resolve(node.value, scope), Apply):
                        self._seen.add(node)
                        calls = call_sites.through_attribute(target, scope)
                        self._add_function(symbol.owner).extend(calls)
        elif isinstance(node, ast.Call):
            self._visit_call(node, scope, words)
        elif isinstance(node, ast.With) and call_sites.expects_error(node):
            lines = range(node.lineno, (node.end_lineno or 0) + 1)
            self._expected_errors.update((scope.source, line) for line in lines)

    def _add_name(self, name: str, scope: Scope) -> None:
        if scope.parent is None or scope.is_class:
            self._names.add((name, scope.source))
        else:
            self._local_names.add(name)

    def _is_alias(self, value: ast.expr | None, scope: Scope, words: set[str]) -> bool:
        """Whether the value is an operator, or another name for something that is looked for."""
        if isinstance(value, ast.Call) and last_name(value.func) == "staticmethod" and value.args:
            value = value.args[0]
        if isinstance(value, ast.Call):
            definer = value.func.func if isinstance(value.func, ast.Call) else value.func
            return last_name(definer) in _DEFINERS
        if _called_name(value) not in words:
            return False
        symbol = self._resolver.resolve(value, scope)
        is_torch = isinstance(symbol, str) and symbol.startswith(_TORCH_MODULES)
        return is_torch or isinstance(symbol, Apply) or bool(self._operator(symbol))

    def _visit_call(self, node: ast.Call, scope: Scope, words: set[str]) -> None:
        func = node.func
        if isinstance(func, ast.Call) and len(node.args) == 1:  # A decorator, applied by hand.
            if last_name(func.func) in words:
                target = self._resolver.resolve(node.args[0], scope)
                self._visit_library_call(func, scope, target, Expression(node, scope))
                self._seen.update([node, func])
            return
        if _called_name(func) not in words:
            return
        self._seen.add(node)
        if self._visit_library_call(node, scope, None, Expression(node, scope)):
            return
        if (scope.source, node.lineno) in self._expected_errors:
            return
        symbol = self._resolver.resolve(func, scope)
        if isinstance(symbol, Apply):
            self._add_function(symbol.owner).append(call_sites.spelt_out(node, scope))
        elif symbol:
            self._calls.append(call_sites.spelt_out(node, scope))
        elif cls := call_sites.own_class(node, scope):
            self._own_calls.append((cls, call_sites.spelt_out(node, scope)))

    def _add_function(self, cls: Scope) -> list[Call]:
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
        self._add_name(function.name, scope)
        self._names.add((operator.name.rpartition(":")[2], scope.source))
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
            is_kernel = last_name(func) == "register_kernel"
            given = call.argument(is_free + is_kernel, "func" if is_free else "fn")
            function = decorated or resolve(given, call.scope)
            if operator and isinstance(function, Scope) and function.is_readable:
                (operator.kernels if is_kernel else operator.fakes).append(function)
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


@contextlib.contextmanager
def _within_depth(source: Source) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        source.problem = 1, TOO_DEEP


def _called_name(func: ast.expr | None) -> str:
    is_overload = isinstance(func, ast.Attribute) and func.attr == "default"
    return last_name(func.value if is_overload else func)  # type: ignore[union-attr]


def _as_call(decorator: ast.expr) -> ast.Call:
    if isinstance(decorator, ast.Call):
        return decorator
    return ast.copy_location(ast.Call(decorator, [], []), decorator)


def _is_in_torch(symbol: Symbol) -> bool:
    return isinstance(symbol, str) and symbol.startswith(("torch.library.", "torch._library."))


def _is_function(symbol: Symbol) -> bool:
    return isinstance(symbol, Scope) and not symbol.is_class


def _ops_path(name: str) -> str:
    return "torch.ops." + name.replace("::", ".")
