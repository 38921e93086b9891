"""The dispatch mode that puts each operator on the tape, below autograd."""

import collections
import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from opvet import _torch_private
from opvet._graph.draws import Draws
from opvet._graph.errors import user_line
from opvet._graph.leaves import leaves_of, map_leaves, tensors_among
from opvet._graph.program import Branches, note, storage_of
from opvet._graph.sizes import Symbols
from opvet._graph.tape import ADVICE, Tape

# They ask about metadata, which a run derives from its inputs' shapes.
_QUERIES = frozenset(
    f"aten::{prefix}{name}"
    for prefix in ("", "sym_")
    for name in (
        "size",
        "stride",
        "numel",
        "storage_offset",
        "is_contiguous",
        "is_same_size",
        "dim",
    )
)
_SILENT_NAMESPACES = ("prim", "profiler")
# They return their argument under another identity.
_NOISE = ("aten::detach", "aten::alias", "aten::lift_fresh")
_DATA_DEPENDENT = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)

# The real trace's results, by operator, for the symbolic trace to fall back on.
Log = collections.defaultdict[Hashable, collections.deque[Any]]


def quiet() -> contextlib.AbstractContextManager[Any]:
    """Sets all dispatch modes aside, for opvet's own work on tensors."""
    context: contextlib.AbstractContextManager[Any] = _torch_private.disable_modes()
    return context


def active() -> "Recorder | None":
    """None in an operator's kernel, where anything goes, and in other threads."""
    modes = reversed(_torch_private.mode_stack())
    return next((mode for mode in modes if isinstance(mode, Recorder)), None)


@dataclass(frozen=True)
class _Traits:
    name: str
    silent: bool
    random: bool
    verified: bool
    moves_view: bool
    written: tuple[tuple[int, str], ...]  # The positions and names of those arguments.


@functools.cache
def _traits(op: Any) -> _Traits:
    schema = _torch_private.attribute(op, "_schema")
    custom = op.namespace != "aten"
    return _Traits(
        schema.name,
        silent=schema.name in _QUERIES or op.namespace in _SILENT_NAMESPACES,
        random=custom or torch.Tag.nondeterministic_seeded in op.tags,
        verified=custom or any(tag in op.tags for tag in _DATA_DEPENDENT),
        moves_view=torch.Tag.inplace_view in op.tags,
        written=tuple((i, a.name) for i, a in enumerate(schema.arguments) if a.is_write),
    )


@dataclass
class Enclosure:
    """An opaque op in flight. Nothing in it is recorded, but it must keep to its own tensors."""

    name: str
    storages: dict[int, Any]


def after(op: object, tensor: Tensor) -> Tensor:
    """Stands for a tensor that `op` wrote and did not return."""
    return tensor


