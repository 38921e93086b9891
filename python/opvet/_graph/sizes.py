"""Symbolic sizes: made while tracing, and given values and verified in each run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic

from opvet import _torch_private
from opvet._graph.errors import NotCovered, Untraceable

_KINDS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
# torch's shape logic takes a symbolic size to be at least this, and fixes smaller ones.
SMALLEST_SIZE = 2


@dataclass(frozen=True)
class Size:
    """A number that depends on the sizes of tensors."""

    expression: Any  # SymPy's.
    kind: type


def frozen(value: Any) -> Any:
    """A symbolic number as it stands now, free of the tracing machinery. Anything else as it is."""
    if isinstance(value, torch.Size):
        return Shape(tuple(map(frozen, value)))
    if (kind := _KINDS.get(type(value))) is None:
        return value
    expression = value.node.expr
    return Size(expression, kind) if expression.free_symbols else kind(expression)


@dataclass(frozen=True)
class Shape:
    """A torch.Size, which may hold symbols, and which fx would turn into a tuple."""

    sizes: tuple[int | Size, ...]


def example_of(size: Any) -> int:
    return int(size.node.hint) if isinstance(size, torch.SymInt) else int(size)


@dataclass
class Assumptions:
    """What a trace took for granted about its symbols."""

    # What each symbol measures, in the order in which a run learns their values.
    origins: dict[Any, str] = field(default_factory=dict)
    # Each condition is filed under the last of its symbols.
    conditions: dict[Any, list[Any]] = field(default_factory=dict)
    # For display: equal sizes get one name, and no name depends on torch's numbering.
    short_names: dict[Any, Any] = field(default_factory=dict)

    def show(self, size: Any) -> str:
        if isinstance(size, Shape):
            return f"[{', '.join(map(self.show, size.sizes))}]"
        return str(size.expression.xreplace(self.short_names) if isinstance(size, Size) else size)


class Symbols:
    """Makes tensors that have symbolic sizes and no data."""

    def __init__(self) -> None:
        # Sizes that happen to be equal in the example stay independent. What depends on data
        # is not given to torch's unbacked symbols, but taken from the real trace and verified.
        self._environment = _torch_private.ShapeEnv(
            duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        self.mode = _torch_private.FakeTensorMode(
            shape_env=self._environment, allow_non_fake_inputs=True, allow_fallback_kernels=False
        )
        self._origins: dict[Any, str] = {}

    def tensor_like(self, tensor: Tensor, name: str, shape: Sequence[Any] | None = None) -> Tensor:
        """Dense, with the dimensions in the same order. By default each size is a new symbol."""
        if shape is None:
            shape = [self._size(size, f"{name}.shape[{i}]") for i, size in enumerate(tensor.shape)]
        strides, step = [1] * len(shape), 1
        order = list(reversed(range(len(shape))))
        if not tensor.is_contiguous() and 0 not in tensor.stride():
            order.sort(key=tensor.stride)
        for dim in order:
            strides[dim], step = step, step * shape[dim]
        with self.mode:
            return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)

    def _size(self, size: int, origin: str) -> Any:
        if size < SMALLEST_SIZE:
            return size
        source = _torch_private.ConstantSource(f"size{len(self._origins)}")
        symbol = self._environment.create_symbol(size, source, DimDynamic.DYNAMIC)
        self._origins[symbol] = origin
        return self._environment.create_symintnode(symbol, hint=size, source=source)

    def knows(self, values: Iterable[Any]) -> bool:
        """Whether a run could work out all these numbers."""
        sizes = [value.node.expr for value in values if type(value) in _KINDS]
        return all(symbol in self._origins for size in sizes for symbol in size.free_symbols)

    def assumptions(self) -> Assumptions:
        environment, found = self._environment, Assumptions(self._origins)
        rank = {symbol: i for i, symbol in enumerate(self._origins)}
        deferred = [a for group in environment.deferred_runtime_asserts.values() for a in group]
        for condition in dict.fromkeys(guard.expr for guard in [*environment.guards, *deferred]):
            symbols = condition.free_symbols
            if symbols & rank.keys():
                if not symbols <= rank.keys():
                    raise Untraceable(f"dynamic=True: a run could not verify {condition}")
                found.conditions.setdefault(max(symbols, key=rank.__getitem__), []).append(
                    condition
                )
        short: dict[Any, Any] = {}
        for symbol in self._origins:
            simplified = environment.replace(symbol)
            for part in sorted(simplified.free_symbols, key=rank.__getitem__):
                short.setdefault(part, sympy.Symbol(f"s{len(short)}", integer=True, positive=True))
            found.short_names[symbol] = simplified.xreplace(short)
        return found


class Bindings:
    """The values of the symbols in one run."""

    def __init__(self, assumptions: Assumptions) -> None:
        self._assumptions = assumptions
        self._values: dict[Any, Any] = {}
        self._evaluated: dict[Size, Any] = {}

    def evaluate(self, value: Any) -> Any:
        if isinstance(value, Shape):
            return torch.Size(map(self.evaluate, value.sizes))
        if not isinstance(value, Size):
            return value
        if value not in self._evaluated:
            self._evaluated[value] = value.kind(value.expression.xreplace(self._values))
        return self._evaluated[value]

    def learn(self, traced: Sequence[int | Size], shape: Sequence[int]) -> None:
        """Gives a value to each symbol that first appears in this shape."""
        for size, actual in zip(traced, shape, strict=True):
            symbol = size.expression if isinstance(size, Size) else None
            if symbol in self._assumptions.origins and symbol not in self._values:
                self._bind(symbol, actual)

    def _bind(self, symbol: Any, actual: int) -> None:
        origins = self._assumptions.origins
        if actual < SMALLEST_SIZE:
            raise NotCovered(
                f"{origins[symbol]} is {actual}. Broadcasting and strides work differently for "
                "sizes 0 and 1, so they need a trace of their own."
            )
        self._values[symbol] = sympy.Integer(actual)
        for condition in self._assumptions.conditions.get(symbol, ()):
            if not condition.xreplace(self._values):
                involved = [s for s in origins if s in condition.free_symbols]
                named = condition.xreplace({s: _named(s, origins[s]) for s in involved})
                text = f"{named.lhs} == {named.rhs}" if isinstance(named, sympy.Eq) else named
                values = " and ".join(f"{origins[s]} is {self._values[s]}" for s in involved)
                raise NotCovered(f"the trace holds only if {text}, but {values}")


def _named(symbol: Any, name: str) -> Any:
    return type(symbol)(name, **symbol.assumptions0)
