"""Other values in the tensors. Any of these may leave the operator's domain."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from opvet._subject.copies import as_like
from opvet._subject.sample import Sample
from opvet._vary import dtypes, indices, structure
from opvet._vary.ideas import MOST_TENSORS, Idea, filled, with_last_row
from opvet._vary.variation import Origin, Strain, Variation, stated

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
_ADDITIVE_MASK = re.compile(r"mask|bias")
_NUMERIC = ("gradient", "reference")


def derive(origin: Origin) -> Iterator[Variation]:
    tensors = {name: tensor.detach() for name, tensor in origin.tensors.items() if tensor.numel()}
    data = [
        name
        for name, tensor in tensors.items()
        if name not in origin.subject.module_tensors and structure.is_real_valued(tensor)
        if not structure.is_discrete(tensor) and not structure.is_delicate(tensor)
    ]
    arrays = {name: tensors[name] for name in data[:MOST_TENSORS] if tensors[name].dim()}
    for idea in (
        *_fresh(origin, tensors, data),
        *indices.ideas(origin, tensors),
        *_masks(tensors),
        *_degenerate(origin, arrays),
        *_magnitudes(arrays),
    ):
        make = partial(_changed, origin, idea)
        if not idea.names or (idea.guessed and not origin.provides_for(make())):
            continue
        variation = Variation(
            name="values",
            description=stated(idea.names, idea.state),
            make=make,
            checks=idea.checks,
            trusted=False,
            strain=idea.strain,
        )
        yield variation
        if idea.strain == "large" and idea.names == data[:1]:
            yield from dtypes.narrowed(origin, variation, torch.float16)


def _changed(origin: Origin, idea: Idea) -> Sample:
    chosen = {name: origin.tensors[name] for name in idea.names}
    return origin.sample.replace(
        {name: as_like(t, idea.change(t.detach().clone())) for name, t in chosen.items()}
    )


def _fresh(origin: Origin, tensors: Mapping[str, Tensor], data: list[str]) -> Iterator[Idea]:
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
    together = Idea(constants, "random instead of constant", random)
    yield together
    # One of them may have to be constant, and the rest should not go untried for that.
    if len(constants) > 1 and origin.attempt(_changed(origin, together)) is None:
        yield from (together._replace(names=[name]) for name in constants[:MOST_TENSORS])

    def disturbed(tensor: Tensor) -> Tensor:
        return tensor + dice.normal(tensor) / (4 * math.sqrt(tensor.shape[-1]))

    identities = [name for name, tensor in tensors.items() if structure.is_identity(tensor)]
    yield Idea(identities, "random instead of the identity", disturbed)

    def signed(tensor: Tensor) -> Tensor:
        return tensor * dice.normal(tensor).sign()

    # On an accelerator, a failed assertion on the range of a value ends the process.
    for name in data[:MOST_TENSORS]:
        tensor = tensors[name]
        if tensor.is_cpu and not tensor.is_complex() and tensor.min() >= 0:
            yield Idea([name], "of mixed signs", signed)


def _masks(tensors: Mapping[str, Tensor]) -> Iterator[Idea]:
    for name, tensor in tensors.items():
        if not tensor.dim():
            continue
        hiding: dict[str, float] = {}
        if tensor.dtype == torch.bool:  # Either value may be the one that hides.
            hiding = {str(v): v for v in sorted({False, True} - structure.uniform_rows(tensor))}
        elif structure.masked(tensor) is not None:
            hiding = {"masked": tensor.min().item()}
        for state, value in hiding.items():
            change = partial(with_last_row, value)
            yield Idea([name], f"{state} along a whole row", change, "degenerate")
        unused = tensor.is_floating_point() and tensor.dim() > 1 and not tensor.float().any()
        if unused and _ADDITIVE_MASK.search(name) and structure.is_real_valued(tensor):
            # PyTorch's softmax gives NaN for such a row, so that alone is no breakdown.
            yield Idea([name], "-inf along a whole row", partial(with_last_row, -math.inf))
            hiding = {"-inf": -math.inf}
        if tensor.dtype == torch.bool:
            hiding = {"False": False, "True": True}
        for state, value in hiding.items() if tensor.shape[-1] > 2 else ():
            other = not value if tensor.dtype == torch.bool else 0.0
            change = partial(_left_padded, value, other)
            yield Idea([name], f"{state} in all of a row but its end", change, checks=_NUMERIC)


def _left_padded(padding: float, end: float, tensor: Tensor) -> Tensor:
    """A kernel that goes through the row block by block meets whole blocks with nothing in them."""
    return filled(slice(-1, None), end, with_last_row(padding, tensor))


def _degenerate(origin: Origin, arrays: Mapping[str, Tensor]) -> Iterator[Idea]:
    for name, tensor in arrays.items():
        if tensor.numel() > tensor.shape[-1]:
            yield Idea([name], "zero in its first element and last row", _zeroed, "degenerate")
            continue
        yield Idea([name], "zero throughout", Tensor.zero_, "degenerate")
        if name == next(iter(arrays)) and tensor.numel() > 1:
            yield Idea([name], "given a zero", partial(filled, slice(1), 0), "degenerate", _NUMERIC)

    moving = [
        n for n, t in arrays.items() if origin.tensors[n].requires_grad and not t.is_complex()
    ]
    models = {(arrays[name].shape, arrays[name].dtype): arrays[name] for name in reversed(moving)}

    def tied(tensor: Tensor) -> Tensor:
        model = models[tensor.shape, tensor.dtype]
        return model.sign() * model.abs().mean()

    yield Idea(moving, "full of equal values", tied, "tied", ("gradient",))


def _zeroed(tensor: Tensor) -> Tensor:
    return filled(slice(1), 0, with_last_row(0, tensor))


def _magnitudes(arrays: Mapping[str, Tensor]) -> Iterator[Idea]:
    # Values in [0, 1] may be probabilities, which are not scaled.
    unbounded = [n for n, t in arrays.items() if t.is_complex() or t.sub(0.5).abs().max() > 0.5]
    for names in filter(None, (unbounded[:1], unbounded[1:])):
        dtype = arrays[names[0]].dtype.to_real()
        # Values within [-1, 1] may be cosines, for which NaN is the right answer.
        beyond_one = all(arrays[name].abs().max() > 1 for name in names)
        large = _LARGE_IN_FLOAT64 if dtype == torch.float64 else _LARGE
        yield Idea(names, f"{_MODERATE} times as large", partial(torch.mul, other=_MODERATE))
        scaled = partial(torch.mul, other=large)
        strain: Strain | None = "large" if beyond_one else None
        yield Idea(names, f"{large} times as large", scaled, strain, _NUMERIC)
        if names[0] != unbounded[0]:
            continue
        shrunk = partial(torch.mul, other=_SMALL)
        yield Idea(names, f"{1 / _SMALL:g} times as small", shrunk, checks=_NUMERIC)
        shift = _SHIFT.get(dtype, _SHIFT_IN_16_BITS)
        shifted = partial(torch.add, other=shift)
        yield Idea(names, f"shifted by {shift:.0f}", shifted, "cancelling", _NUMERIC)
        if beyond_one and arrays[names[0]].real.min() < 0:
            # As when a running maximum starts at zero, or a block is padded with zeros.
            lowered = partial(torch.sub, other=large)
            yield Idea(names, f"shifted by -{large}", lowered, "large", ("reference",))
