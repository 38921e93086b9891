"""Where the trial runs: on the GPU, or else on the CPU with Triton's interpreter."""

import importlib
import importlib.metadata
import os

import torch


def prepare(library: str) -> bool:
    """Prints the versions, and says whether Triton is interpreted. It must precede any import."""
    names = [library, "torch"] + ["triton"] * (library != "torchvision")
    place = "the CPU"
    if torch.cuda.is_available():
        torch.set_default_device("cuda")
        place = torch.cuda.get_device_name()
    elif "triton" in names:
        os.environ["TRITON_INTERPRET"] = "1"
        place = "Triton's interpreter"
        # Tuning needs a GPU's clock. With equal times, the first configuration is taken.
        tuner = importlib.import_module("triton.runtime.autotuner").Autotuner
        tuner._bench = lambda *args, **kwargs: [0.0, 0.0, 0.0]
    print(*(f"{name} {importlib.metadata.version(name)}" for name in names), place, sep=", ")
    torch.manual_seed(0)
    return "triton" in names and os.environ.get("TRITON_INTERPRET") == "1"
