"""Where the trial runs: on the GPU, or else on the CPU with Triton's interpreter."""

import importlib
import importlib.metadata
import os

import torch


def prepare(library: str) -> None:
    """Prints the versions. It must precede any import of the library."""
    names = [library, "torch"] if library == "torchvision" else [library, "torch", "triton"]
    place = "the CPU"
    if torch.cuda.is_available():
        torch.set_default_device("cuda")
        place = torch.cuda.get_device_name()
    elif "triton" in names:
        os.environ["TRITON_INTERPRET"] = "1"
        place = "Triton's interpreter"
    print(*(f"{name} {importlib.metadata.version(name)}" for name in names), place, sep=", ")
    torch.manual_seed(0)
