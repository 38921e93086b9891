"""Prints, as JSON, what the build needs to know of the interpreter that runs this file."""

import importlib.metadata
import json
import sys
import sysconfig
from pathlib import Path

import torch

python_include = Path(sysconfig.get_path("include"))
if not (python_include / "Python.h").exists():
    sys.exit(f"{python_include} has no Python.h (Debian and Ubuntu: `apt install python3-dev`)")

environment = {
    "interpreter": sys.executable,
    "python_version": sys.version,
    "python_include": str(python_include),
    "site_packages": sysconfig.get_path("purelib"),
    "packages": sorted(f"{d.name}=={d.version}" for d in importlib.metadata.distributions()),
    "torch": str(Path(torch.__file__).parent),
    "torch_cuda": torch.version.cuda,
    "cxx11_abi": int(torch.compiled_with_cxx11_abi()),
}
print(json.dumps(environment, indent=2))
