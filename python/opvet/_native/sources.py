"""A snapshot of a library's sources.

The bytes that name a library in the cache are the bytes that are compiled, even if the files are
edited during the build.
"""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from opvet._model.errors import OpvetError

_HEADER_SUFFIXES = (".h", ".cuh")
_SUFFIXES = (".cc", ".cu", *_HEADER_SUFFIXES)


@dataclasses.dataclass(frozen=True)
class Sources:
    name: str
    files: Mapping[str, bytes]  # by path from the root of the includes
    python: bool  # a Python extension, as opposed to a library that needs libtorch alone

    def with_suffix(self, suffix: str) -> list[str]:
        return [path for path in self.files if path.endswith(suffix)]

    def units(self, suffix: str) -> list[list[str]]:
        """The files that are compiled together.

        Most of a file's time goes to torch's headers, so the extension reads them once a folder.
        Within one of its folders, file-local names must therefore differ.
        """
        groups: dict[str, list[str]] = {}
        for path in self.with_suffix(suffix):
            joined = self.python and suffix == ".cc"
            groups.setdefault(path.rpartition("/")[0] if joined else path, []).append(path)
        return list(groups.values())

    def digest(self) -> str:
        return digest([self.python, *self.files.items()])

    def write_to(self, folder: Path) -> None:
        """Makes `folder` hold these sources and no others. Unchanged files keep their dates."""
        for path in list(folder.rglob("*")):
            if path.suffix in _SUFFIXES and path.relative_to(folder).as_posix() not in self.files:
                path.unlink()
        for name, content in self.files.items():
            path = folder / name
            if not path.exists() or path.read_bytes() != content:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)


def read(name: str, root: Path, paths: Iterable[Path], *, python: bool) -> Sources:
    """Reads the C++ and CUDA files among `paths`, all of which lie under `root`."""
    files = {
        path.relative_to(root).as_posix(): path.read_bytes()
        for path in sorted(paths)
        if path.suffix in _SUFFIXES
    }
    sources = Sources(name, files, python)
    if not sources.with_suffix(".cc"):
        raise OpvetError(f"cannot build {name}: found no .cc file for it under {root}")
    return sources


def headers_under(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.suffix in _HEADER_SUFFIXES]


def digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:16]
