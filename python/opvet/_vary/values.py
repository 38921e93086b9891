"""Other values in the tensors. Any of these may leave the operator's domain."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opvet._subject.copies import as_like
from opvet._subject.sample import Sample
from opvet._vary import structure
from opvet._vary.variation import VALUE_CHECKS, Origin, Strain, Variation, stated

Change = Callable[[Tensor], Tensor]

# Past 88, exp overflows in float32; past 256, a square does in float16; past 709, exp in float64.
_LARGE = 300
_LARGE_IN_FLOAT64 = 1000
# Reaches the clamps and the thresholds, such as softplus's 20, and leaves elements on both sides.
_MODERATE = 16
# Brings a variance down to a usual epsilon.
_SMALL = 2.0**-9
# The ratio of mean to spread at which E[x^2] - E[x]^2 has lost most digits of its dtype.
_SHIFT = {torch.float64: 2.0**20, torch.float32: 2.0**10}
_SHIFT_IN_16_BITS = 16.0
_SENTINEL = re.compile(r"ignore|pad|blank")
_MOST_SINGLES = 3


class Idea(NamedTuple):
    names: list[str]
    state: str  # Completes "x is ...".
    change: Change
    strain: Strain | None = None


def derive(origin: Origin) -> Iterator[Variation]:
    tensors = {name: tensor.detach() for name, tensor in origin.tensors.items() if tensor.numel()}
    ideas = (
        *_fresh(origin, tensors),
        *_indices(origin, tensors),
        *_masks(tensors),
        *_magnitudes(origin, tensors),
    )
    for names, state, change, strain in ideas:
        if names:
            yield Variation(
                name="values",
                description=stated(names, state),
                make=partial(_changed, origin, names, change),
                checks=VALUE_CHECKS,
                trusted=False,
                strain=strain,
            )


def _changed(origin: Origin, names: list[str], change: Change) -> Sample:
    tensors = origin.tensors
    return origin.sample.replace(
        {name: as_like(tensors[name], change(tensors[name].detach().clone())) for name in names}
    )


def _fresh(origin: Origin, tensors: Mapping[str, Tensor]) -> Iterator[Idea]:
    dice = origin.dice("values")

    def random(tensor: Tensor) -> Tensor:
        if tensor.dtype == torch.bool:
            return dice.uniform(tensor.float()) < 0.5
        factor = dice.uniform(tensor.real.float(), 0.25, 1.0)
        return (factor * tensor if tensor.any() else factor).to(tensor.dtype)

    constants = [
        name
        for name, tensor in tensors.items()
        if structure.is_real_valued(tensor) or tensor.dtype == torch.bool
        if structure.is_constant(tensor) and (tensor.numel() > 1 or tensor.item() in (0, 1))
    ]
    yield Idea(constants, "random instead of constant", random)

    def signed(tensor: Tensor) -> Tensor:
        return tensor * dice.normal(tensor).sign()

    # On an accelerator, a failed assertion on the range of a value ends the process.
    for name in _data(origin, tensors)[:_MOST_SINGLES]:
        tensor = tensors[name]
        if tensor.is_cpu and not tensor.is_complex() and tensor.min() >= 0:
            yield Idea([name], "of mixed signs", signed)


def _indices(origin: Origin, tensors: Mapping[str, Tensor]) -> Iterator[Idea]:
    indices = [name for name, t in tensors.items() if structure.is_index(t) and t.numel() > 1]
    sentinels = {k: v for k, v in origin.settings.items() if type(v) is int and _SENTINEL.search(k)}
    for name in indices[:_MOST_SINGLES]:
        tensor = tensors[name]
        if structure.is_offsets(tensor):
            if len(tensor) > 2:
                yield Idea([name], "given an empty segment", partial(_set, slice(1, 2), 0))
            continue
        first = tensor.reshape(-1)[0].item()
        half = slice((tensor.numel() + 1) // 2 + (tensor.numel() == 2))
        yield Idea([name], "given repeated values", partial(_set, half, first))
        if tensor.min() > 0:
            yield Idea([name], "given a zero", partial(_set, slice(1), 0))
        for setting, value in sentinels.items():
            if tensor.is_cpu or value < 0:
                yield Idea([name], f"{setting} in part", partial(_set, slice(1, None, 2), value))
                yield Idea(
                    [name], f"{setting} throughout", partial(_set, slice(None), value), "degenerate"
                )


def _masks(tensors: Mapping[str, Tensor]) -> Iterator[Idea]:
    for name, tensor in tensors.items():
        if tensor.dtype == torch.bool and tensor.dim():
            # Either value may be the one that hides.
            for value in sorted({False, True} - structure.uniform_rows(tensor)):
                yield Idea(
                    [name], f"{value} along a whole row", partial(_set_row, value), "degenerate"
                )
        elif structure.masked(tensor) is not None and tensor.dim():
            yield Idea(
                [name],
                "masked along a whole row",
                partial(_set_row, tensor.min().item()),
                "degenerate",
            )


def _magnitudes(origin: Origin, tensors: Mapping[str, Tensor]) -> Iterator[Idea]:
    data = [name for name in _data(origin, tensors) if tensors[name].dim()]
    for name in data[:_MOST_SINGLES]:
        yield Idea([name], "zero along a whole row", partial(_set_row, 0), "degenerate")
    # Values in [0, 1] may be probabilities, which are not scaled.
    unbounded = [
        n for n in data if tensors[n].is_complex() or tensors[n].sub(0.5).abs().max() > 0.5
    ]
    for name in unbounded[:1]:
        dtype = tensors[name].dtype.to_real()
        # Values within [-1, 1] may be cosines, for which NaN is the right answer.
        beyond_one = tensors[name].abs().max() > 1
        large = _LARGE_IN_FLOAT64 if dtype == torch.float64 else _LARGE
        shift = _SHIFT.get(dtype, _SHIFT_IN_16_BITS)
        yield Idea([name], f"{_MODERATE} times as large", partial(torch.mul, other=_MODERATE))
        yield Idea(
            [name],
            f"{large} times as large",
            partial(torch.mul, other=large),
            "large" if beyond_one else None,
        )
        yield Idea([name], f"{1 / _SMALL:g} times as small", partial(torch.mul, other=_SMALL))
        yield Idea([name], f"shifted by {shift:.0f}", partial(torch.add, other=shift))


def _data(origin: Origin, tensors: Mapping[str, Tensor]) -> list[str]:
    return [
        name
        for name, tensor in tensors.items()
        if name not in origin.subject.module_tensors and structure.is_real_valued(tensor)
        if not structure.is_discrete(tensor) and not structure.is_delicate(tensor)
    ]


def _set(where: slice, value: float, tensor: Tensor) -> Tensor:
    dense = tensor.contiguous()
    dense.view(-1)[where] = value
    return dense


def _set_row(value: float, tensor: Tensor) -> Tensor:
    return _set(slice(-tensor.shape[-1], None), value, tensor)
