"""What a trace leaves behind: a torch.fx graph, with notes on its nodes. It holds no activation."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, fx

from opvet._graph.sizes import Assumptions, Size, example_of, frozen
from opvet._numerics.structure import is_plain

Phase = Literal["forward", "backward"]


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """None for sparse tensors and torch.func's wrappers. A storage keeps its Python identity."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return None


@dataclass(frozen=True)
class Layout:
    """A tensor without its data."""

    shape: tuple[int | Size, ...]
    strides: tuple[int | Size, ...] | None  # None unless it is strided.
    offset: int | Size
    dtype: torch.dtype
    device: torch.device
    example_shape: torch.Size

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        strided = tensor.layout == torch.strided
        return cls(
            tuple(map(frozen, tensor.shape)),
            tuple(map(frozen, tensor.stride())) if strided else None,
            frozen(tensor.storage_offset()) if strided else 0,
            tensor.dtype,
            tensor.device,
            torch.Size(map(example_of, tensor.shape)),
        )


def kind_of(tensor: Tensor) -> str:
    """Names its class, layout or lazy flags, which decide the ops that PyTorch picks for it."""
    if not is_plain(tensor):
        return f"a {type(tensor).__name__} with layout {tensor.layout}"
    flags = {"conjugated": tensor.is_conj(), "negated": tensor.is_neg()}
    lazy = " ".join(name for name, is_set in flags.items() if is_set)
    return f"a lazily {lazy} tensor" if lazy else "a plain tensor"


def sharing(tensors: Sequence[Tensor]) -> list[int]:
    """For each tensor, the position of the first that has the same storage."""
    first: dict[int, int] = {}
    storages = [storage_of(tensor) for tensor in tensors]
    return [i if s is None else first.setdefault(id(s), i) for i, s in enumerate(storages)]


@dataclass
class Note:
    """All that is known of an fx node. One with no `op` is plumbing, and is never shown."""

    phase: Phase
    op: str | None = None
    opaque: bool = False
    # Kernels ask about these two, and otherwise keep nothing for backward: LSTM's, sparse.mm's.
    grad_mode: bool = False
    requires_grad: Collection[fx.Node] = ()  # Among the arguments.
    results: list[fx.Node] = field(default_factory=list)  # The tensors that the op makes or writes.
    layout: Layout | None = None  # If the node is a tensor.
    label: str = ""  # What to call that tensor, if it is a placeholder or is verified.
    verified: bool = False  # Its shape does not follow from its inputs', so each run compares it.
    expected: tuple[Any, str] | None = None  # A number that went into Python, and the line.


def note(node: fx.Node) -> Note:
    found: Note = node.meta["opvet"]
    return found


@dataclass(frozen=True)
class Branches:
    """The target of a torch.cond's node. Each graph has a placeholder for each tensor operand."""

    graphs: tuple[fx.Graph, fx.Graph]  # True, then false.

    def __call__(self) -> None:
        raise TypeError("the interpreter runs the branches")


@dataclass
class Program:
    """Placeholders stand for the inputs and the given seeds, and get_attr nodes for constants."""

    graph: fx.Graph = field(default_factory=fx.Graph)
    constants: list[Tensor] = field(default_factory=list)  # A get_attr's target is an index.
    assumptions: Assumptions = field(default_factory=Assumptions)
    writes_inputs: bool = False
    inputs: list[fx.Node] = field(default_factory=list)
    outputs: list[fx.Node] = field(default_factory=list)
    seeds: list[fx.Node | None] = field(default_factory=list)
    gradients: list[fx.Node | None] = field(default_factory=list)
    held: list[fx.Node] = field(default_factory=list)  # By autograd, when forward ends.
    # For the tensors of forward: which storage each lies in, and the size of that in bytes.
    storages: dict[fx.Node, tuple[int, int]] = field(default_factory=dict)
