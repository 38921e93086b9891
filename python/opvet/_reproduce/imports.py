"""Finds a name by which a new process can import a function, a class or an operator."""

import contextlib
import re
import sys
import sysconfig
import types
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.library import CustomOpDef, Library

from opvet import _torch_private
from opvet._hooks.attributes import is_method
from opvet._model.reproducer import saved_path

_PROGRAMS = ("__main__", "__mp_main__")
# Nothing of the user's is to be found among the globals of these.
_LIBRARIES = sys.stdlib_module_names | {"torch", "opvet", "numpy", "sympy", "pytest", "_pytest"}
# Where torch shows the builtins whose own module is private.
_PUBLIC = ("torch", "torch.nn.functional", "torch.linalg", "torch.special", "torch.fft", "torch.nn")
_REGISTERED_AT = re.compile(r"registered at (.+\.py):\d+")


class Imports:
    """The opening lines of one script. It binds none of the `reserved` names."""

    def __init__(self, reserved: Collection[str]) -> None:
        self.lines: list[str] = []
        self.folders: dict[str, None] = {}
        self._taken = {*reserved, "torch", "opvet"}
        self._bound: dict[tuple[str, str], str] = {}

    def name_of(self, value: Any) -> str | None:
        """By the name that it was defined under. None for what is local to a function."""
        if isinstance(value, types.ModuleType):
            return self._module(value.__name__) if value.__name__ in sys.modules else None
        named = _kernel_of(value) if isinstance(value, CustomOpDef) else value
        home, path = getattr(named, "__module__", None), getattr(named, "__qualname__", "")
        home = home or getattr(getattr(named, "__objclass__", None), "__module__", "")
        places = [(home, path)]
        if home.partition(".")[0] == "torch":
            short = getattr(named, "__name__", "")
            names = (short, short.partition("_")[2])  # torch.linalg.norm is called linalg_norm.
            public = [(module, name) for module in _PUBLIC for name in names]
            places = [*public, ("torch", f"Tensor.{short}"), *places]
        return next((self._member(*place) for place in places if _holds(*place, value)), None)

    def global_name_of(self, value: Any) -> str | None:
        """By any name that one of the user's modules has for it."""
        for module, attributes in _users_modules():
            for name, held in attributes.items() if module not in _PROGRAMS else ():
                if _is_same(held, value) and name.isidentifier():
                    return self._member(module, name)
        return None

    def register(self, operator: Any) -> None:
        """Adds what defines an operator of torch.ops, its kernels and its backward."""
        name = str(operator).replace(".", "::", 1).removesuffix(".default")
        namespace = name.partition("::")[0]
        if namespace in ("aten", "prims"):
            return
        definition = _torch_private.CUSTOM_OPS.get(name)
        files = set(_REGISTERED_AT.findall(_torch_private.dispatch_dump(name)))
        for module, attributes in _users_modules():
            values = attributes.values()
            if (
                module == namespace
                or attributes.get("__file__") in files
                or any(value is (definition or operator) for value in values)
                or any(type(value) is Library and value.ns == namespace for value in values)
                or (definition and _kernel_of(definition).__module__ == module)
            ):
                self._module(module)
        if not (definition or files):  # It is defined in C++.
            for library in sorted(torch.ops.loaded_libraries):
                self.lines.append(
                    f"if not hasattr(torch.ops.{namespace}, {name.split('::')[1].split('.')[0]!r}):"
                    f"\n    torch.ops.load_library({library!r})"
                )

    def _member(self, module: str, path: str) -> str:
        if module == "builtins":
            return path
        if module.partition(".")[0] == "torch" or _root_of(module) is None:
            return f"{self._module(module)}.{path}"
        first, dot, rest = path.partition(".")
        if (module, first) not in self._bound:
            self._search(module)
            name = self._bound[module, first] = self._fresh(first)
            alias = f" as {name}" if name != first else ""
            self.lines.append(f"from {module} import {first}{alias}")
        return self._bound[module, first] + dot + rest

    def _module(self, module: str) -> str:
        if module.partition(".")[0] == "torch":
            if module not in _PUBLIC and (line := f"import {module}") not in self.lines:
                self.lines.append(line)
            return module
        if (module, "") not in self._bound:
            self._search(module)
            file = getattr(sys.modules[module], "__file__", None)
            word = "program" if module in _PROGRAMS else module.rpartition(".")[2]
            name = self._bound[module, ""] = self._fresh(word if word.isidentifier() else "module")
            if _root_of(module) is not None:
                self.lines.append(f"import {module}" + (f" as {name}" if name != module else ""))
            else:
                loader = "definitions_in" if module in _PROGRAMS else "module_at"
                path = saved_path(str(Path(file or "").absolute()))
                self.lines.append(f"{name} = {loader}({path})")
        return self._bound[module, ""]

    def _search(self, module: str) -> None:
        """Notes its folder, and those of the user's modules that it may import in turn."""
        file = getattr(sys.modules[module], "__file__", None)
        if not file or _is_installed(file):
            return
        self.folders[_root_of(module) or str(Path(file).absolute().parent)] = None
        searched = {str(Path(entry).absolute()) for entry in sys.path}
        for name, attributes in _users_modules():
            root = None if "." in name or not attributes.get("__file__") else _root_of(name)
            if root in searched and not _is_installed(attributes["__file__"]):
                self.folders[root] = None

    def _fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


def _kernel_of(definition: CustomOpDef) -> Any:
    return _torch_private.attribute(definition, "_init_fn")


def _holds(module: str, path: str, value: Any) -> bool:
    """A program without a file, as in a notebook, cannot be imported."""
    if module not in sys.modules or not path:
        return False
    if (
        _root_of(module) is None
        and not Path(vars(sys.modules[module]).get("__file__", "")).is_file()
    ):
        return False
    with contextlib.suppress(AttributeError):
        found = sys.modules[module]
        for name in path.split("."):
            found = getattr(found, name)
        return _is_same(found, value)
    return False


def _is_same(a: Any, b: Any) -> bool:
    """Each look-up of a method gives a new object."""
    return a is b or (type(a) is type(b) and is_method(a) and a == b)


def _users_modules() -> Iterator[tuple[str, dict[str, Any]]]:
    for name, module in list(sys.modules.items()):
        attributes = getattr(module, "__dict__", {})
        is_users = name in _PROGRAMS or name.partition(".")[0] not in _LIBRARIES
        if is_users and isinstance(attributes.get("__file__"), str) and name != "__mp_main__":
            yield name, dict(attributes)


def _root_of(module: str) -> str | None:
    """The folder from which its name leads to it, if one does. Empty for a built-in module."""
    parts = module.split(".")
    if module in _PROGRAMS or not all(part.isidentifier() for part in parts):
        return None
    if not (file := getattr(sys.modules[module], "__file__", None)):
        return "" if getattr(sys.modules[module], "__spec__", None) else None
    path = Path(file).absolute()
    steps = [*path.parent.parts, path.name.partition(".")[0]]
    steps = steps[:-1] if steps[-1] == "__init__" else steps
    if steps[-len(parts) :] == parts:
        return str(Path(*steps[: -len(parts)]))
    return "" if _is_installed(file) else None


def _is_installed(file: str) -> bool:
    homes = [sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib")]
    packaged = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return bool(packaged) or any(map(Path(file).is_relative_to, homes))
