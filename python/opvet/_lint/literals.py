"""The value of an expression that is made of literals alone."""

import ast
from collections.abc import Callable
from typing import Any

NOT_LITERAL: Any = object()

# Longer than any name or tuple of gradients. It stops `A = B + B` from doubling on each line.
_MAX_LENGTH = 1024
_COLLECTIONS = {ast.Tuple: tuple, ast.List: list, ast.Set: set}
_CONSTRUCTORS = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}


def evaluate(node: ast.expr, value_of: Callable[[ast.expr], Any]) -> Any:
    """NOT_LITERAL if it is not. `value_of` evaluates a part, which may be a name."""
    try:
        value = _evaluate(node, lambda part: _required(value_of(part)))
    except (ValueError, TypeError):
        return NOT_LITERAL
    is_large = isinstance(value, str | bytes | tuple | list) and len(value) > _MAX_LENGTH
    return NOT_LITERAL if is_large else value


def _required(value: Any) -> Any:
    if value is NOT_LITERAL:
        raise ValueError
    return value


def _evaluate(node: ast.expr, value_of: Callable[[ast.expr], Any]) -> Any:
    match node:
        case ast.Tuple(items) | ast.List(items) | ast.Set(items):
            return _COLLECTIONS[type(node)](map(value_of, items))
        case ast.Call(ast.Name(name), [] | [_] as args, []) if name in _CONSTRUCTORS:
            return _CONSTRUCTORS[name](*map(value_of, args))
        case ast.JoinedStr(parts):
            return "".join(map(value_of, parts))
        case ast.FormattedValue(part, -1, None):
            return value_of(part)
        case ast.BinOp(left, ast.Add(), right):
            return value_of(left) + value_of(right)
        case ast.BinOp(left, ast.Mult(), right):
            factors = value_of(left), value_of(right)
            if any(isinstance(factor, int) and abs(factor) > _MAX_LENGTH for factor in factors):
                raise ValueError
            return factors[0] * factors[1]
    return ast.literal_eval(node)
