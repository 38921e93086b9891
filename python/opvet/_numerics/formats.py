"""The number formats that a kernel may compute in, by how much they round."""

import math
from dataclasses import dataclass, replace

import torch

from opvet._numerics import precision

# Rounding is uniform in a spacing that averages 0.72 eps |x|, so its deviation is 0.72 / sqrt(12).
_NOISE_PER_EPS = 0.21
# Half way from bfloat16 to int8.
_MOST_UNQUANTISED = 0.004
# A quantiser that clips the top of each block has a slope below one, by this share of its noise.
# MXFP4 measures 0.3.
_CLIPPING = 0.4
# Truncating each of four operands loses this many noises.
_TRUNCATION = 8
# Few elements do not average a dead zone or a clipped value out. This many noises are left of one.
_NOISES_OF_ONE_ELEMENT = 6

# Rounding touches more than this share of the elements. A routing decision or a threshold makes a
# few jump.
ROUNDED_SHARE = 0.3
# Under a coarse format, a slice is only asked whether it is lost, or wrong by this much.
GROSS_SLICE_ERROR = 0.3


@dataclass(frozen=True)
class Format:
    """
    Attributes:
        noise: The rounding error of a tensor of normal values, relative to its norm.
        dtype: The measurable dtype that comes nearest to it.
    """

    name: str
    noise: float
    dtype: torch.dtype
    spelling: str  # As `precision` takes it.

    @property
    def is_quantised(self) -> bool:
        """Whether it has too few digits for a short step to show a slope."""
        return self.noise > _MOST_UNQUANTISED

    @property
    def log2_step(self) -> int:
        """A move of this share of each value's scale gives it another rounding error."""
        return min(round(math.log2(self.noise / _NOISE_PER_EPS)), -3)

    def bias(self, elements: int, noise: float | None = None) -> float:
        """The error of scale that sound rounding may leave in a tensor, or in its slope."""
        noise = self.noise if noise is None else noise
        share = _CLIPPING if self.is_quantised else _TRUNCATION
        few = _NOISES_OF_ONE_ELEMENT / math.sqrt(elements)
        least = precision.allowance(torch.bfloat16) if self.is_quantised else 0.0
        return least + max(share * self.noise, few * noise)

    def __str__(self) -> str:
        return self.name


def of_dtype(dtype: torch.dtype) -> Format:
    """Of a floating-point dtype of at least eight bits."""
    real = dtype.to_real()
    nearest = real if precision.is_measurable(real) else torch.bfloat16
    return Format(precision.name(real), _NOISE_PER_EPS * torch.finfo(real).eps, nearest, str(real))


FLOAT32, BFLOAT16 = of_dtype(torch.float32), of_dtype(torch.bfloat16)
TF32 = Format("TF32", of_dtype(torch.float16).noise, torch.float16, '"tf32"')
# Integers are scaled so that the largest value, about four deviations, is the largest code.
_INT8 = Format("int8", 4 / 127 / math.sqrt(12), torch.bfloat16, "torch.int8")
# For groups of 16 to 32, whose largest value is about 2.5 deviations. E2M1 measures the same.
FOUR_BITS = Format("4 bits", 0.11, torch.bfloat16, "torch.float4_e2m1fn_x2")
_NAMED = {"int8": _INT8, "uint8": _INT8}
_NAMED |= dict.fromkeys(["int4", "uint4", "float4_e2m1fn_x2"], FOUR_BITS)
# From the finest on. One of each size of noise is enough to name a measurement by.
BY_NOISE = (
    FLOAT32,
    TF32,
    BFLOAT16,
    _INT8,
    of_dtype(torch.float8_e4m3fn),
    of_dtype(torch.float8_e5m2),
    FOUR_BITS,
)


def parse(given: object) -> Format | None:
    """None if it is neither "tf32" nor a dtype that values are computed in."""
    if not isinstance(given, torch.dtype):
        return TF32 if isinstance(given, str) and given == "tf32" else None
    found = _NAMED.get(precision.name(given))
    # E8M0 holds only scales.
    if found is None and given.is_floating_point and given.is_signed:
        found = of_dtype(given)
    return found and replace(found, spelling=str(given))


def measured(noise: float) -> Format:
    """With that noise, and the name of the nearest."""
    return replace(min(BY_NOISE, key=lambda one: abs(math.log(noise / one.noise))), noise=noise)
