"""Finds the file of an imported module, by the layout of the folders alone."""

import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from opvet._lint.files import absolute
from opvet._lint.scopes import Scope
from opvet._lint.source import Source

# These are known by name, and never read.
LIBRARIES = frozenset({"torch", "triton", *sys.stdlib_module_names})


class Modules:
    """A module is named by its path without `.py`, which for a package is its folder."""

    def __init__(self, files: Sequence[str]) -> None:
        self.sources = {absolute(f): Source(absolute(f), f, linted=True) for f in files}
        self.linted = list(self.sources.values())
        self._relative = not any(Path(file).is_absolute() for file in files)
        self._scopes: dict[Source, Scope] = {}
        self._file = functools.cache(_file_of)
        self.exists = functools.cache(lambda path: bool(self._file(path)) or Path(path).is_dir())
        self._top_level = functools.cache(self._find_top_level)

    def scope(self, source: Source) -> Scope:
        if source not in self._scopes:
            self._scopes[source] = Scope(source, source.tree, None)
        return self._scopes[source]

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
        """The nearest above the importer, else the only one of that name among the linted files."""
        for root in (Path(folder), *Path(folder).parents):
            if (root / "__init__.py").is_file():
                continue  # A package's own folder is not on sys.path.
            module = str(root / name)
            is_above = f"{folder}/".startswith(f"{module}/")
            if self._file(module) or (is_above and not self._file(f"{module}/{name}")):
                return module
        candidates = self._linted_top_levels.get(name, [])
        return candidates[0] if len(candidates) == 1 else None

    @functools.cached_property
    def _linted_top_levels(self) -> dict[str, list[str]]:
        paths = [Path(source.path) for source in self.linted]
        packages = {path.parent for path in paths if self._is_package(str(path.parent))}
        found: dict[str, list[str]] = {}
        for module in packages | {path.with_suffix("") for path in paths}:
            if not self._is_package(str(module.parent)):
                found.setdefault(module.name, []).append(str(module))
        return found

    def _is_package(self, folder: str) -> bool:
        return self._file(folder) == f"{folder}/__init__.py"


def _file_of(module: str) -> str | None:
    files = (f"{module}/__init__.py", f"{module}.py")
    return next((file for file in files if os.path.isfile(file)), None)  # noqa: PTH113
