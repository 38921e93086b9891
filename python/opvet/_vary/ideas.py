"""The form in which other values for some tensors are proposed."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from opvet._vary.variation import Strain

# Ideas that take one tensor at a time take no more than this many.
MOST_TENSORS = 3
# Other values may take other branches, which write, allocate and return otherwise.
BRANCHING = ("memory", "mutation", "alias", "backward", "gradient", "reference", "compile")


class Idea(NamedTuple):
    names: list[str]
    state: str  # Completes "x is ...".
    change: Callable[[Tensor], Tensor]  # It is given a copy.
    strain: Strain | None = None
    checks: tuple[str, ...] = BRANCHING
    guessed: bool = False  # It is tried only if the operator is seen to provide for it.


def filled(where: slice, value: float, tensor: Tensor) -> Tensor:
    dense = tensor.contiguous()
    dense.view(-1)[where] = value
    return dense


def with_last_row(value: float, tensor: Tensor) -> Tensor:
    return filled(slice(-tensor.shape[-1], None), value, tensor)
