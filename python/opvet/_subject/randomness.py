"""Saves and replays the state of every random generator that an operator might draw from."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch


class RandomState:
    """The state of torch's, Python's and NumPy's global generators, and of any among `values`."""

    def __init__(self, values: Iterable[Any] = ()) -> None:
        values = list(values)
        generators = [torch.default_generator]
        generators += [value for value in values if isinstance(value, torch.Generator)]
        self._restore: list[Callable[[], object]] = [
            partial(random.setstate, random.getstate()),
            *(partial(generator.set_state, generator.get_state()) for generator in generators),
        ]
        for device in _accelerators(values):
            module = torch.get_device_module(device)
            self._restore.append(
                partial(module.set_rng_state, module.get_rng_state(device), device)
            )
        if numpy_random := sys.modules.get("numpy.random"):
            self._restore.append(partial(numpy_random.set_state, numpy_random.get_state()))

    @classmethod
    def seeded(cls, seed: int, values: Iterable[Any]) -> "RandomState":
        """A state that depends on `seed` alone. The generators are left as they were."""
        values = list(values)
        with cls(values).restored_after():
            random.seed(seed)
            torch.default_generator.manual_seed(seed)
            for device in _accelerators(values):
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
            if numpy_random := sys.modules.get("numpy.random"):
                numpy_random.seed(seed % 2**32)  # The most that NumPy's legacy seeding takes.
            return cls(values)

    def restore(self) -> None:
        for restore in self._restore:
            restore()

    @contextlib.contextmanager
    def restored_after(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.restore()


def _accelerators(values: list[Any]) -> set[torch.device]:
    devices = {value.device for value in values if isinstance(value, torch.Tensor)}
    if torch.cuda.is_initialized():
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    return {device for device in devices if device.type not in ("cpu", "meta")}
