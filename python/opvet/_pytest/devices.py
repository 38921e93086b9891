"""Maps the name of an architecture (cpu, sm80, ...) to a device of this machine."""

from __future__ import annotations

import argparse
import re
from typing import TYPE_CHECKING

from opvet._model.errors import OpvetError

if TYPE_CHECKING:
    import torch


def parse_arch(text: str) -> str:
    if not re.fullmatch(r"cpu|sm[1-9][0-9]+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is neither cpu nor a GPU such as sm90")
    return text


def local_archs() -> list[str]:
    """The CPU, and the current GPU if there is one."""
    import torch

    return ["cpu", _arch_of(torch.cuda.current_device())] if torch.cuda.is_available() else ["cpu"]


def select_gpu(arch: str) -> None:
    """Makes a GPU of exactly this architecture the current one, unless the current one is."""
    import torch

    if not torch.cuda.is_available():
        raise OpvetError(f"these tests are for {arch}, but torch {torch.__version__} sees no GPU")
    indices = [torch.cuda.current_device(), *range(torch.cuda.device_count())]
    archs = [_arch_of(index) for index in indices]
    if arch not in archs:
        present = ", ".join(sorted(set(archs)))
        raise OpvetError(f"these tests are for {arch}, but this machine has {present}")
    torch.cuda.set_device(indices[archs.index(arch)])


def current(arch: str) -> torch.device:
    import torch

    if arch == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def _arch_of(index: int) -> str:
    import torch

    major, minor = torch.cuda.get_device_capability(index)
    return f"sm{major}{minor}"
