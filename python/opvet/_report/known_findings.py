"""The known-findings file: failures that are expected, each with its reason.

Any command can use it. An entry names a code and a subject, and may narrow itself to an argument, a
source file, or circumstances that the command states, such as a dtype.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from opvet._model import catalogue
from opvet._model.errors import OpvetError
from opvet._model.finding import Finding, Location
from opvet._model.names import unknown_name

FORMAT_VERSION = 1
_REQUIRED = ("code", "subject", "reason")

# What an examination covered, as in {"dtype": ["float32"], "check": ["alias", "gradient"]}.
Circumstances = Mapping[str, Collection[str]]


@dataclass(frozen=True, eq=False)
class Entry:
    code: str
    subject: str
    reason: str
    argument: str | None = None
    path: str | None = None
    when: Mapping[str, str] = field(default_factory=dict)

    def applies(self, subject: str, circumstances: Circumstances) -> bool:
        return self.subject == subject and all(
            value in circumstances.get(key, ()) for key, value in self.when.items()
        )

    def covers(self, finding: Finding) -> bool:
        path = finding.location.path if finding.location else None
        return (
            self.code == finding.code
            and self.argument in (None, finding.argument)
            and self.path in (None, path)
        )


class KnownFindings:
    """Keeps track of the entries that had their chance to match, and of those that did."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._entries = _read(path) if path else []
        self._examined: set[Entry] = set()
        self._matched: set[Entry] = set()

    def sift(
        self,
        subject: str,
        circumstances: Circumstances,
        findings: Iterable[Finding],
        all_checks: bool,
    ) -> tuple[list[Finding], list[Entry]]:
        """Of all that one examination found: the new findings, and the entries for the rest.

        Unless `all_checks` ran, only an entry that names its check can turn out stale.
        """
        entries = [entry for entry in self._entries if entry.applies(subject, circumstances)]
        findings = list(findings)
        matched = [entry for entry in entries if any(map(entry.covers, findings))]
        self._examined.update(entry for entry in entries if all_checks or "check" in entry.when)
        self._matched.update(matched)
        return [f for f in findings if not any(entry.covers(f) for entry in matched)], matched

    def stale(self) -> list[Finding]:
        """A warning for each entry whose subject was examined and did not fail so."""
        return [
            Finding(
                code="stale-known-finding",
                severity="warning",
                message=f"{entry.code} is listed as known, and was not found",
                subject=entry.subject,
                argument=entry.argument,
                location=Location(str(self._path), 1),
                notes=(("reason", entry.reason), ("hint", "if it is fixed, remove the entry")),
            )
            for entry in self._entries
            if entry in self._examined and entry not in self._matched
        ]


def _read(path: Path) -> list[Entry]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise OpvetError(f"cannot read the known findings in {path}: {error}") from error
    if not isinstance(document, dict) or not isinstance(document.get("findings"), list):
        raise OpvetError(f'{path} must be an object with "format_version" and a list of "findings"')
    if (version := document.get("format_version")) != FORMAT_VERSION:
        raise OpvetError(
            f"{path} has format_version {version!r}, and this opvet reads {FORMAT_VERSION}"
        )
    for number, item in enumerate(document["findings"], start=1):
        if problem := _problem_with(item):
            raise OpvetError(f"{path}, entry {number}: {problem}")
    return [Entry(**item) for item in document["findings"]]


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
    if missing := [key for key in _REQUIRED if not item.get(key, "").strip()]:
        return f'"{missing[0]}" is missing or empty'
    if item["code"] not in catalogue.codes():
        return unknown_name("code", item["code"], catalogue.codes())
    return None
