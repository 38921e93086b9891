"""Enough of Triton to run the kernels in cases/ without a GPU. A pointer is into flat memory."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch


@dataclass
class Pointer:
    memory: torch.Tensor
    offset: torch.Tensor

    def __add__(self, offset):
        return Pointer(self.memory, self.offset + offset)


def _pointer(value):
    is_tensor = isinstance(value, torch.Tensor)
    return Pointer(value.data.view(-1), torch.tensor(0)) if is_tensor else value


class jit:
    def __init__(self, kernel):
        self._kernel = kernel

    def __call__(self, *args):
        return self._kernel(*args)

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self._kernel(
            *map(_pointer, args), **{name: _pointer(value) for name, value in kwargs.items()}
        )


def _load(pointer, mask=True):
    return pointer.memory[pointer.offset * mask]


def _store(pointer, value, mask=True):
    offset, value, mask = torch.broadcast_tensors(
        pointer.offset, *map(torch.as_tensor, (value, mask))
    )
    pointer.memory[offset[mask]] = value[mask].to(pointer.memory.dtype)


language = SimpleNamespace(
    arange=torch.arange,
    atomic_add=lambda pointer, value: _store(pointer, _load(pointer) + value),
    constexpr=object,
    load=_load,
    program_id=lambda axis: 0,
    store=_store,
)
