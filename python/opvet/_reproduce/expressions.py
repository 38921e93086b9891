"""Writes an operator and its arguments as Python source, with the tensors by name."""

import ast
import contextlib
import dataclasses
import enum
import functools
import inspect
import math
import textwrap
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.library import CustomOpDef

from opvet import _torch_private
from opvet._core.holders import own_tensors
from opvet._hooks.attributes import is_method
from opvet._reproduce.imports import Imports

# An object that has a `Source` under this attribute is written so.
SOURCE = "_opvet_source"

_PLAIN = (type(None), bool, int, str, bytes, range, type(...), torch.Size)
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
# Those of DTensor, with the arguments of their constructors.
_PLACEMENTS = {"Shard": ("dim",), "Replicate": (), "Partial": ("reduce_op",)}
_FRESH_MODULE = vars(nn.Module())
# A script that needs more than this many objects is no longer one to read.
_MOST_VALUES = 5000


class Source(NamedTuple):
    """A format string, and the values whose expressions go into it."""

    template: str
    values: tuple[Any, ...] = ()


class Inexpressible(Exception):
    """The message says what cannot be written, and why."""


class Tensors:
    """The tensors that a script loads. Each has a name once an expression has used it."""

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        self.used: dict[str, Tensor] = {}
        self._inputs = inputs
        self._names = {id(tensor): name for name, tensor in inputs.items()}

    def stands_for(self, tensor: Tensor, name: str) -> None:
        self._names.setdefault(id(tensor), name)

    def name_of(self, tensor: Tensor) -> str:
        name = self._names.setdefault(
            id(tensor), f"constant {len(self._names) - len(self._inputs)}"
        )
        self.used.setdefault(name, self._inputs[name] if name in self._inputs else tensor.detach())
        return name