class Recorder(_torch_private.TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, tape: Tape, log: Log, symbols: Symbols | None, draws: Draws | None) -> None:
        super().__init__()
        self.tape, self.log, self.symbols, self._draws = tape, log, symbols, draws
        self.enclosure: Enclosure | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """torch.cond needs Dynamo, to turn what its branches capture into operands."""
        return True

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.enclosure is not None:
            return self._enclosed(op, args, kwargs)
        if not isinstance(op, _torch_private.OpOverload):
            return self._higher_order(op, args)
        traits, tape = _traits(op), self.tape
        if traits.silent:
            return op(*args, **kwargs)
        leaves = leaves_of([args, list(kwargs.values())])
        tensors = tensors_among(leaves)
        written = tensors_among(
            leaves_of([args[i] if i < len(args) else kwargs.get(key) for i, key in traits.written])
        )
        with self.around(leaves, random=traits.random):
            if traits.name == "aten::lift_fresh" and tape.find(tensors[0]) is None:
                tape.constant(tensors[0], tensors[0].clone(), captured=False)
            node = tape.emit(op, *args, **kwargs)
            note(node).grad_mode = torch.is_grad_enabled()
            if not written and not op.is_view:
                note(node).requires_grad = {tape.node_of(t) for t in tensors if t.requires_grad}
            self.mark_written(written)
        with self.running(leaves, random=traits.random):
            result, borrowed = self._result(op, lambda: op(*args, **kwargs), tensors)
        if tape.scopes and tape.real and isinstance(result, float | complex):
            # A Function that computes in Python's numbers can only run again as a whole.
            tape.culprits.add(tape.scopes[-1].culprit)
        with self._unfaked():
            note(node).op = None if traits.name in _NOISE else traits.name
            tape.bind_results(node, node, result, verified=traits.verified or borrowed)
            returned = set(map(id, leaves_of(result)))
            # A write to a view is one to its base too, which later ops should be seen to read.
            bases = [] if traits.moves_view else list(map(_torch_private.base_of, written))
            for tensor in [*written, *(b for b in bases if b is not None and tape.find(b))]:
                if id(tensor) not in returned:
                    returned.add(id(tensor))
                    tape.bind_results(node, tape.emit(after, node, tensor), tensor, verified=False)
        return result

    def _unfaked(self) -> contextlib.AbstractContextManager[Any]:
        """As `quiet`, which is too slow to enter for each operator when there is no need."""
        return quiet() if _torch_private.mode_count() else contextlib.nullcontext()

    @contextlib.contextmanager
    def around(self, leaves: Sequence[Any], *, random: bool) -> Iterator[None]:
        """Encloses the emission of an op's node."""
        with self._unfaked():
            if random and self._draws is not None:
                self._draws.before(leaf for leaf in leaves if isinstance(leaf, torch.Generator))
            yield

    @contextlib.contextmanager
    def running(self, leaves: Sequence[Any], *, random: bool) -> Iterator[None]:
        """Encloses the op itself, which is free to touch its arguments' memory."""
        memories = self.tape.memories(tensors_among(leaves))
        with self._unfaked():
            self.tape.disarm(memories)
        try:
            yield
        finally:
            with self._unfaked():
                self.tape.arm(memories)
                if random and self._draws is not None:
                    self._draws.after(leaf for leaf in leaves if isinstance(leaf, torch.Generator))

    def mark_written(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            memory = self.tape.memory_of(tensor)
            if memory is not None and (memory.captured or memory.origin.op == "placeholder"):
                self.tape.program.writes_inputs = memory.written = True
                if memory.captured:
                    self.tape.surroundings.back_up(tensor)

    def _result(self, op: Any, call: Callable[[], Any], inputs: list[Tensor]) -> tuple[Any, bool]:
        """Also says whether the sizes had to be borrowed from the real trace."""
        if self.tape.real:
            self.log[op].append((inputs, result := call()))
            return result, False
        logged = self.log[op].popleft() if self.log.get(op) else None
        if self.symbols is None or logged is None or getattr(op, "is_view", False):
            return call(), False
        # There may be no fake kernel, or sizes that depend on data.
        with contextlib.suppress(RuntimeError), _torch_private.python_dispatcher():
            leaves = leaves_of(result := call())
            sizes = [size for tensor in tensors_among(leaves) for size in tensor.shape]
            if self.symbols.knows([*leaves, *sizes]):
                return result, False
        fake = self.faker(logged[0], inputs, f"(a result of {op.name()})")
        with quiet():
            return map_leaves(fake, logged[1]), True

    def faker(self, real: Sequence[Any], fake: Sequence[Any], name: str) -> Callable[[Any], Any]:
        """Turns a logged call's results into this trace's, given the arguments of both."""
        symbols, twins = self.symbols, dict(zip(map(id, real), fake, strict=False))
        assert symbols is not None

        def convert(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if id(value) not in twins:
                twins[id(value)] = symbols.tensor_like(value, name)
            return twins[id(value)]

        return convert

    def _enclosed(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        assert self.enclosure is not None
        lifted = op is torch.ops.aten.lift_fresh.default
        tensors = [] if lifted else tensors_among(leaves_of([args, list(kwargs.values())]))
        for tensor in tensors:
            self.admit(tensor)
        result = op(*args, **kwargs)
        old = {id(storage_of(tensor)) for tensor in tensors}
        for storage in map(storage_of, tensors_among(leaves_of(result))):
            if id(storage) not in old:
                self.enclosure.storages[id(storage)] = storage
        return result

    def admit(self, tensor: Tensor) -> None:
        """A run would give an opaque op the trace's tensor, unless it comes in as an argument."""
        assert self.enclosure is not None
        if id(storage_of(tensor)) in self.enclosure.storages:
            return
        memory = self.tape.memory_of(tensor)
        if memory is not None and not memory.captured:
            self.tape.refuse(
                f"{self.enclosure.name} bypasses the dispatcher, and at {user_line()} it uses a "
                f"tensor of this call that is none of its arguments. {ADVICE}"
            )
        with self._unfaked():
            self.tape.disarm([memory] if memory else [])
            self.tape.surroundings.preserve(tensor)

    def _higher_order(self, op: Any, args: Sequence[Any]) -> Any:
        if op.name() != "cond":
            self.tape.refuse(
                f"{user_line()} calls {op.name()}. Of the higher-order operators, a graph can hold "
                "only torch.cond."
            )
        predicate, on_true, on_false, operands = args
        tensors, tape = tensors_among(operands), self.tape
        with self.around((), random=True):
            branches = Branches((self._branch(on_true, operands), self._branch(on_false, operands)))
            node = tape.emit(branches, predicate, *tensors)
            note(node).op = "higher_order::cond"
        with self.running([predicate, *tensors], random=True):
            result, _ = self._result(op, lambda: op(*args), tensors)
        with self._unfaked():
            tape.bind_results(node, node, result, verified=True)
        return result

    def _branch(self, fn: Callable[..., Any], operands: Sequence[Any]) -> fx.Graph:
        """Traced without data: the branch that is not taken may well raise on the real values."""
        outer = self.tape
        fakes = [t for t in operands if isinstance(t, _torch_private.FakeTensor)]
        if self.symbols is not None:
            mode = self.symbols.mode
        elif fakes:
            mode = fakes[0].fake_mode
        else:
            mode = _torch_private.FakeTensorMode(allow_non_fake_inputs=True)
        tape = Tape(outer.program, fx.Graph(), outer.surroundings, real=False)
        tape.phase = outer.phase
        operands = [
            mode.from_tensor(t, static_shapes=True)
            if isinstance(t, Tensor) and not isinstance(t, _torch_private.FakeTensor)
            else t
            for t in operands
        ]
        for tensor in tensors_among(operands):
            tape.placeholder(tensor, "an operand of torch.cond")
        with mode, Recorder(tape, Log(collections.deque), self.symbols, None):
            result = fn(*operands)
        tape.graph.output(
            map_leaves(lambda t: tape.node_of(t) if isinstance(t, Tensor) else t, result)
        )
        return tape.graph


def on_access(name: str, tensor: Tensor, call: Callable[[], Any]) -> Any:
    """For `tripwire.reporting_access`."""
    if (recorder := active()) is None:
        return call()
    tape = recorder.tape
    if recorder.enclosure is not None:
        recorder.admit(tensor)
    elif name == "tolist" and not (tensor.is_floating_point() or tensor.is_complex()):
        return _read_integers(recorder, tensor)
    else:
        tape.bypassed(f"{user_line()} calls Tensor.{name}()")
        with quiet():
            tape.node_of(tensor)  # So that a captured one is put back after the kernel.
    return call()


def _read_integers(recorder: Recorder, tensor: Tensor) -> Any:
    """Lengths and indices steer Python as `item()` does, and like that are verified in each run."""
    tape, read = recorder.tape, operator.methodcaller("tolist")
    with quiet():
        if tape.real:
            recorder.log["tolist"].append(values := tensor.tolist())
        else:
            values = recorder.log["tolist"].popleft()
        tape.expect(tape.emit(read, tensor), values)
    return copy.deepcopy(values)
