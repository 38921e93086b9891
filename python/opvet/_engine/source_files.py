"""Modules that opvet has loaded from files whose names cannot be imported."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

# By their modules' names. A new interpreter loads them again.
loaded: dict[str, Path] = {}


def load(file: Path) -> ModuleType:
    name = "-".join(file.parts[1:]).replace(".", "_")
    if name not in sys.modules:
        loader = importlib.machinery.SourceFileLoader(name, str(file))
        spec = importlib.util.spec_from_file_location(name, file, loader=loader)
        assert spec
        sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(sys.modules[name])
        loaded[name] = file
    return sys.modules[name]
