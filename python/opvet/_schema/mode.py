"""`opvet.SchemaCheckMode`: keeps the records and words the errors. csrc/contract judges."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from opvet import _native, _torch_private
from opvet._hooks import uncompiled
from opvet._schema import wrappers

# SchemaVerdict in csrc/bindings/schema.cc.
_UNDECLARED_ALIAS, _RETURNED_INPUT, _ALIAS, _UNDECLARED_WRITE, _WRITE, _RESULTS_ALIAS = range(6)


class Mutation(NamedTuple):
    op_name: str
    arg_name: str


class Aliasing(NamedTuple):
    op_name: str
    arg_name: str
    output_number: str


class _Operator(NamedTuple):
    name: str
    arguments: list[str]
    schema: Any
    call: Callable[..., tuple[Any, list[tuple[int, int, int]]]]


class SchemaCheckMode(_torch_private.TorchDispatchMode):  # type: ignore[misc]
    """Raises RuntimeError at an operator that writes or aliases what its schema does not declare.

    It stands in for `torch._subclasses.schema_check_mode.SchemaCheckMode`, and compares bit by bit.

    Attributes:
        ops: The name of each operator that was called.
        mutated: `(op_name, arg_name)` for each argument that changed. `self` is called `input`.
        aliasing: `(op_name, arg_name, "output_N")` for each result that aliases an argument.
    """

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[str] = []
        self.mutated: list[Mutation] = []
        self.aliasing: list[Aliasing] = []

    def reset_cache(self) -> None:
        """Empties the three records."""
        for record in (self.ops, self.mutated, self.aliasing):
            record.clear()

    def display_ops(self) -> None:
        """Prints `ops` on one line, with commas between."""
        print(",".join(self.ops))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # torch's way to keep Dynamo out imports it, and wraps every call. Ours below does neither.
        return cls.__module__ != __name__

    @uncompiled.all_frames
    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        op = _operator(func)
        self.ops.append(op.name)
        output, events = op.call(func, tuple(args), kwargs or {})
        for source, result, verdict in events:
            if verdict == _ALIAS:
                self.aliasing.append(Aliasing(op.name, op.arguments[source], f"output_{result}"))
            elif verdict == _WRITE:
                self.mutated.append(Mutation(op.name, op.arguments[source]))
            else:
                raise RuntimeError(f"{_fault(op, source, result, verdict)}\n  in {op.schema}")
        return output


@functools.cache
def _operator(func: Any) -> _Operator:
    schema, name = _torch_private.attribute(func, "_schema"), func.name()
    # Queries such as prim::device come to a mode too, and are no operators of the dispatcher.
    composite = _torch_private.has_kernel(name) and _torch_private.has_kernel_for(
        name, "CompositeImplicitAutograd"
    )
    checker = _native.load().SchemaChecker(schema, composite, wrappers.opened)
    arguments = ["input" if a.name == "self" else a.name for a in schema.arguments]
    return _Operator(schema.name, arguments, schema, checker.call)


def _fault(op: _Operator, source: int, result: int, verdict: int) -> str:
    """Tests match on these words, so they are those of torch's class."""
    if verdict == _RESULTS_ALIAS:
        first = source - len(op.arguments)
        if first == result:
            return f"Two tensors of output {result} alias unexpectedly"
        return f"Outputs {first} and {result} alias unexpectedly"
    name = op.arguments[source]
    if verdict == _UNDECLARED_ALIAS:
        return f"Argument {name} is not defined to alias output but was aliasing"
    if verdict == _UNDECLARED_WRITE:
        return f"Argument {name} is not defined as mutable but was mutated"
    return (
        "Dispatcher operators below autograd are not allowed to directly return inputs.\n"
        f"However, we found that `outputs[{result}] is {name}`"
    )
