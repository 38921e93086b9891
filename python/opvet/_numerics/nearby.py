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


def is_movable(tensor: Tensor) -> bool:
    return is_plain(tensor) and precision.is_measurable(tensor.dtype) and tensor.numel() > 0


def nearby(tensors: Mapping[str, Tensor], dice: Dice, rung: int = _RUNG) -> dict[str, Tensor]:
    """New values for the floating-point tensors. Integers may be indices, and are left out."""
    moved = {}
    for name, tensor in tensors.items():
        if is_movable(tensor):
            terrain = Terrain(tensor)
            line = terrain.line(rung, torch.ones_like(terrain.like), None, rung, dice)
            moved[name] = line.point(1)
    return moved


def jiggled(tensors: Mapping[str, Tensor], coarsest: torch.dtype, dice: Dice) -> dict[str, Tensor]:
    """As `nearby`, by two to four roundings of `coarsest`."""
    return nearby(tensors, dice, round(math.log2(torch.finfo(coarsest).eps)) + 1)
