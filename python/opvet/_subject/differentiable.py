"""The subject as a function of one of its inputs, with that input's gradient."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from opvet._subject.copies import as_like, is_plain
from opvet._subject.sample import Sample
from opvet._subject.subject import BackwardRaised, Run, Subject


@dataclass(frozen=True)
class Partial:
    """One forward. `pullback` can be called once."""

    run: Run
    name: str

    @property
    def values(self) -> Mapping[str, Tensor]:
        return self.run.differentiable

    def pullback(self, cotangents: Mapping[str, Tensor]) -> Tensor | None:
        """Zero for no gradient, and None if backward raised."""
        leaf = self.run.inputs[self.name].leaf
        try:
            gradient = self.run.backward(filled(self.run, cotangents), [self.name])[self.name]
        except BackwardRaised:
            return None
        return torch.zeros_like(leaf) if gradient is None else gradient


def evaluate(subject: Subject, sample: Sample, name: str, values: Tensor) -> Partial:
    """Runs with other values for one input. Raises ForwardRaised."""
    return Partial(subject.run(with_values(sample, {name: values})), name)


def with_values(sample: Sample, values: Mapping[str, Tensor]) -> Sample:
    """Other values for some tensors, in the same roles and, where it can be, the same layouts."""
    return sample.replace(
        {
            name: as_like(sample.values[name], _laid_out_like(sample.values[name], new))
            for name, new in values.items()
        }
    )


def filled(run: Run, cotangents: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Adds zeros for the results that are left out, and matches the layout of sparse ones."""
    every = {}
    for name, result in run.differentiable.items():
        cotangent = cotangents[name] if name in cotangents else torch.zeros_like(result)
        if result.layout != torch.strided and cotangent.layout == torch.strided:
            cotangent = cotangent.sparse_mask(result.detach())
        every[name] = cotangent
    return every


def _laid_out_like(model: Tensor, values: Tensor) -> Tensor:
    if not is_plain(model) or model.shape != values.shape or _overlaps_itself(model):
        return values
    storage = model.untyped_storage()
    whole = model.is_contiguous() and storage.nbytes() == model.nbytes
    if whole or model.dtype != values.dtype:
        return values.contiguous() if model.is_contiguous() else values
    twin = torch.empty(0, dtype=model.dtype, device=model.device)
    twin.set_(storage.clone(), model.storage_offset(), model.shape, model.stride())
    return twin.copy_(values)


def _overlaps_itself(tensor: Tensor) -> bool:
    """False only if each stride clears all the smaller ones."""
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False
