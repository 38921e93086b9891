"""Other strides and offsets for the cotangents, which the rest of a model chooses."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from opvet._subject.copies import is_plain
from opvet._vary import strides
from opvet._vary.variation import Origin, Variation


def derive(origin: Origin) -> Iterator[Variation]:
    miniatures = [
        torch.zeros([min(size, 2) for size in result.shape], dtype=result.dtype)
        for result in origin.results.values()
        if result.requires_grad and is_plain(result) and result.numel()
    ]
    for layout in strides.OF_COTANGENTS:
        if any(layout.lay(miniature) is not None for miniature in miniatures):
            yield Variation(
                name="cotangents",
                description=f"the cotangent is {layout.description}",
                make=lambda: origin.sample,
                checks=("layout",),
                trusted=True,
                growth=layout.growth,
                same_values=layout.same_values,
                lay_cotangent=partial(_lay, layout),
            )


def _lay(layout: strides.Layout, cotangent: Tensor) -> Tensor:
    laid = layout.lay(cotangent) if is_plain(cotangent) and cotangent.numel() else None
    return cotangent if laid is None else laid
