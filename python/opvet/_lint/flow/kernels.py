"""Which pointer parameters a Triton kernel stores through, and under which tests."""

import ast
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opvet._lint import decorators
from opvet._lint.flow import kernel_text
from opvet._lint.flow.kernel_text import Screen
from opvet._lint.resolver import Resolver
from opvet._lint.scopes import Scope, blocks_of, last_name, target_names
from opvet._lint.signature import Signature
from opvet._lint.source import Site

_STORES = {"store", "store_tensor_descriptor", "_experimental_descriptor_store"}
# Their result points into what their first argument does.
_POINTER_FUNCTIONS = {
    "advance",
    "broadcast_to",
    "cast",
    "make_block_ptr",
    "make_tensor_descriptor",
    "max_contiguous",
    "multiple_of",
    "reshape",
    "to",
}

# The tests of the enclosing `if` statements, each with the side. None is one in a callee.
Guards = tuple[tuple[ast.expr | None, bool], ...]


class Store(NamedTuple):
    parameter: str
    guards: Guards
    site: Site
    is_pointer: bool  # Else it may be an offset that is added to one.


def is_kernel(function: Scope) -> bool:
    return function.is_def and "jit" in decorators.names_of(function)


class Kernels:
    """What has been learnt of each kernel, for all the Functions of a run."""

    def __init__(self, resolver: Resolver) -> None:
        self.resolver = resolver
        self._stores: dict[Scope, list[Store]] = {}
        self._screens: dict[Scope, Screen | None] = {}

    def may_store(self, kernel: Scope, arguments: Iterable[int | str]) -> bool:
        """Through one of these arguments, by position or keyword. It costs no parse."""
        screen = self._screen(kernel)
        return screen is None or any(map(screen.suspects_argument, arguments))

    def _screen(self, kernel: Scope) -> Screen | None:
        if kernel not in self._screens:
            self._screens[kernel] = None  # In case it calls itself.
            inner = functools.partial(self._inner_screen, kernel)
            self._screens[kernel] = kernel_text.screen(kernel.text, inner)
        return self._screens[kernel]

    def _inner_screen(self, kernel: Scope, name: str) -> Screen | None:
        callee = self.resolver.outer(name, kernel)
        is_inner = isinstance(callee, Scope) and is_kernel(callee)
        return self._screen(callee) if is_inner else kernel_text.NO_STORES  # type: ignore[arg-type]

    def stores(self, kernel: Scope) -> list[Store]:
        if kernel not in self._stores:
            assert isinstance(kernel.node, ast.FunctionDef)
            self._stores[kernel] = []  # In case it calls itself.
            reader = _Reader(kernel, self)
            pointers: _Pointers = {name: {(name, ())} for name in Signature.of(kernel).names}
            reader.read(kernel.node.body, pointers, ())
            self._stores[kernel] = reader.found
        return self._stores[kernel]


# By variable, the parameters that it may point into, each with the tests under which it does.
_Pointers = dict[str, set[tuple[str, Guards]]]


