"""The other floating dtypes, mixed precision, and the other width of index."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from opvet._numerics import precision
from opvet._subject import interpreter
from opvet._subject.copies import as_like
from opvet._subject.sample import Sample
from opvet._vary.structure import is_delicate
from opvet._vary.variation import EVERY_CHECK, Origin, Variation, stated

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_OTHER_WIDTH = {torch.int64: torch.int32, torch.int32: torch.int64}


def derive(origin: Origin) -> Iterator[Variation]:
    floats = {n: t for n, t in origin.tensors.items() if precision.is_measurable(t.dtype)}
    if floats:
        # Where the example mixes dtypes, the wider tensors are statistics or master weights.
        main = precision.coarsest(tensor.dtype for tensor in floats.values())
        names = [name for name, tensor in floats.items() if tensor.dtype.to_real() == main]
        delicate = any(is_delicate(floats[name]) for name in names)
        for dtype in _FLOATS:
            if dtype != main and not (dtype.itemsize < 4 and _has_complex(origin)):
                wider = dtype.itemsize > main.itemsize
                yield _retyped(origin, names, main, dtype, EVERY_CHECK, wider or not delicate)
        if len(names) > 1 and main.itemsize >= 4 and not _has_complex(origin):
            mixed = ("backward", "compile")
            yield _retyped(origin, names[:1], main, torch.bfloat16, mixed, trusted=False)
    for old, new in _OTHER_WIDTH.items():
        names = [name for name, tensor in origin.tensors.items() if tensor.dtype == old]
        if floats and names and all(_fits(origin.tensors[name], new) for name in names):
            yield _retyped(origin, names, old, new, ("memory", "layout", "compile"), trusted=False)


def narrowed(origin: Origin, variation: Variation, dtype: torch.dtype) -> Iterator[Variation]:
    """Its strain again in 16 bits, where it tells most. Only a reference can say what is due."""
    floats = {n: t.dtype for n, t in origin.tensors.items() if precision.is_measurable(t.dtype)}
    if not origin.has_reference or _has_complex(origin) or dtype in floats.values():
        return
    main = precision.coarsest(floats.values())
    if names := [name for name, own in floats.items() if own == main]:
        yield dataclasses.replace(
            variation,
            description=f"{variation.description}, in {str(dtype).removeprefix('torch.')}",
            make=lambda: _converted(variation.make(), names, dtype, {}),
            checks=("reference",),
            trusted=False,
            obstacle=_obstacle(dtype),
        )


def _obstacle(dtype: torch.dtype) -> str | None:
    lacking = dtype == torch.bfloat16 and interpreter.in_use()
    return "Triton's interpreter has no bfloat16 arithmetic" if lacking else None


def _has_complex(origin: Origin) -> bool:
    return any(tensor.is_complex() for tensor in origin.tensors.values())


def _fits(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)


def _retyped(
    origin: Origin,
    names: list[str],
    old: torch.dtype,
    new: torch.dtype,
    checks: tuple[str, ...],
    trusted: bool,
) -> Variation:
    arguments = {name: new for name, value in origin.scalars.items() if value is old}
    return Variation(
        name="dtypes",
        description=stated(names, str(new).removeprefix("torch.")),
        make=partial(_converted, origin.sample, names, new, arguments),
        checks=checks,
        trusted=trusted,
        growth=max(1, new.itemsize / old.itemsize),
        same_values=not new.is_floating_point,
        obstacle=_obstacle(new),
    )


def _converted(
    sample: Sample, names: list[str], dtype: torch.dtype, arguments: Mapping[str, Any]
) -> Sample:
    changes = dict(arguments)
    for name in names:
        tensor = sample.values[name]
        values = tensor.detach().to(dtype.to_complex() if tensor.is_complex() else dtype)
        changes[name] = as_like(tensor, values)
    return sample.replace(changes)
