"""Finds the inputs whose gradient backward computes even when they are frozen.

It needs no graph, only two lists of ops, and so costs one forward and backward an input.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opvet import _torch_private
from opvet._graph.leaves import leaves_of, tensors_among
from opvet._hooks import functions
from opvet._subject.autograd_graph import nodes_behind
from opvet._subject.copies import as_like, copy_all
from opvet._subject.sample import Sample
from opvet._subject.subject import Run, Subject

# Bounds the cost on a model with many fused layers. Fused kernels seldom have more inputs.
_MOST_INPUTS = 8
# Two computations of one gradient differ by the order of atomic sums, which is far less than this
# share of its norm. A buffer that a kernel left unfilled differs by all of it.
_SAME_GRADIENT = 0.1


def note_on_waste(subject: Subject, sample: Sample) -> str:
    """For the detail of a result. Empty if there is nothing to say, or no proof of it."""
    try:
        names = _computed_in_vain(subject, sample)
    except Exception:  # Whether the operator may raise here is for the checks to say.
        return ""
    if not names:
        return ""
    *others, last = (f"`{name}`" for name in names)
    listed = f"{', '.join(others)} or {last}" if others else last
    return f"freezing {listed} saves none of backward's work"


def _computed_in_vain(subject: Subject, sample: Sample) -> list[str]:
    if len(sample.differentiable) < 2:  # With the only one frozen, backward does not run.
        return []
    inputs = copy_all(sample.tensors)
    edges = {
        name: torch.autograd.graph.get_gradient_edge(inputs[name].tensor).node
        for name in sample.differentiable
    }
    run = subject.run(sample, inputs)
    served = {following for node in _custom_nodes(run) for following, _ in node.next_functions}
    candidates = [name for name, node in edges.items() if node in served][:_MOST_INPUTS]
    if not candidates:
        return []
    generator = torch.Generator().manual_seed(0)
    cotangents = {
        name: torch.randn(result.shape, generator=generator).to(result.device, result.dtype)
        for name, result in run.differentiable.items()
    }
    whole = _backward(run, cotangents, list(edges), None)
    found = []
    for name in candidates:
        tensor, gradient = sample.values[name], whole.gradients[name]
        run = subject.run(sample.replace({name: as_like(tensor, tensor, False)}))
        if gradient is not None and run.differentiable.keys() == cotangents.keys():
            others = [other for other in edges if other != name]
            part = _backward(run, cotangents, others, gradient.shape)
            if part.ops == whole.ops and any(_same(t, gradient) for t in part.unwanted()):
                found.append(name)
    return found


def _custom_nodes(run: Run) -> list[Any]:
    """Those of hand-written backwards. PyTorch's own skip what is not needed."""

    def custom(node: Any) -> bool:
        if not isinstance(node, _torch_private.BackwardCFunction):
            return "CppNode" in node.name()
        cls = _torch_private.attribute(node, "_forward_cls")
        own = not cls.__module__.startswith(("torch.", "opvet."))
        return own or functions.custom_op_behind(cls) is not None

    return list(filter(custom, nodes_behind(run.differentiable.values())))


@dataclass
class _Work:
    """What one backward did."""

    sought: torch.Size | None  # The shape of the gradient that is not wanted.
    ops: list[Any] = field(default_factory=list)  # With their arguments, short of tensors' values.
    gradients: dict[str, Tensor | None] = field(default_factory=dict)
    # What might be that gradient: made by an op, or returned for an input that has no edge.
    suspects: list[Tensor] = field(default_factory=list)
    # The memory that came in, went on, or fed a later op. Kept alive, so that ids stay distinct.
    needed: dict[int, Any] = field(default_factory=dict)

    def need(self, tensors: Sequence[Tensor | None]) -> None:
        storages = (tensor.untyped_storage() for tensor in tensors if tensor is not None)
        self.needed.update((id(storage), storage) for storage in storages)

    def unwanted(self) -> list[Tensor]:
        """A gradient that is the cotangent itself, or a step towards another, costs nothing."""
        return [t for t in self.suspects if id(t.untyped_storage()) not in self.needed]


class _Logger(_torch_private.TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, work: _Work) -> None:
        super().__init__()
        self._work = work

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first op imports torch._dynamo, which takes seconds.

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        leaves = leaves_of([args, list((kwargs or {}).values())])
        if op is not torch.ops.aten.detach.default:
            self._work.ops.append((op, [a.shape if isinstance(a, Tensor) else a for a in leaves]))
        results = tensors_among(leaves_of(result))
        self._work.suspects += [t for t in results if t.shape == self._work.sought]
        made = {id(t.untyped_storage()) for t in results}
        self._work.need([t for t in tensors_among(leaves) if made - {id(t.untyped_storage())}])
        return result


def _backward(
    run: Run, cotangents: dict[str, Tensor], wrt: list[str], sought: torch.Size | None
) -> _Work:
    work = _Work(sought)

    def watch(node: Any) -> Any:
        wanted = [following is not None for following, _ in node.next_functions]

        def hook(gradients: Sequence[Tensor | None], incoming: Sequence[Tensor | None]) -> None:
            pairs = list(zip(gradients, wanted, strict=True))
            work.need([*incoming, *(gradient for gradient, used in pairs if used)])
            work.suspects += [g for g, used in pairs if g is not None and not used]

        return node.register_hook(hook)

    copies = {name: cotangent.clone() for name, cotangent in cotangents.items()}
    with contextlib.ExitStack() as stack:
        for node in _custom_nodes(run):  # Some may belong to a graph that the user keeps.
            stack.callback(watch(node).remove)
        with _Logger(work):
            work.gradients = run.backward(copies, wrt)
    work.need(list(work.gradients.values()))
    return work


def _same(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape:
        return False
    one, other = (t.to(torch.promote_types(t.dtype, torch.float32)) for t in (one, other))
    return bool((one - other).norm() < _SAME_GRADIENT * other.norm())
