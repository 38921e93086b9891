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


def device_for(arch: str) -> torch.device:
    """Returns a device of exactly this architecture, the current one if it fits."""
    import torch

    if arch == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise OpvetError(f"these tests are for {arch}, but torch {torch.__version__} sees no GPU")
    indices = [torch.cuda.current_device(), *range(torch.cuda.device_count())]
    for index in indices:
        if _arch_of(index) == arch:
            return torch.device("cuda", index)
    present = ", ".join(sorted({_arch_of(index) for index in indices}))
    raise OpvetError(f"these tests are for {arch}, but this machine has {present}")


def _arch_of(index: int) -> str:
    import torch

    major, minor = torch.cuda.get_device_capability(index)
    return f"sm{major}{minor}"
