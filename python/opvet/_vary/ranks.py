"""One more leading dimension, as when [rows, features] becomes [batch, rows, features]."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from opvet._numerics import precision
from opvet._numerics.difference import difference
from opvet._numerics.nearby import is_movable, nearby
from opvet._subject.copies import as_like
from opvet._subject.sample import Sample
from opvet._vary import structure
from opvet._vary.variation import Origin, Variation

_BATCH = 2


def derive(origin: Origin) -> Iterator[Variation]:
    """Only where forward takes it for a batch. A kernel that checks no rank is left alone."""
    own = origin.subject.module_tensors
    arrays = {n: t for n, t in origin.tensors.items() if n not in own and t.dim() and t.numel()}
    if not arrays or not origin.on_cpu or not origin.affords(_BATCH):
        return
    first, model = next(iter(arrays.items()))
    alike = tuple(name for name, tensor in arrays.items() if len(tensor) == len(model))
    for names in dict.fromkeys([alike, (first,)]):
        make = partial(_stacked, origin, names)
        if _is_taken_for_a_batch(origin, make()):
            yield Variation(
                name="sizes",
                description=", ".join(f"{n} is {[_BATCH, *arrays[n].shape]}" for n in names)
                + " (with one more dimension)",
                make=make,
                checks=("gradient", "reference", "compile"),
                trusted=False,
                growth=_BATCH,
            )
            return


def _stacked(origin: Origin, names: tuple[str, ...]) -> Sample:
    tensors = {name: origin.tensors[name].detach() for name in names}
    free = {
        name: tensor
        for name, tensor in tensors.items()
        if is_movable(tensor)
        and not (structure.is_discrete(tensor) or structure.is_delicate(tensor))
    }
    others = tensors | nearby(free, origin.dice("ranks"))
    stacks = {name: torch.stack([tensor, others[name]]) for name, tensor in tensors.items()}
    return origin.sample.replace({k: as_like(origin.tensors[k], v) for k, v in stacks.items()})


def _is_taken_for_a_batch(origin: Origin, sample: Sample) -> bool:
    name, usual = next(iter(origin.results.items()), ("", None))
    run = origin.attempt(sample) if usual is not None and is_movable(usual) else None
    result: Tensor | None = run.results.get(name) if run else None
    if usual is None or result is None or result.shape != (_BATCH, *usual.shape):
        return False
    return difference(result[0], usual, [], precision.coarsest([usual.dtype])) is None
