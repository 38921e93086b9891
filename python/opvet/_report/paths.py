"""Paths as files that are kept in a repository spell them."""

import os
from pathlib import Path


def absolute(path: str | Path, base: Path | None = None) -> Path:
    """Links are not followed: under Bazel, every source is a link out of the tree."""
    return Path(os.path.normpath((base or Path.cwd()) / path))


def relative(path: Path, folder: Path) -> str:
    """With forward slashes, and with `..` if `path` is outside `folder`."""
    return Path(os.path.relpath(path, folder)).as_posix()


def repository_top(start: Path) -> Path | None:
    return next((folder for folder in [start, *start.parents] if (folder / ".git").exists()), None)
