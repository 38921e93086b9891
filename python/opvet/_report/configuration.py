"""`[tool.opvet]` in pyproject.toml. docs/configuration.md describes it."""

import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opvet._model import catalogue
from opvet._model.errors import OpvetError
from opvet._model.finding import Finding
from opvet._model.names import unknown_name
from opvet._report import paths

_CONDITIONS = ("code", "operator", "path")


class _Mistake(Exception):
    """Its arguments are the key, and what is wrong with it."""


@dataclass(frozen=True)
class Ignore:
    """A finding must meet every condition that is given."""

    codes: Sequence[str] = ()
    operators: Sequence[str] = ()
    files: Callable[[Path], bool] | None = None
    reason: str = "listed in pyproject.toml"

    def covers(self, finding: Finding, file: Path | None) -> bool:
        name = finding.subject
        named = any(name == p or fnmatch.fnmatchcase(name, p) for p in self.operators)
        return (
            (not self.codes or finding.code in self.codes)
            and (not self.operators or named)
            and (not self.files or (file is not None and self.files(file)))
        )


@dataclass(frozen=True)
class Configuration:
    """Its paths are absolute."""

    root: Path  # The folder of pyproject.toml.
    ignores: Sequence[Ignore] = ()
    known: Path | None = None
    lint_excludes: Sequence[str] = ()  # The lines of a .gitignore in `root`.


def find(start: Path) -> Configuration:
    """From the nearest pyproject.toml that has the table, up to the top of the repository."""
    top = paths.repository_top(start)
    for folder in [start, *start.parents]:
        file = folder / "pyproject.toml"
        if file.is_file() and (table := _table_in(file)) is not None:
            try:
                return _configuration(table, folder)
            except _Mistake as mistake:
                key, problem = mistake.args
                raise OpvetError(f"{file}: tool.opvet{key}: {problem}") from None
        if folder == top:
            break
    return Configuration(start)


def _table_in(file: Path) -> Any:
    import tomllib

    try:
        tools = tomllib.loads(file.read_text("utf-8-sig")).get("tool")
    except (OSError, ValueError, RecursionError) as error:
        raise OpvetError(f"cannot read {file}: {error}") from error
    return tools.get("opvet") if isinstance(tools, dict) else None


def _configuration(table: Any, root: Path) -> Configuration:
    if isinstance(table, dict) and "exclude" in table:
        raise _Mistake("", "'exclude' belongs in [tool.opvet.lint]")
    _check_keys("", table, ("ignore", "known", "lint"))
    _check_keys(".lint", lint := table.get("lint", {}), ("exclude",))
    if not isinstance(ignores := table.get("ignore", []), list):
        raise _Mistake(".ignore", 'it must be a list, such as ["missing-fake", {operator = "Ste"}]')
    known = _string(".known", table["known"]) if "known" in table else None
    return Configuration(
        root=root,
        ignores=[
            _ignore(f".ignore, entry {number}", item, root)
            for number, item in enumerate(ignores, start=1)
        ],
        known=paths.absolute(known, root) if known else None,
        lint_excludes=_patterns(".lint.exclude", lint.get("exclude", [])),
    )


def _ignore(key: str, item: Any, root: Path) -> Ignore:
    if not isinstance(item, str | dict):
        raise _Mistake(key, f"it must be a code or a table, not {item!r}")
    table = {"code": item} if isinstance(item, str) else item
    _check_keys(key, table, (*_CONDITIONS, "reason"))
    given = {name: _strings(f"{key}, {name}", table[name]) for name in _CONDITIONS if name in table}
    # Either mistake would waive more than was meant.
    if not given:
        raise _Mistake(key, "it must have a code, an operator or a path")
    if empty := [name for name, values in given.items() if not values]:
        raise _Mistake(f"{key}, {empty[0]}", "the list is empty")
    for code in given.get("code", ()):
        if code not in catalogue.codes():
            raise _Mistake(key, unknown_name("code", code, catalogue.codes()))
    return Ignore(
        codes=given.get("code", ()),
        operators=given.get("operator", ()),
        files=_matcher(_patterns(f"{key}, path", given.get("path", [])), root),
        reason=_string(f"{key}, reason", table.get("reason", Ignore.reason)),
    )


def _patterns(key: str, value: Any) -> list[str]:
    # git itself matches nothing with "./", which is never what was meant.
    patterns = [text[1:] if text.startswith("./") else text for text in _strings(key, value)]
    for pattern in patterns:
        # Either would match nothing, and say nothing.
        if re.search(r"\\\w", pattern):
            raise _Mistake(key, f"write '/' between folders, not '\\' as in {pattern!r}")
        if ".." in pattern.split("/"):
            raise _Mistake(key, f"{pattern!r} leads out of the folder of this file")
        try:
            _spec([pattern])
        except (ValueError, re.error):
            raise _Mistake(
                key, f"{pattern!r} is not a pattern that a .gitignore can hold"
            ) from None
    return patterns


def _spec(patterns: Sequence[str]) -> Any:
    from pathspec import GitIgnoreSpec  # It takes longer to import than a file takes to lint.

    return GitIgnoreSpec.from_lines(patterns)


def _matcher(patterns: Sequence[str], root: Path) -> Callable[[Path], bool] | None:
    """The patterns are those of a .gitignore in `root`, and so match nothing outside it."""
    if not patterns:
        return None
    spec = _spec(patterns)
    return lambda path: path.is_relative_to(root) and spec.match_file(paths.relative(path, root))


def _check_keys(key: str, table: Any, known: Sequence[str]) -> None:
    if not isinstance(table, Mapping):
        raise _Mistake(key, f"it must be a table, not {table!r}")
    for name in table:
        if name not in known:
            raise _Mistake(key, unknown_name("key", name, known))


def _strings(key: str, value: Any) -> list[str]:
    return [_string(key, item) for item in (value if isinstance(value, list) else [value])]


def _string(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise _Mistake(key, f"it must be a string that is not empty, not {value!r}")
    return value
