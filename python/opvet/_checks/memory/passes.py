"""One forward and backward with a given poison in all memory that is not the operator's to read."""

import gc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opvet._compare.trial import Trial
from opvet._core import guard
from opvet._core.copies import address_of, extent
from opvet._core.executor import Answer, Raised
from opvet._core.fences import Fences
from opvet._core.guard import Part, Poison
from opvet._core.key import Key
from opvet._hooks import frames
from opvet._model.finding import Location
from opvet._numerics.structure import is_plain


@dataclass(frozen=True)
class Allocation:
    serial: int
    size: int
    builtin_operator: str  # The one of PyTorch's operators that made it, if any.
    custom_operator: str
    site: Location | None  # The innermost line of the user's Python.
    holds: Key | None  # The input or cotangent that opvet made it for.

    @property
    def left_to_caller(self) -> bool:
        """Whether whoever asked for it must fill it, as with torch.empty and unlike torch.add."""
        operator = self.builtin_operator
        return not operator or "empty" in operator or "resize" in operator


@dataclass(frozen=True)
class Breach:
    phase: str  # "forward" or "backward"
    key: Key | None  # None for a buffer that is no input, cotangent, result or gradient.
    size: int  # In bytes, as are `begin` and `end`, which count from the buffer's start.
    begin: int
    end: int
    itemsize: int | None = None
    serial: int | None = None  # None if the write stayed within a tensor's storage.


@dataclass
class Pass:
    answer: Answer = field(default_factory=dict)
    raised: tuple[str, type] | None = None  # The phase, and the type of the exception.
    failure: str | None = None  # The same in words.
    finished_forward: bool = False
    breaches: list[Breach] = field(default_factory=list)
    allocations: dict[int, Allocation] = field(default_factory=dict)  # Only if it was traced.
    guard: Any = None


class PassRunner:
    """Runs passes over one trial."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        comparator, tensors = trial.comparator, trial.case.tensors
        self.cotangents = (
            trial.case.select_cotangents(comparator.cotangents())
            if comparator.has_gradients
            else {}
        )
        on_devices = any(not t.is_cpu for t in [*tensors.values(), *comparator.answer.values()])
        self.devices = on_devices or guard.cpu_as_device
        # resize_ would grow into a lengthened storage.
        writes = trial.observation.effects.writes
        self.unfenced = {write.argument for write in writes if write.change == "metadata"}
        # What lies between the elements of the user's own tensors is the user's data.
        self._users_storages = {
            address_of(tensor)
            for tensor in trial.subject.example.tensors.values()
            if is_plain(tensor)
        }
        self._holds: Key | None = None

    def run(self, poison: Poison, select: Callable[[Allocation], Part] | None = None) -> Pass:
        """With `select`, the pass is traced, and only the parts that it picks are poisoned."""
        if select:
            gc.collect(0)  # The collector is paused, and tracing a fault takes many passes.
        result = Pass()
        allocations = result.allocations  # The guard keeps `choose`, which must not keep the guard.

        def choose(serial: int, size: int, builtin: str, custom: str) -> int:
            assert select is not None
            made = Allocation(serial, size, builtin, custom, frames.operator_site(), self._holds)
            allocations[serial] = made
            return select(made)

        with guard.guarded(poison, devices=self.devices, choose=select and choose) as result.guard:
            self._run(result)
        return result

    def _run(self, result: Pass) -> None:
        trial, phase = self.trial, "forward"
        fences = [self._fences(trial.case.tensors)]
        named = {key: copy.tensor for key, copy in fences[0].copies.items()}
        try:
            run = trial.executor.run(trial.case, fences[0].copies)
            result.answer = run.answer(trial.written)
            result.finished_forward = True
            named = {**run.results, **named}
            result.breaches += _breaches(phase, result.guard, fences, named)
            if result.breaches or len(run.fitting(self.cotangents)) < len(self.cotangents):
                return
            phase = "backward"
            fences.append(self._fences({k.cotangent: v for k, v in self.cotangents.items()}))
            fenced = {key: copy.tensor for key, copy in fences[1].copies.items()}
            gradients = run.gradients({key: fenced[key.cotangent] for key in self.cotangents})
            result.answer.update(gradients)
            named = {**gradients, **named, **fenced}
        except Raised as raised:
            result.raised, result.failure = (phase, type(raised.error)), f"{phase} raises {raised}"
        result.breaches += _breaches(phase, result.guard, fences, named)

    def _fences(self, tensors: Mapping[Key, Tensor]) -> Fences:
        return Fences(
            tensors,
            unfenced=self.unfenced,
            users_storages=self._users_storages,
            allocate=self._allocate,
        )

    def _allocate(self, key: Key, size: int, device: torch.device) -> Tensor:
        self._holds = key
        try:
            return torch.empty(size, dtype=torch.uint8, device=device)
        finally:
            self._holds = None


def _breaches(
    phase: str, native: Any, fences: list[Fences], named: Mapping[Key, Tensor]
) -> Iterator[Breach]:
    for damage in (damage for part in fences for damage in part.damage()):
        tensor = damage.tensor
        yield Breach(phase, damage.key, extent(tensor), damage.begin, damage.end, tensor.itemsize)
    for serial, address, size, begin, end in native.inspect():
        owners = [
            (key, tensor)
            for key, tensor in named.items()
            if is_plain(tensor) and address_of(tensor) == address
        ]
        if not owners:
            yield Breach(phase, None, size, begin, end, serial=serial)
            continue
        key, tensor = owners[0]
        start = tensor.storage_offset() * tensor.itemsize
        yield Breach(
            phase, key, extent(tensor), begin - start, end - start, tensor.itemsize, serial
        )
