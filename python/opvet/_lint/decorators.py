"""Whether a decorated function is still called, and still returns, as its source says."""

import ast
import re

from opvet._lint.resolver import Expression, Resolver
from opvet._lint.scopes import Scope, last_name

# By the last name alone, because libraries pick these by the version of torch, or stub them.
_KNOWN = re.compile(
    r"staticmethod|classmethod|abstractmethod|once_differentiable|\w*custom_[fb]wd|custom_op"
    r"|triton_op|register_(kernel|autograd)|no_type_check|override|final|allow_in_graph"
)
_KNOWN_PREFIXES = (
    "functools.cache",
    "functools.lru_cache",
    "functools.wraps",
    "torch._dynamo.disable",
    "torch.amp.",
    "torch.autocast",
    "torch.compile",
    "torch.cuda.amp.",
    "torch.enable_grad",
    "torch.jit.",
    "torch.no_grad",
    "torch.profiler.",
)


def names_of(definition: Scope) -> list[str]:
    return [last_name(_callee(node)) for node in definition.decorators]


class Decorators:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._verdicts: dict[Scope, bool] = {}
        self._opaque: dict[Scope, str | None] = {}
        self._variadic: set[Scope] = set()

    def opaque(self, definition: Scope) -> str | None:
        """The name of a decorator that may change the arguments or the result, if there is one."""
        if definition not in self._opaque:
            scope = definition.parent
            assert scope
            nodes = (
                node for node in definition.decorators if not self._is_transparent(node, scope)
            )
            self._opaque[definition] = next(
                (last_name(_callee(n)) or "a decorator" for n in nodes), None
            )
        return self._opaque[definition]

    def hides_parameters(self, definition: Scope) -> str | None:
        """The name of a decorator whose wrapper takes `*args` in place of the parameters."""
        assert definition.parent
        for node in definition.decorators:
            symbol = self._resolver.resolve(_callee(node), definition.parent)
            if symbol in self._variadic or last_name(_callee(node)).endswith("custom_fwd"):
                return last_name(_callee(node))
        return None

    def _is_transparent(self, node: ast.expr, scope: Scope) -> bool:
        if _KNOWN.fullmatch(last_name(_callee(node))):
            return True
        symbol = self._resolver.resolve(_callee(node), scope)
        if isinstance(symbol, str):
            return symbol.startswith(_KNOWN_PREFIXES) or bool(
                _KNOWN.fullmatch(symbol.split(".")[-1])
            )
        if isinstance(symbol, Expression) and isinstance(call := symbol.node, ast.Call):
            inner = call.args[0] if last_name(call.func) == "partial" and call.args else call.func
            return isinstance(inner, ast.Name | ast.Attribute) and (
                last_name(inner) != last_name(_callee(node))
                and self._is_transparent(inner, symbol.scope)
            )
        if not isinstance(symbol, Scope) or not isinstance(symbol.node, ast.FunctionDef):
            return False
        if symbol not in self._verdicts:
            self._verdicts[symbol] = False  # In case it calls itself.
            self._verdicts[symbol] = self._passes_through(symbol, symbol.node)
        return self._verdicts[symbol]

    def _passes_through(self, scope: Scope, decorator: ast.FunctionDef) -> bool:
        """It returns the function, hands it to such a decorator, or wraps it in a plain relay."""
        nodes = list(ast.walk(decorator))
        functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
        wrapped = {f.args.args[0].arg for f in functions if f.args.args and not f.args.vararg}
        wrappers = [f for f in functions[1:] if _calls_of(f, wrapped) and _is_innermost(f, wrapped)]
        if wrappers:
            if all(w.args.vararg and len(w.args.args) <= 1 for w in wrappers):
                self._variadic.add(scope)
            return all(_is_relay(wrapper, wrapped) for wrapper in wrappers)
        local = {function.name for function in functions[1:]}
        results = [node.value for node in nodes if isinstance(node, ast.Return)]
        return bool(results) and all(
            last_name(result) in wrapped | local
            or (isinstance(result, ast.Call) and self._is_transparent(result.func, scope))
            for result in results
        )


def _callee(node: ast.expr) -> ast.expr:
    return node.func if isinstance(node, ast.Call) else node


def _calls_of(function: ast.AST, names: set[str]) -> list[ast.Call]:
    calls = (node for node in ast.walk(function) if isinstance(node, ast.Call))
    return [call for call in calls if isinstance(call.func, ast.Name) and call.func.id in names]


def _is_innermost(function: ast.FunctionDef, wrapped: set[str]) -> bool:
    inner = (n for n in ast.walk(function) if isinstance(n, ast.FunctionDef) and n is not function)
    return not any(_calls_of(node, wrapped) for node in inner)


def _is_relay(wrapper: ast.FunctionDef, wrapped: set[str]) -> bool:
    """As many arguments go in as came, nothing is set on them, and the result comes back."""
    own = [arg.arg for arg in wrapper.args.args]
    expected = own + ["*"] * bool(wrapper.args.vararg)
    calls = _calls_of(wrapper, wrapped)
    for call in calls:
        passed = ["*" if isinstance(arg, ast.Starred) else last_name(arg) for arg in call.args]
        if passed != expected or any(keyword.arg for keyword in call.keywords):
            return False
    nodes = list(ast.walk(wrapper))
    if any(_changes_arguments(node, wrapper) for node in nodes):
        return False
    returned = [node.value for node in nodes if isinstance(node, ast.Return)]
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    names = {last_name(node) for node in returned if isinstance(node, ast.Name)}
    sources = [node.value for node in assignments if last_name(node.targets[0]) in names]
    if any(type(node) is ast.AugAssign and last_name(node.target) in names for node in nodes):
        return False
    if not all(isinstance(node, ast.Call | ast.Name) for node in sources):
        return False
    built = (node for node in (*sources, *returned) if node and not isinstance(node, ast.Name))
    if any(last_name(part) in names for node in built for part in ast.walk(node)):
        return False
    return all(call in returned or call in sources for call in calls)


def _changes_arguments(node: ast.AST, wrapper: ast.FunctionDef) -> bool:
    star = wrapper.args.vararg.arg if wrapper.args.vararg else None
    if isinstance(node, ast.Attribute):
        if isinstance(node.ctx, ast.Store):
            first = [arg.arg for arg in wrapper.args.args[:1]]
            return isinstance(node.value, ast.Subscript) or last_name(node.value) in [*first, "ctx"]
        return node.attr == "clone"
    if isinstance(node, ast.Assign | ast.AugAssign):
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        resized = isinstance(node.value, ast.BinOp | ast.Subscript | ast.Tuple | ast.List)
        return resized and last_name(target) == star
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Slice) and last_name(node.value) == star
    return isinstance(node, ast.Name) and node.id == "setattr"
