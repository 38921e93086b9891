"""All that a trace assumed of the arguments, besides the shapes of tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from opvet._graph.errors import NotCovered
from opvet._graph.program import flavour, sharing
from opvet._graph.running import same_value
from opvet._graph.tracing import inputs_of
from opvet._subject.subject import Subject


class _TensorSlot:
    """Stands for a tensor, so that the example need not be kept."""

    def __init__(self, tensor: Tensor) -> None:
        self.flavour = flavour(tensor)


class Signature:
    def __init__(self, fn: Any, subject: Subject, kwargs: Mapping[str, Any]) -> None:
        self._fn, self._kwargs = fn, dict(kwargs)
        self._count = len(subject.example.positional)
        self._leaves = {
            name: _TensorSlot(value) if isinstance(value, Tensor) else value
            for name, value in subject.example.values.items()
        }
        self._sharing = sharing(list(inputs_of(subject).values()))
        self._training = [(m, m.training) for root in subject.modules for m in root.modules()]

    def inputs(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], *, written: bool
    ) -> list[Tensor]:
        """The tensors of a call, in the trace's order. A module's are read as they are now."""
        if len(args) != self._count:
            raise TypeError(
                f"the graph takes as many positional arguments as were traced: {self._count}, "
                f"not {len(args)}"
            )
        values = Subject(self._fn, args, {**self._kwargs, **kwargs}, 0).example.values
        for name in [*self._leaves, *values]:
            if (name in values) != (name in self._leaves):
                fate = "was not in the trace" if name in values else "is missing"
                raise NotCovered(f"`{name}` {fate}")
        for name, traced in self._leaves.items():
            _compare(name, values[name], traced)
        # A function that goes through a dict's values would have done so in another order.
        if list(values) != list(self._leaves):
            raise NotCovered(f"the arguments hold {list(values)}, not {list(self._leaves)}")
        for module, training in self._training:
            if module.training != training:
                was = "training" if training else "eval"
                raise NotCovered(f"a {type(module).__name__} was in {was} mode in the trace")
        tensors = [value for value in values.values() if isinstance(value, Tensor)]
        if written and sharing(tensors) != self._sharing:
            raise NotCovered(
                "the function writes to its inputs, and other ones share memory than in the trace"
            )
        return tensors


def _compare(name: str, value: Any, traced: Any) -> None:
    now = flavour(value) if isinstance(value, Tensor) else repr(value)
    if isinstance(traced, _TensorSlot):
        if not isinstance(value, Tensor) or now != traced.flavour:
            raise NotCovered(f"`{name}` is {now}, but was {traced.flavour} in the trace")
    elif not same_value(value, traced):
        raise NotCovered(
            f"`{name}` is {now}, but was {traced!r} in the trace. Only tensors may change."
        )
