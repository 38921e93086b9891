"""Remembers the state of autocast, and brings it back."""

import contextlib
from collections.abc import Iterator, Mapping

import torch


def _devices() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    return ["cpu", *([accelerator.type] if accelerator else [])]


def present() -> dict[str, torch.dtype]:
    """For each kind of device that it is on for, the dtype."""
    return {d: torch.get_autocast_dtype(d) for d in _devices() if torch.is_autocast_enabled(d)}


@contextlib.contextmanager
def set_to(state: Mapping[str, torch.dtype]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device in {*present(), *state}:
            stack.enter_context(torch.autocast(device, state.get(device), enabled=device in state))
        yield
