"""One forward and backward with a given poison in all memory that is not the operator's to read."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from opvet._checks.baseline import Answer, backward_answer, forward_answer
from opvet._checks.trial import Trial
from opvet._hooks.sources import shorten
from opvet._model.finding import Location
from opvet._subject import guard
from opvet._subject.copies import is_plain
from opvet._subject.fences import Fences, extent
from opvet._subject.guard import Part, Poison
from opvet._subject.subject import Raised

_TORCH = str(Path(torch.__file__).parent) + "/"
_OPVET = str(Path(__file__).parents[2]) + "/"


@dataclass(frozen=True)
class Allocation:
    serial: int
    size: int
    builtin_operator: str  # The one of PyTorch's operators that made it, if any.
    custom_operator: str
    site: Location | None  # The innermost line of the user's Python.
    holds: str | None  # The input or cotangent that opvet made it for.

    @property
    def left_to_caller(self) -> bool:
        """Whether whoever asked for it must fill it, as with torch.empty and unlike torch.add."""
        name = self.builtin_operator
        return not name or "empty" in name or "resize" in name


@dataclass(frozen=True)
class Breach:
    phase: str  # "forward" or "backward"
    name: str | None  # None for a buffer that is no input, cotangent, result or gradient.
    size: int  # In bytes, as are `begin` and `end`, which count from the buffer's start.
    begin: int
    end: int
    itemsize: int | None = None
    serial: int | None = None  # None if the write stayed within a tensor's storage.


@dataclass
class Pass:
    answer: Answer = field(default_factory=dict)
    raised: str | None = None
    finished_forward: bool = False
    breaches: list[Breach] = field(default_factory=list)
    allocations: dict[int, Allocation] = field(default_factory=dict)  # Only if it was traced.
    guard: Any = None


class Bench:
    """Runs passes over one trial."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        baseline, tensors = trial.baseline, trial.sample.tensors
        self.cotangents = {} if baseline.backward_error else _cotangents(trial)
        on_devices = any(not t.is_cpu for t in [*tensors.values(), *baseline.answer.values()])
        self.devices = on_devices or guard.cpu_as_device
        # resize_ would grow into a lengthened storage.
        writes = trial.observation.calls[-1].effects.writes
        self.unfenced = {write.argument for write in writes if write.change == "metadata"}
        # What lies between the elements of the user's own tensors is the user's data.
        self._users_storages = {
            tensor.untyped_storage().data_ptr()
            for tensor in trial.subject.example.tensors.values()
            if is_plain(tensor)
        }
        self._holds: str | None = None

    def run(self, poison: Poison, select: Callable[[Allocation], Part] | None = None) -> Pass:
        """With `select`, the pass is traced, and only the parts that it picks are poisoned."""
        result = Pass()
        allocations = result.allocations  # The guard keeps `choose`, which must not keep the guard.

        def choose(serial: int, size: int, builtin: str, custom: str) -> int:
            assert select is not None
            site = _site(sys._getframe(1))
            made = Allocation(serial, size, builtin, custom, site, self._holds)
            allocations[serial] = made
            return select(made)

        with guard.guarded(poison, devices=self.devices, choose=select and choose) as result.guard:
            self._run(result)
        return result

    def _run(self, result: Pass) -> None:
        trial, phase = self.trial, "forward"
        fences = [self._fences(trial.sample.tensors, "{}")]
        named = {name: copy.tensor for name, copy in fences[0].copies.items()}
        try:
            run = trial.subject.run(trial.sample, fences[0].copies)
            result.answer = forward_answer(run, trial.baseline.written)
            result.finished_forward = True
            named = {**run.results, **named}
            result.breaches += _breaches(phase, result.guard, fences, named)
            if result.breaches or not self.cotangents.keys() <= run.differentiable.keys():
                return
            phase = "backward"
            fences.append(self._fences(self.cotangents, "the cotangent of {}"))
            laid = zip(self.cotangents, fences[1].copies.values(), strict=True)
            gradients = backward_answer(run, {name: copy.tensor for name, copy in laid})
            result.answer.update(gradients)
            named = {**gradients, **named, **{k: c.tensor for k, c in fences[1].copies.items()}}
        except Raised as raised:
            result.raised = f"{phase} raises {raised}"
        result.breaches += _breaches(phase, result.guard, fences, named)

    def _fences(self, tensors: Mapping[str, Tensor], label: str) -> Fences:
        return Fences(
            {label.format(name): tensor for name, tensor in tensors.items()},
            unfenced=self.unfenced,
            users_storages=self._users_storages,
            allocate=self._allocate,
        )

    def _allocate(self, name: str, size: int, device: torch.device) -> Tensor:
        self._holds = name
        try:
            return torch.empty(size, dtype=torch.uint8, device=device)
        finally:
            self._holds = None


def _cotangents(trial: Trial) -> dict[str, Tensor]:
    variation = trial.variation
    used = variation.used if variation else None
    lay = variation.lay_cotangent if variation else None
    return {
        name: lay(cotangent) if lay and is_plain(cotangent) else cotangent
        for name, cotangent in trial.baseline.cotangents().items()
        if used is None or name in used
    }


def _breaches(
    phase: str, native: Any, fences: list[Fences], named: Mapping[str, Tensor]
) -> Iterator[Breach]:
    for damage in (damage for part in fences for damage in part.damage()):
        tensor = damage.tensor
        yield Breach(phase, damage.name, extent(tensor), damage.begin, damage.end, tensor.itemsize)
    for serial, address, size, begin, end in native.inspect():
        owners = [
            (name, tensor)
            for name, tensor in named.items()
            if is_plain(tensor) and tensor.untyped_storage().data_ptr() == address
        ]
        if not owners:
            yield Breach(phase, None, size, begin, end, serial=serial)
            continue
        name, tensor = owners[0]
        start = tensor.storage_offset() * tensor.itemsize
        yield Breach(
            phase, name, extent(tensor), begin - start, end - start, tensor.itemsize, serial
        )


def _site(frame: FrameType | None) -> Location | None:
    """The innermost frame of the user's that opvet has called."""
    while frame is not None and not frame.f_code.co_filename.startswith(_OPVET):
        code = frame.f_code
        if not code.co_filename.startswith(_TORCH):
            function = code.co_qualname.rpartition("<locals>.")[2]
            return Location(shorten(code.co_filename), frame.f_lineno, function=function)
        frame = frame.f_back
    return None
