"""One tensor passed for two arguments of the same shape and dtype."""

import itertools
from collections.abc import Iterator
from functools import partial

from opvet._vary.variation import MOST_SINGLES, Origin, Variation


def derive(origin: Origin) -> Iterator[Variation]:
    tensors = {
        name: tensor
        for name, tensor in origin.tensors.items()
        if name not in origin.subject.module_tensors and tensor.numel()
    }
    outputs = set(origin.writable)
    pairs = [
        (first, second)
        for (first, a), (second, b) in itertools.combinations(tensors.items(), 2)
        if (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
        # Two outputs cannot both be held in one tensor, and one index is not valid for another.
        and not {first, second} <= outputs
        and (a.is_floating_point() or a.is_complex())
    ]
    for pair in pairs[:MOST_SINGLES]:
        # An output's values mean nothing, so it is the one that is replaced.
        kept, replaced = sorted(pair, key=outputs.__contains__)
        yield Variation(
            name="twice",
            description=f"{kept} is also passed as {replaced}",
            make=partial(origin.sample.replace, {replaced: tensors[kept]}),
            checks=("alias",),
            # Many kernels rule out an output that overlaps an input, and few of them say so.
            trusted=replaced not in outputs,
            twice=(kept, replaced),
        )
