"""Other values for a sample, close enough to stay in the operator's domain."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from opvet._numerics import precision
from opvet._numerics.dice import Dice
from opvet._numerics.terrain import Terrain
from opvet._subject.copies import is_plain

# An eighth of each element's scale: far above rounding in any dtype.
_RUNG = -3
# A table of boxes or points has a handful of columns. Anything wider is data.
_MOST_COLUMNS = 16


def is_movable(tensor: Tensor) -> bool:
    return is_plain(tensor) and precision.is_measurable(tensor.dtype) and tensor.numel() > 0


def index_columns(tensor: Tensor) -> list[int]:
    """The columns of a table of floats that may hold indices, such as the image of each box."""
    if tensor.dim() != 2 or not 1 < tensor.shape[1] <= _MOST_COLUMNS or tensor.requires_grad:
        return []
    if not is_movable(tensor) or tensor.is_complex():
        return []
    table = precision.widened(tensor)
    whole = ((table % 1 == 0) & (table >= 0)).all(0)
    if whole.all():  # Masks and labels have the same range in every column.
        return [0] if table[:, 0].max() < table.max() > 1 else []
    return [column for column, is_whole in enumerate(whole.tolist()) if is_whole]


def nearby(tensors: Mapping[str, Tensor], dice: Dice, rung: int = _RUNG) -> dict[str, Tensor]:
    """New values for the floating-point tensors. Integers may be indices, and are left out."""
    moved = {}
    for name, tensor in tensors.items():
        if is_movable(tensor):
            terrain = Terrain(tensor)
            line = terrain.line(rung, torch.ones_like(terrain.like), None, rung, dice)
            moved[name] = line.point(1)
            if columns := index_columns(tensor):
                moved[name][:, columns] = tensor[:, columns]
    return moved


def jiggled(tensors: Mapping[str, Tensor], coarsest: torch.dtype, dice: Dice) -> dict[str, Tensor]:
    """As `nearby`, by two to four roundings of `coarsest`."""
    return nearby(tensors, dice, round(math.log2(torch.finfo(coarsest).eps)) + 1)