class Function:
    """The body of one function of the script, which takes `tensors`.

    What cannot be imported is defined in it again, and its name is added to `copied`.
    """

    def __init__(self, imports: Imports, tensors: Tensors, copied: dict[str, None]) -> None:
        self._imports, self._tensors, self._copied = imports, tensors, copied
        self._statements: list[str] = []
        self._locals: dict[str, Any] = {"tensors": self}
        self._open: set[int] = set()
        self._count = 0

    def source(self, header: str, *last: str) -> str:
        body = textwrap.indent("\n".join([*self._statements, *last]), "    ")
        return f"def {header}:\n{body}"

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        plain = {name: value for name, value in kwargs.items() if name.isidentifier()}
        odd = {name: value for name, value in kwargs.items() if name not in plain}
        parts = [*map(self.of, args), *(f"{name}={self.of(v)}" for name, v in plain.items())]
        return ", ".join([*parts, *([f"**{self.of(odd)}"] if odd else [])])

    def of(self, value: Any) -> str:
        """An expression for it. Raises Inexpressible."""
        self._count += 1
        if self._count > _MOST_VALUES:
            raise Inexpressible(f"the call is made of more than {_MOST_VALUES:,} objects")
        if (simple := self._simple(value)) is not None:
            return simple
        if name := next((n for n, bound in self._locals.items() if bound is value), None):
            return name
        if id(value) in self._open:
            raise Inexpressible(f"{_described(value)} refers to itself")
        self._open.add(id(value))
        try:
            return self._container(value) or self._callable(value) or self._object(value)
        finally:
            self._open.remove(id(value))

    def _simple(self, value: Any) -> str | None:
        if isinstance(value, Tensor):
            return f"tensors[{self._tensors.name_of(value)!r}]"
        if type(value) is Source:
            return value.template.format(*map(self.of, value.values))
        if type(value) in _PLAIN or isinstance(value, _CONSTANTS):
            return repr(value)
        if isinstance(value, enum.Enum):
            return f"{self.of(type(value))}({self.of(value.value)})"
        if isinstance(value, float):
            return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
        if isinstance(value, complex):
            return f"complex({self.of(value.real)}, {self.of(value.imag)})"
        if type(value).__name__ in _PLACEMENTS and type(value).__module__.startswith("torch."):
            given = [getattr(value, name) for name in _PLACEMENTS[type(value).__name__]]
            return f"{self.of(type(value))}({self.arguments(given, {})})"
        if isinstance(value, torch.device):
            return f"torch.device('{value}')"
        if isinstance(value, torch.Generator):
            return f"torch.Generator('{value.device}').manual_seed({value.initial_seed()})"
        if type(value).__module__ == "numpy" and not value.shape:
            return self.of(value.item())
        return None

    def _container(self, value: Any) -> str | None:
        if isinstance(value, slice):
            return f"slice({self.arguments((value.start, value.stop, value.step), {})})"
        if isinstance(value, tuple | list | set | frozenset):
            items = self.arguments(list(value), {})
            if type(value) is tuple:
                return f"({items},)" if len(value) == 1 else f"({items})"
            if hasattr(value, "_fields"):
                return f"{self.of(type(value))}({items})"
            return f"[{items}]" if type(value) is list else f"{self.of(type(value))}([{items}])"
        if isinstance(value, dict):
            items = ", ".join(f"{self.of(key)}: {self.of(item)}" for key, item in value.items())
            is_plain = type(value).__module__ in ("builtins", "collections")
            return f"{{{items}}}" if is_plain else f"{self.of(type(value))}({{{items}}})"
        return None

    def _callable(self, value: Any) -> str | None:
        if isinstance(value, _torch_private.OpOverload | _torch_private.OpOverloadPacket):
            name = str(value).replace(".", "::", 1).removesuffix(".default")
            if definition := _torch_private.CUSTOM_OPS.get(name):
                self.of(definition)
            else:
                self._imports.register(value)
            return f"torch.ops.{value}"
        if source := getattr(value, "__dict__", {}).get(SOURCE):
            made = self.of(source)
            is_module = isinstance(value, nn.Module)
            return f"holding({made}, {self.of(own_tensors(value))})" if is_module else made
        if isinstance(value, nn.Module):
            return None
        if imported := self._imports.name_of(value):
            return imported
        if is_method(value):
            # As in `attention = make_function().apply`.
            is_local = isinstance(value.__self__, type) and not self._imports.name_of(
                value.__self__
            )
            imported = self._imports.global_name_of(value) if is_local else None
            return imported or f"{self.of(value.__self__)}.{value.__name__}"
        if isinstance(value, functools.partial):
            arguments = self.arguments((value.func, *value.args), value.keywords)
            return f"{self.of(functools.partial)}({arguments})"
        if not (callable(value) or isinstance(value, types.ModuleType)):
            return None
        if imported := self._imports.global_name_of(value):
            return imported
        if isinstance(value, CustomOpDef):
            return self._custom_op(value)
        return self._copy(value) if isinstance(value, types.FunctionType | type) else None

    def _object(self, value: Any) -> str:
        if dataclasses.is_dataclass(value) and all(f.init for f in dataclasses.fields(value)):
            fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
            return f"{self.of(type(value))}({self.arguments((), fields)})"
        new: Any = type(value).__new__
        if new is not object.__new__ and type(value) is not types.SimpleNamespace:
            if imported := self._imports.global_name_of(value):
                return imported
            raise Inexpressible(
                f"{_described(value)} is no global of a module that can be imported"
            )
        attributes = dict(getattr(value, "__dict__", {}))
        for name, usual in _FRESH_MODULE.items() if isinstance(value, nn.Module) else ():
            if name in attributes and attributes[name] == usual:
                del attributes[name]
        return f"restored({self.of(type(value))}, {self.of(attributes)})"

    def _custom_op(self, definition: CustomOpDef) -> str:
        part = functools.partial(_torch_private.attribute, definition)
        arguments = _torch_private.attribute(part("_opoverload"), "_schema").arguments
        options = {
            "mutates_args": [a.name for a in arguments if a.is_write],
            "schema": part("_schema"),
        }
        made = self.arguments((part("_qualname"), part("_init_fn")), options)
        name = self._bind("custom_op", definition)
        self._statements.append(f"{name} = torch.library.custom_op({made})")
        if fake := part("_abstract_fn"):
            self._statements.append(f"{name}.register_fake({self.of(fake)})")
        if backward := part("_backward_fn"):
            formula = self.arguments((backward,), {"setup_context": part("_setup_context_fn")})
            self._statements.append(f"{name}.register_autograd({formula})")
        return name

    def _copy(self, value: Any) -> str:
        """A lambda, or a function or class that is local to a function."""
        node = _definition_of(value)
        is_lambda = isinstance(node, ast.Lambda)
        name = self._bind("function" if is_lambda else value.__name__, value)
        functions = [value] if isinstance(value, types.FunctionType) else list(_methods_of(value))
        visible: dict[str, Any] = {}
        for function in functions:
            visible |= function.__globals__
        visible |= {base.__name__: base for base in getattr(value, "__bases__", ())}
        for function in functions:
            for free, cell in zip(
                function.__code__.co_freevars, function.__closure__ or (), strict=True
            ):
                with contextlib.suppress(ValueError):  # It was never assigned.
                    visible[free] = cell.cell_contents
        own = {n for f in functions for n in (*f.__code__.co_varnames, *f.__code__.co_cellvars)}
        read = dict.fromkeys(n.id for n in ast.walk(node) if isinstance(n, ast.Name))
        for free in (free for free in read if free in visible and free not in own):
            self._assign(free, visible[free])
        if isinstance(node, ast.Lambda):
            self._statements.append(f"{name} = {ast.unparse(node)}")
        else:
            node.name = name
            self._statements.append(ast.unparse(node))
        self._copied["a lambda" if is_lambda else value.__name__] = None
        return name

    def _assign(self, name: str, value: Any) -> None:
        if name in self._locals:
            if self._locals[name] is not value:
                raise Inexpressible(f"two of its local functions mean different things by `{name}`")
        elif (expression := self.of(value)) != name:
            self._locals[name] = value
            self._statements.append(f"{name} = {expression}")

    def _bind(self, name: str, value: Any) -> str:
        while name in self._locals:
            name += "_"
        self._locals[name] = value
        return name


