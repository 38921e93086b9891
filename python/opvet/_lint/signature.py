"""The parameters of a function, as its caller sees them."""

import ast
from dataclasses import dataclass
from typing import NamedTuple

from opvet._lint.scopes import Definition, Scope, last_name

_SCALAR_TYPES = {"int", "float", "bool", "str", "dtype", "device"}
_TENSOR_TYPES = {"Tensor", "Parameter", "FloatTensor"}
_UNIONS = {"Optional", "Union", "None"}
_SEQUENCES = {"list", "List", "Sequence"}


class Parameter(NamedTuple):
    name: str
    default: ast.expr | None = None
    annotation: ast.expr | None = None

    @property
    def types(self) -> frozenset[str]:
        """The names in its annotation, without those that only make a union."""
        return type_names(self.annotation) - _UNIONS

    @property
    def is_tensor(self) -> bool:
        return bool(self.types) and self.types <= _TENSOR_TYPES

    @property
    def is_tensor_list(self) -> bool:
        return bool(self.types & _TENSOR_TYPES and self.types & _SEQUENCES)

    @property
    def is_scalar(self) -> bool:
        if self.types:
            return self.types <= _SCALAR_TYPES
        return isinstance(self.default, ast.Constant) and self.default.value is not None


@dataclass(frozen=True)
class Signature:
    positional: list[Parameter]
    keyword_only: list[Parameter]
    star: str | None
    double_star: str | None

    @classmethod
    def of(cls, function: Scope, skip: int = 0) -> "Signature":
        """`skip` counts the leading parameters that the caller does not pass."""
        assert isinstance(function.node, Definition)
        args = function.node.args
        plain = [*args.posonlyargs, *args.args]
        defaults = [*[None] * (len(plain) - len(args.defaults)), *args.defaults]
        return cls(
            list(map(_parameter, plain[skip:], defaults[skip:])),
            list(map(_parameter, args.kwonlyargs, args.kw_defaults)),
            args.vararg.arg if args.vararg else None,
            args.kwarg.arg if args.kwarg else None,
        )

    @property
    def names(self) -> list[str]:
        return [parameter.name for parameter in self.positional]

    @property
    def required(self) -> int:
        return sum(parameter.default is None for parameter in self.positional)

    def accepts(self, count: int) -> bool:
        return self.required <= count and (bool(self.star) or count <= len(self.positional))


def _parameter(arg: ast.arg, default: ast.expr | None) -> Parameter:
    return Parameter(arg.arg, default, arg.annotation)


def type_names(node: ast.expr | None) -> frozenset[str]:
    if isinstance(node, ast.BinOp):
        return type_names(node.left) | type_names(node.right)
    if isinstance(node, ast.Subscript):
        return type_names(node.value) | type_names(node.slice)
    if isinstance(node, ast.Tuple):
        return frozenset().union(*map(type_names, node.elts))
    if isinstance(node, ast.Constant):
        return frozenset([str(node.value).rpartition(".")[2]])
    return frozenset([last_name(node)] if node else [])
