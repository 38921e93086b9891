"""The same sample in a wider dtype."""

from typing import Any

import torch
from torch import Tensor

from opvet._subject.copies import as_like
from opvet._subject.sample import Sample


def wider(dtype: torch.dtype) -> torch.dtype:
    """The next dtype up, of the same kind. The widest is its own."""
    real = torch.float32 if dtype.to_real().itemsize < 4 else torch.float64
    return real.to_complex() if dtype.is_complex else real


def widen(sample: Sample, narrowest: torch.dtype) -> Sample:
    """Lifts every floating-point tensor, and dtype argument, to at least `wider(narrowest)`."""
    target = wider(narrowest)

    def lifted(dtype: torch.dtype) -> torch.dtype:
        inexact = dtype.is_floating_point or dtype.is_complex
        if not inexact or dtype.to_real().itemsize >= target.itemsize:
            return dtype
        return target.to_complex() if dtype.is_complex else target

    changes: dict[str, Any] = {
        name: lifted(value) for name, value in sample.values.items() if type(value) is torch.dtype
    }
    for name, tensor in sample.tensors.items():
        if lifted(tensor.dtype) != tensor.dtype:
            changes[name] = _converted(tensor, lifted(tensor.dtype))
    return sample.replace(changes)


def _converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return as_like(tensor, tensor.detach().to(dtype))
