"""The report as SARIF 2.1.0, within what GitHub's code scanning takes.

Waived findings are left out. SARIF can mark them as suppressed, but GitHub opens alerts for those.
"""

import hashlib
import json
import os
import urllib.parse
from collections import Counter
from pathlib import Path
from typing import Any

from opvet._model import catalogue
from opvet._model.finding import Finding, printable
from opvet._report import paths
from opvet._report.report import Report

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
# GitHub refuses a whole file for one result without a place in the repository.
_ANCHOR = "pyproject.toml"


def render(report: Report) -> str:
    top = paths.repository_top(Path.cwd()) or Path.cwd()
    codes = sorted({finding.code for finding in report.findings})
    notices = [("error", report.incomplete)] if report.incomplete else []
    notices += [
        ("error" if report.strict else "note", f"{r.subject}: {r.check} inconclusive: {r.detail}")
        for r in report.results
        if r.status == "inconclusive"
    ]
    invocation = {
        "executionSuccessful": not report.incomplete,
        "toolExecutionNotifications": [
            {"level": level, "message": _message([text])} for level, text in notices
        ],
    }
    anchored: Counter[str] = Counter()
    run = {
        "tool": {"driver": {"name": "opvet", "rules": list(map(_rule, codes))}},
        "invocations": [invocation],
        "columnKind": "unicodeCodePoints",
        "results": [_result(f, codes.index(f.code), top, anchored) for f in report.findings],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2)


def _rule(code: str) -> dict[str, Any]:
    entry = catalogue.entry(code)
    first_paragraph = " ".join(entry.explanation.partition("\n\n")[0].split())
    return {
        "id": code,
        "name": code.title().replace("-", ""),
        "shortDescription": {"text": entry.summary},
        "fullDescription": {"text": first_paragraph},
        "help": {"text": entry.explanation, "markdown": entry.explanation},
    }


def _result(finding: Finding, rule_index: int, top: Path, anchored: Counter[str]) -> dict[str, Any]:
    lines = [f"{finding.subject}: {finding.message}"]
    lines += [f"{label}: {text}" for label, text in finding.evidence()]
    result: dict[str, Any] = {
        "ruleId": finding.code,
        "ruleIndex": rule_index,
        "level": finding.severity,
    }
    where = finding.location
    if where and (file := paths.absolute(where.path)).is_relative_to(top):
        uri = urllib.parse.quote(_as_bytes(paths.relative(file, top)))
        region = {"startLine": max(where.line, 1)}
        region |= {"startColumn": where.column} if where.column else {}
    else:
        uri, region = _ANCHOR, {"startLine": 1}
        lines += [f"at: {where}"] if where else []
        # GitHub tells alerts apart by this. Its own is a hash of the line, which these all share.
        identity = ascii((finding.code, finding.subject, finding.argument))
        anchored[digest := hashlib.sha256(identity.encode()).hexdigest()[:16]] += 1
        result["partialFingerprints"] = {"primaryLocationLineHash": f"{digest}:{anchored[digest]}"}
    place = {
        "physicalLocation": {"artifactLocation": {"uri": uri}, "region": region},
        "logicalLocations": [{"name": printable(finding.subject)}],
    }
    return result | {"message": _message(lines), "locations": [place]}


def _as_bytes(path: str) -> bytes:
    try:
        return os.fsencode(path)
    except UnicodeEncodeError:  # No file has such a name; `compile` takes any.
        return printable(path).encode()


def _message(lines: list[str]) -> dict[str, str]:
    """In a message, `{0}` is a placeholder and `[text](target)` a link."""
    text = "\n".join(map(printable, lines))
    return {"text": text.replace("{", "{{").replace("}", "}}").replace("](", "] (")}