class _Reader:
    def __init__(self, kernel: Scope, kernels: Kernels) -> None:
        self._kernel = kernel
        self._kernels = kernels
        self.found: list[Store] = []

    def read(self, block: Sequence[ast.stmt], pointers: _Pointers, guards: Guards) -> None:
        for statement in block:
            if type(statement) is ast.Assign:
                value = statement.value
                if type(value) is ast.Call:
                    self._call(value, pointers, guards)
                self._assign(statement.targets[0], value, pointers, guards)
            elif type(statement) is ast.Expr:
                if type(statement.value) is ast.Call:
                    self._call(statement.value, pointers, guards)
            elif type(statement) is ast.If:
                otherwise = pointers.copy()
                self.read(statement.body, pointers, (*guards, (statement.test, True)))
                self.read(statement.orelse, otherwise, (*guards, (statement.test, False)))
                if type(statement.body[-1]) is ast.Return:
                    guards = (*guards, (statement.test, False))
                for name, roots in otherwise.items():
                    if (other := pointers.get(name)) is not roots:
                        pointers[name] = roots | other if other else roots
            elif type(statement) is not ast.AugAssign:
                for inner in blocks_of(statement):
                    self.read(inner, pointers, guards)

    def _assign(
        self, target: ast.expr, value: ast.expr, pointers: _Pointers, guards: Guards
    ) -> None:
        if type(target) is ast.Tuple and type(value) is ast.Tuple:
            for one, its_value in zip(target.elts, value.elts, strict=False):
                self._assign(one, its_value, pointers, guards)
        elif type(target) is ast.Name and (roots := self._roots(value, pointers)):
            pointers[target.id] = {(root, earlier or guards) for root, earlier in roots}
        else:
            for name in target_names(target):
                pointers.pop(name, None)

    def _roots(self, node: ast.expr, pointers: _Pointers) -> set[tuple[str, Guards]] | None:
        """A product is an offset, never a pointer, and so is whatever is loaded."""
        if type(node) is ast.Name:
            return pointers.get(node.id)
        if type(node) is ast.BinOp:
            if type(node.op) is ast.Add:
                left, right = self._roots(node.left, pointers), self._roots(node.right, pointers)
                return left | right if left and right else left or right
            return self._roots(node.left, pointers) if type(node.op) is ast.Sub else None
        if type(node) is ast.Subscript:
            return self._roots(node.value, pointers)
        if type(node) is ast.IfExp:
            sides = ((node.body, True), (node.orelse, False))
            return {
                (root, (*guards, (node.test, side)))
                for arm, side in sides
                for root, guards in self._roots(arm, pointers) or ()
            }
        if type(node) is ast.Call and last_name(node.func) in _POINTER_FUNCTIONS:
            return self._first(node, pointers)
        return None

    def _first(self, call: ast.Call, pointers: _Pointers) -> set[tuple[str, Guards]] | None:
        """The pointer of `pointer.f(...)`, or else of `tl.f(pointer, ...)`."""
        if type(call.func) is ast.Attribute and (roots := self._roots(call.func.value, pointers)):
            return roots
        if last_name(call.func) == "to":
            return None
        given = call.args or [k.value for k in call.keywords if k.arg in ("pointer", "base")]
        return self._roots(given[0], pointers) if given else None

    def _call(self, call: ast.Call, pointers: _Pointers, guards: Guards) -> None:
        name = last_name(call.func)
        if name in _STORES or name.startswith("atomic_"):
            site = Site(self._kernel.source, call)
            roots = sorted(self._first(call, pointers) or (), key=lambda root: root[0])
            for root, earlier in roots:
                is_pointer = "ptr" in root.lower() or roots[0][0] == roots[-1][0]
                self.found.append(Store(root, earlier + guards, site, is_pointer))
        elif type(call.func) is ast.Name and name not in ("min", "max", "range"):
            self._inner_kernel(call, pointers, guards)

    def _inner_kernel(self, call: ast.Call, pointers: _Pointers, guards: Guards) -> None:
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        if not any(self._roots(arg, pointers) for arg in given):
            return
        callee = self._kernels.resolver.resolve(call.func, self._kernel)
        if not isinstance(callee, Scope) or not is_kernel(callee):
            return
        arguments = dict(zip(Signature.of(callee).names, call.args, strict=False))
        arguments |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        for store in self._kernels.stores(callee):
            if store.parameter in arguments:
                inner = tuple((_passed(test, arguments), side) for test, side in store.guards)
                for root, earlier in self._roots(arguments[store.parameter], pointers) or ():
                    found = Store(root, earlier + guards + inner, store.site, "ptr" in root.lower())
                    if found not in self.found:
                        self.found.append(found)


def _passed(test: ast.expr | None, arguments: dict[str, ast.expr]) -> ast.expr | None:
    """A callee's test in the caller's terms, if it is a plain flag."""
    return arguments.get(test.id) if type(test) is ast.Name else None
