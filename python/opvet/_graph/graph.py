"""`opvet.backward_graph`, and what it returns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from opvet._graph import drawing, running, seeds, tracing
from opvet._graph.errors import NotCovered
from opvet._graph.listing import listing
from opvet._graph.program import Program
from opvet._graph.signature import Signature
from opvet._graph.structure import Op, Structure, Value, flattened
from opvet._model.names import unknown_name
from opvet._subject.subject import Subject

_BAD = "bad argument to opvet.backward_graph"


class BackwardGraph:
    """The ops that one forward and backward really ran.

    Attributes:
        forward, backward: The ops in order. Both branches of a torch.cond come ahead of it.
        inputs: The tensors among the arguments, then a module's parameters and buffers.
        outputs: The tensors that are returned. If none is, the inputs that are written.
        seeds: For each output, the cotangent that backward starts from, or None.
        gradients: For each input, its gradient, or None.
        saved: What backward keeps from forward. Each has its `nbytes`.
        saved_bytes: The memory that those keep alive: each storage once, and whole.
    """

    def __init__(
        self,
        name: str,
        program: Program,
        signature: Signature,
        given: Sequence[Tensor | None] | None,
        dynamic: bool,
    ) -> None:
        self._name, self._program, self._signature = name, program, signature
        self._given = given or [None] * len(program.outputs)
        self._dynamic = dynamic
        self._structure = structure = Structure(program)
        self.forward: list[Op] = list(flattened(structure.forward))
        self.backward: list[Op] = list(flattened(structure.backward))
        self.inputs: list[Value] = list(structure.inputs)
        self.outputs: list[Value] = list(structure.outputs)
        self.seeds: list[Value | None] = list(structure.seeds)
        self.gradients: list[Value | None] = list(structure.gradients)
        self.saved: list[Value] = list(structure.saved)
        self.saved_bytes: int = structure.saved_bytes()

    def __call__(
        self, /, *args: Any, grad_outputs: Sequence[Tensor | None] | None = None, **kwargs: Any
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        """Runs the ops on copies of the arguments, and returns tensors for outputs and gradients.

        Keywords and `grad_outputs` that are left out are those of the trace.

        Raises:
            ValueError: The trace does not cover these arguments. The message says why.
        """
        program, given = self._program, self._given
        inputs = self._signature.inputs(args, kwargs, written=program.writes_inputs)
        if grad_outputs is not None:
            given = seeds.listed(grad_outputs)
            seeds.check_count(given, len(self._given))
            for i, (now, traced) in enumerate(zip(given, self._given, strict=True)):
                if program.seeds[i] is not None and (now is None) != (traced is None):
                    was = "not given" if traced is None else "given"
                    raise NotCovered(f"grad_outputs[{i}] was {was} in the trace")
        return running.run(program, inputs, given, dynamic=self._dynamic)

    def __str__(self) -> str:
        return listing(self._name, self._structure)

    __repr__ = __str__

    def to_dot(self) -> str:
        """A picture in Graphviz's language."""
        return drawing.to_dot(self._name, self._structure)

    def _repr_svg_(self) -> str | None:
        """For notebooks, which show the listing if there is no picture."""
        return drawing.to_svg(self.to_dot())


def backward_graph(
    fn: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    no_grad: Iterable[int | str] = (),
    grad_outputs: Sequence[Tensor | None] | None = None,
    dynamic: bool = False,
) -> BackwardGraph:
    """Traces `fn(*args, **kwargs)` and its backward. The arguments are left untouched.

    Args:
        fn: An autograd.Function or its `apply`, an operator, a custom_op, a module or any callable.
        args: A tuple of arguments, which may be nested. There are gradients for the tensors that
            require grad, and for a module's parameters.
        kwargs: Keyword arguments.
        no_grad: What to freeze: arguments by position or name, parameters and submodules by name.
        grad_outputs: A cotangent for each tensor that is returned. By default, and for None, ones.
        dynamic: Keep the arguments' sizes symbolic, so that the graph runs at other sizes.

    Raises:
        TypeError, ValueError: An argument of this call is wrong.
        RuntimeError: `fn` does something that a graph cannot hold. The message says what and where.
    """
    keywords = {} if kwargs is None else kwargs
    named = isinstance(keywords, Mapping) and all(isinstance(key, str) for key in keywords)
    for holds, name, expected, value in (
        (callable(fn), "fn", "a callable", fn),
        (isinstance(args, tuple | list), "args", "a tuple, as in (x,)", args),
        (named, "kwargs", "a dict with names for keys", kwargs),
        (isinstance(dynamic, bool), "dynamic", "True or False", dynamic),
    ):
        if not holds:
            raise TypeError(f"{_BAD}: {name} must be {expected}, not {type(value).__name__}")
    given = None if grad_outputs is None else seeds.listed(grad_outputs)
    subject = Subject(fn, args, keywords, 0)
    program = tracing.trace(subject, _frozen(subject, no_grad), given, dynamic=dynamic)
    return BackwardGraph(subject.name, program, Signature(fn, subject, keywords), given, dynamic)


def _frozen(subject: Subject, no_grad: Any) -> set[str]:
    """The names of the tensors that lie in what `no_grad` names."""
    leaves, positional = subject.example.values, [name for name, _ in subject.example.positional]
    single = isinstance(no_grad, str | Tensor) or not isinstance(no_grad, Iterable)
    known = dict.fromkeys([*positional, *subject.example.owners.values(), *leaves])
    frozen = set()
    for entry in [no_grad] if single else no_grad:
        if type(entry) not in (int, str):
            kind = type(entry).__name__
            raise TypeError(f"{_BAD}: no_grad takes positions and names, not {kind}")
        if isinstance(entry, int) and not -len(positional) <= entry < len(positional):
            raise ValueError(
                f"{_BAD}: no_grad: there is no position {entry} among {len(positional)} arguments"
            )
        name = positional[entry] if isinstance(entry, int) else entry
        inside = {k for k in leaves if k == name or k.startswith((f"{name}.", f"{name}["))}
        if not inside and name not in known:
            raise ValueError(f"{_BAD}: no_grad: {unknown_name('input', name, known)}")
        frozen |= inside
    return frozen
