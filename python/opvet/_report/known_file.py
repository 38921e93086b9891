"""Reads and rewrites the known-findings file. docs/configuration.md describes it."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from opvet._model import catalogue
from opvet._model.errors import OpvetError
from opvet._model.finding import Finding
from opvet._model.names import unknown_name

FORMAT_VERSION = 1
_REQUIRED = ("code", "subject", "reason")
_SEVERITIES = ("error", "warning")

# What an examination covered, as in {"dtype": ["float32"], "check": ["alias", "gradient"]}.
Circumstances = Mapping[str, Collection[str]]


@dataclass(frozen=True, kw_only=True)
class Entry:
    """Two entries that differ in the reason alone are the same entry."""

    code: str
    subject: str
    severity: str | None = None
    argument: str | None = None
    path: str | None = None  # From the folder of the file.
    when: Mapping[str, str] = field(default_factory=dict, hash=False)
    found_by: str | None = None  # The command, with the settings that decide what it finds.
    reason: str = field(compare=False)

    def holds_in(self, circumstances: Circumstances) -> bool:
        return all(value in circumstances.get(key, ()) for key, value in self.when.items())

    def covers(self, finding: Finding, path: str | None) -> bool:
        return (
            (self.code, self.subject) == (finding.code, finding.subject)
            # A known warning must not hide the error that it may become.
            and self.severity in (None, "error", finding.severity)
            and self.argument in (None, finding.argument)
            and (self.path is None or os.path.normpath(self.path) == path)
        )


def read(path: Path) -> list[Entry]:
    return [Entry(**item) for item in _document(path)["findings"]]


def update(path: Path, added: Iterable[Entry], removed: Collection[Entry]) -> None:
    """Changes the file as it is now, which a user or another shard may have edited meanwhile."""
    path = path.resolve()
    try:
        with _locked(path.parent):
            before = _document(path) if path.exists() else None
            document = before or {"format_version": FORMAT_VERSION, "findings": []}
            items = [item for item in document["findings"] if Entry(**item) not in removed]
            present = {Entry(**item) for item in items}
            items += [_item(entry) for entry in added if entry not in present]
            if (after := document | {"findings": items}) != before:
                _replace(path, json.dumps(after, indent=2, ensure_ascii=False) + "\n")
    except OSError as error:
        raise OpvetError(f"cannot update {path}: {error.strerror}") from error


def _item(entry: Entry) -> dict[str, Any]:
    return {key: value for key, value in asdict(entry).items() if value not in (None, {})}


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock is on the folder, since the file itself is replaced."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        # A lone surrogate becomes JSON's own escape for it.
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _document(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except (OSError, ValueError, RecursionError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise OpvetError(f"cannot read the known findings in {path}: {cause}") from error
    shape = f'{path} must be an object with "format_version" and a list of "findings"'
    if not isinstance(document, dict) or "format_version" not in document:
        raise OpvetError(shape)
    if (version := document["format_version"]) != FORMAT_VERSION:
        raise OpvetError(
            f"{path} has format_version {json.dumps(version)}, "
            f"and this opvet reads the number {FORMAT_VERSION}"
        )
    if not isinstance(document.get("findings"), list):
        raise OpvetError(shape)
    if "results" in document:
        raise OpvetError(f"{path} is a report; --update-known makes a known-findings file")
    for number, item in enumerate(document["findings"], start=1):
        if problem := _problem_with(item):
            raise OpvetError(f"{path}, entry {number}: {problem}")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A careless merge leaves a key twice, and rewriting the file would drop one of the two."""
    unique: dict[str, Any] = {}
    for key, value in pairs:
        if key in unique:
            raise ValueError(f"an object has the key {key!r} twice")
        unique[key] = value
    return unique


def _problem_with(item: Any) -> str | None:
    if not isinstance(item, dict):
        return "it must be an object"
    keys = [entry_field.name for entry_field in fields(Entry)]
    for key, value in item.items():
        if key not in keys:
            return unknown_name("key", key, keys)
        if key == "when":
            if not isinstance(value, dict) or not all(isinstance(v, str) for v in value.values()):
                return '"when" must be an object of strings, such as {"dtype": "bfloat16"}'
        elif not isinstance(value, str):
            return f'"{key}" must be a string'
    if missing := [key for key in _REQUIRED if key not in item]:
        return f'"{missing[0]}" is missing'
    if not item["reason"].strip():
        return '"reason" is empty'
    if item["code"] not in catalogue.codes():
        return unknown_name("code", item["code"], catalogue.codes())
    if item.get("severity", "error") not in _SEVERITIES:
        return unknown_name("severity", item["severity"], _SEVERITIES)
    return None
