"""Other strides and offsets for the inputs: one at a time, and then all together."""

import re
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from opvet._subject.copies import as_like
from opvet._subject.sample import Sample
from opvet._vary import strides
from opvet._vary.variation import MOST_SINGLES, Origin, Variation, stated

# An operator that is told where the elements lie is entitled to believe it.
_ADDRESSING = re.compile(r"stride_|_stride|strides|storage_offset|^ld[a-z]$")


def derive(origin: Origin) -> Iterator[Variation]:
    told = "strided" in origin.subject.name or any(map(_ADDRESSING.search, origin.sample.values))
    tensors = {name: tensor for name, tensor in origin.tensors.items() if tensor.numel()}
    for layout in strides.OF_INPUTS:
        # PyTorch itself refuses to write to a tensor whose elements overlap.
        spared = () if layout.same_values else (*origin.writable, *origin.subject.module_tensors)
        fitting = [
            name
            for name, tensor in tensors.items()
            if name not in spared and layout.lay(_miniature(tensor)) is not None
        ]
        singles = [[name] for name in fitting[:MOST_SINGLES] if len(fitting) > 1]
        for chosen in filter(None, [*singles, fitting]):
            checks = ["layout", "mutation", "alias"]
            if chosen is fitting:
                checks += ["memory"] * (layout.growth > 1)
                # A random operator may draw in memory order, so its answers cannot be compared.
                checks += ["gradient"] * origin.is_random
            yield Variation(
                name="layouts",
                description=stated(chosen, layout.description),
                make=partial(_laid_out, origin.sample, {n: tensors[n] for n in chosen}, layout),
                checks=(*checks, "compile"),
                trusted=not told,
                growth=layout.growth,
                same_values=layout.same_values,
            )


def _miniature(tensor: Tensor) -> Tensor:
    """Enough of it to tell whether a layout applies, before the budget has allowed a copy."""
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return tensor[(slice(2),) * tensor.dim()].detach()
    return torch.zeros([min(size, 2) for size in tensor.shape], dtype=tensor.dtype)


def _laid_out(sample: Sample, tensors: Mapping[str, Tensor], layout: strides.Layout) -> Sample:
    laid = {name: layout.lay(tensor) for name, tensor in tensors.items()}
    return sample.replace({k: as_like(tensors[k], v) for k, v in laid.items() if v is not None})
