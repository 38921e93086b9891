"""Finds the file of an imported module, by the layout of the folders alone."""

import functools
import os
import sys
from pathlib import Path

from opvet._lint.scopes import Scope
from opvet._lint.source import Source

# These are known by name, and never read.
LIBRARIES = frozenset({"numpy", "torch", "triton", *sys.stdlib_module_names})


class Modules:
    """A module is named by its path without `.py`, which for a package is its folder."""

    def __init__(self, files: dict[str, str]) -> None:
        """`files` has, by absolute path, how each file to lint is shown."""
        self.sources = {path: Source(path, shown, linted=True) for path, shown in files.items()}
        self.linted = list(self.sources.values())
        self._relative = not any(file.startswith("/") for file in files.values())
        self._scopes: dict[Source, Scope] = {}
        self._file = functools.cache(_file_of)
        self.exists = functools.cache(lambda path: bool(self._file(path)) or Path(path).is_dir())
        self._top_level = functools.cache(self._find_top_level)

    def scope(self, source: Source) -> Scope:
        if source not in self._scopes:
            self._scopes[source] = Scope(source, source.tree, None)
        return self._scopes[source]

    def release(self) -> None:
        for scope in self._scopes.values():
            scope.release()
        vars(self).clear()

    def load(self, module: str) -> Scope | None:
        if (file := self._file(module)) is None:
            return None
        if file not in self.sources:
            shown = os.path.relpath(file) if self._relative else file
            self.sources[file] = Source(file, shown, linted=False)
        return self.scope(self.sources[file])

    def find(self, importer: Source, name: str, level: int = 0) -> str | None:
        """The module of `from NAME import ...` with `level` leading dots."""
        parts = name.split(".") if name else []
        if level:
            start: str | None = importer.path.rsplit("/", level)[0]
        else:
            start = self._top_level(importer.path.rpartition("/")[0], parts.pop(0))
        if start is None:
            return None
        module = "/".join([start, *parts])
        return module if self.exists(module) else None

    def _find_top_level(self, folder: str, name: str) -> str | None:
        """The nearest above the importer, else the only one of that name among the linted files.

        As in Python, a folder without `__init__.py` comes after those. Last is a package that the
        importer is in, which is then taken to be vendored.
        """
        ends = [at for at, character in enumerate(f"{folder}/") if character == "/"]
        # A package's own folder is not on sys.path.
        roots = [folder[:end] for end in reversed(ends) if not self._is_package(folder[:end])]
        modules = [f"{root}/{name}" for root in roots]
        for module in modules:
            is_above = f"{folder}/".startswith(f"{module}/")
            if self._file(module) or (is_above and not self._file(f"{module}/{name}")):
                return module
        if candidates := self._linted_top_levels.get(name):
            return candidates[0] if len(candidates) == 1 else None
        vendored = [folder[:end] for end in ends if folder[:end].endswith(f"/{name}")]
        return next(filter(self.exists, [*modules, *vendored]), None)

    @functools.cached_property
    def _linted_top_levels(self) -> dict[str, list[str]]:
        files = {source.path.removesuffix(".py") for source in self.linted}
        packages = filter(self._is_package, {file.rpartition("/")[0] for file in files})
        found: dict[str, list[str]] = {}
        for module in files.union(packages):
            parent, _, name = module.rpartition("/")
            if not self._is_package(parent):
                found.setdefault(name, []).append(module)
        return found

    def _is_package(self, folder: str) -> bool:
        return self._file(folder) == f"{folder}/__init__.py"


def _file_of(module: str) -> str | None:
    files = (f"{module}/__init__.py", f"{module}.py")
    return next((file for file in files if os.path.isfile(file)), None)  # noqa: PTH113
