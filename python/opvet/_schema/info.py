"""`opvet.SchemaInfo`: what a schema allows, given what is known of the arguments."""

from typing import Any

import torch

from opvet import _native, _torch_private
from opvet._model.names import unknown_name
from opvet._schema.aliasing import overlaps

# The normalisations write their running statistics, undeclared, only while one of these is true.
_TRAINING_FLAGS = ("training", "use_input_stats")


class SchemaInfo:
    """Answers whether a call may write an argument, and whether two of its values may alias.

    Arguments go by their names, `self` also by `input`. Results are `output_0`, `output_1` and so
    on, or go by their names in the schema.

    Args:
        schema: An operator such as `torch.ops.aten.add.Tensor`, a custom_op, or a schema, as a
            string or as torch's object.
        values: Any of the arguments. Those that alias each other share what may happen to them.
    """

    def __init__(self, schema: Any, /, **values: Any) -> None:
        self._schema = schema = _schema_of(schema)
        contracts = _native.load().Contract
        self._contract, declared = contracts.of_operator(schema), contracts.of_schema(schema)
        # Arguments and then results are numbered in one sequence.
        self._annotations = [*self._contract.arguments, *self._contract.results]
        self._slots = [*schema.arguments, *schema.returns]
        self._count = count = len(schema.arguments)
        arguments = {argument.name: i for i, argument in enumerate(schema.arguments)}
        if "self" in arguments:
            arguments.setdefault("input", arguments["self"])
        self._numbers = dict(arguments)
        for j, result in enumerate(schema.returns):
            for name in filter(None, (f"output_{j}", result.name)):
                self._numbers.setdefault(name, count + j)

        given = {self._number(name, arguments): value for name, value in values.items()}
        if len(given) < len(values):
            raise ValueError(f"{schema.name}: `self` and `input` are one argument, given twice")
        self._absent = {i for i, value in given.items() if value is None}
        # For each argument, those whose given values it shares memory with.
        self._kin = [
            {i, *(k for k in given if i in given and overlaps(given[i], given[k]))}
            for i in range(count)
        ]
        training = all(values.get(flag, True) for flag in _TRAINING_FLAGS)
        writable = (self._contract if training else declared).arguments
        self._written = {i for i in range(count) if writable[i].writable} - self._absent

    def is_mutable(self, name: str | None = None) -> bool:
        """Whether the call may write this argument or result. Without a name, any of them."""
        if name is None:
            return bool(self._written)
        return not self._written.isdisjoint(self._sources(self._number(name, self._numbers)))

    def may_alias(self, a: str, b: str) -> bool:
        """Whether a tensor in `a` may share memory with one in `b` after the call."""
        first, second = sorted(self._number(name, self._numbers) for name in (a, b))
        if not (self._holds_tensors(first) and self._holds_tensors(second)):
            return False
        if first == second or (self._contract.any_alias and second >= self._count):
            return True
        if self._annotations[first].may_alias(self._annotations[second]):
            return True
        if first < self._count:
            return first in self._sources(second)
        return not self._sources(first).isdisjoint(self._sources(second))

    def __repr__(self) -> str:
        return f"SchemaInfo({str(self._schema)!r})"

    def _sources(self, number: int) -> set[int]:
        """The arguments in whose memory this argument or result may lie."""
        annotation = self._annotations[number]
        return {
            kin
            for i in set(range(self._count)) - self._absent
            if i == number or annotation.may_alias(self._annotations[i])
            for kin in self._kin[i]
        }

    def _holds_tensors(self, number: int) -> bool:
        kind = str(self._slots[number].type)
        return number not in self._absent and ("Tensor" in kind or "Any" in kind)

    def _number(self, name: str, known: dict[str, int]) -> int:
        if not isinstance(name, str) or name not in known:
            raise ValueError(f"{self._schema.name}: {unknown_name('name', name, known)}")
        return known[name]


def _schema_of(given: Any) -> Any:
    if isinstance(given, torch.library.CustomOpDef):
        given = _torch_private.attribute(given, "_opoverload")
    if isinstance(given, _torch_private.OpOverloadPacket):
        if len(overloads := given.overloads()) > 1:
            raise ValueError(f"{given} has several schemas. Choose one of: {', '.join(overloads)}")
        given = getattr(given, overloads[0])
    if isinstance(given, _torch_private.OpOverload):
        return _torch_private.attribute(given, "_schema")
    if isinstance(given, torch.FunctionSchema):
        return given
    if not isinstance(given, str):
        raise TypeError(f"SchemaInfo takes an operator or a schema, not {type(given).__name__}")
    try:
        return _torch_private.parse_schema(given)
    except (RuntimeError, IndexError) as error:
        raise ValueError(f"{given!r} is not a schema: {str(error).strip()}") from None
