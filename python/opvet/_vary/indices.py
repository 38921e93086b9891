"""Other values in the tensors of indices, labels and lengths."""

import re
from collections.abc import Iterator, Mapping
from functools import partial

from torch import Tensor

from opvet._vary import structure
from opvet._vary.ideas import MOST_TENSORS, Idea, filled
from opvet._vary.variation import Origin

_SENTINEL = re.compile(r"ignore|pad|blank")
_LABELS = re.compile(r"label|target")
_IGNORED_LABEL = -100  # The default of PyTorch's losses, which kernels hard-code.


def ideas(origin: Origin, tensors: Mapping[str, Tensor]) -> Iterator[Idea]:
    indices = [name for name, t in tensors.items() if structure.is_index(t) and t.numel() > 1]
    for name in indices[:MOST_TENSORS]:
        tensor = tensors[name]
        if not structure.is_offsets(tensor):
            yield from _rearranged(name, tensor)
            yield from _special(origin, name, tensor)
        elif len(tensor) > 2:
            yield Idea([name], "given an empty segment", partial(filled, slice(1, 2), 0))
            if len(tensor.diff().unique()) == 1 and tensor[1] > 1:
                uneven = partial(filled, slice(1, 2), int(tensor[1]) // 2)
                yield Idea([name], "given segments of unequal length", uneven)


def _rearranged(name: str, tensor: Tensor) -> Iterator[Idea]:
    first = int(tensor.reshape(-1)[0])
    if structure.is_constant(tensor):
        if first > 1:
            yield Idea([name], "halved in part", partial(filled, slice(1, None, 2), first // 2))
        return
    half = slice((tensor.numel() + 1) // 2 + (tensor.numel() == 2))
    yield Idea([name], "given repeated values", partial(filled, half, first))
    # A roll, unlike a flip, makes a permutation that is not its own inverse.
    for dim in structure.sorted_dims(tensor)[-1:]:
        yield Idea([name], "out of order", partial(Tensor.roll, shifts=1, dims=dim))


def _special(origin: Origin, name: str, tensor: Tensor) -> Iterator[Idea]:
    if tensor.min() > 0:
        yield Idea([name], "given a zero", partial(filled, slice(1), 0))
    sentinels = {k: v for k, v in origin.settings.items() if type(v) is int and _SENTINEL.search(k)}
    for setting, value in sentinels.items():
        if tensor.is_cpu or value < 0:
            yield Idea([name], f"{setting} in part", partial(filled, slice(1, None, 2), value))
            everywhere = partial(filled, slice(None), value)
            yield Idea([name], f"{setting} throughout", everywhere, "degenerate")
    if not sentinels and tensor.min() >= 0:
        value = _IGNORED_LABEL if _LABELS.search(name) else -1
        yield Idea([name], f"given a {value}", partial(filled, slice(1), value), guessed=True)