def _methods_of(cls: type) -> Iterator[types.FunctionType]:
    for member in (getattr(cls, name, None) for name in vars(cls)):
        method: Any = getattr(member, "__func__", member)
        function = inspect.unwrap(method)
        if isinstance(function, types.FunctionType):
            yield function


def _definition_of(value: Any) -> ast.Lambda | ast.FunctionDef | ast.ClassDef:
    """A function comes without its decorators, since `value` is what they were given."""
    try:
        if isinstance(value, type):
            nodes = ast.parse(textwrap.dedent(inspect.getsource(value))).body
            return next(node for node in nodes if isinstance(node, ast.ClassDef))
        tree = ast.parse("".join(inspect.findsource(value.__code__)[0]))
    except (OSError, TypeError, SyntaxError) as error:
        raise Inexpressible(
            f"{_described(value)} cannot be imported, and its source is not available"
        ) from error
    code = value.__code__
    if value.__globals__.get("__name__", "").startswith("opvet."):
        raise Inexpressible(f"{_described(value)} is a function that opvet has made")
    spots = [(line, column) for line, _, column, end in code.co_positions() if column or end]

    def is_it(node: ast.Lambda | ast.FunctionDef) -> bool:
        if isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            return (node.name, first) == (code.co_name, code.co_firstlineno)
        start, end = (
            (node.body.lineno, node.body.col_offset),
            (node.end_lineno, node.end_col_offset),
        )
        return node.lineno == code.co_firstlineno and all(start <= spot <= end for spot in spots)

    found = [n for n in ast.walk(tree) if isinstance(n, ast.Lambda | ast.FunctionDef) and is_it(n)]
    if not found:
        raise Inexpressible(f"the source of {_described(value)} has changed since it was loaded")
    if isinstance(node := found[-1], ast.FunctionDef):
        node.decorator_list = []
    return node


def _described(value: Any) -> str:
    name = getattr(value, "__name__", None)
    return f"`{name}`" if isinstance(name, str) else f"an object of type {type(value).__name__}"
