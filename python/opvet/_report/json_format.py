"""The report as JSON. Users store these, so a field is never renamed or removed."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from opvet._model.attempt import Attempt
from opvet._model.finding import Finding
from opvet._model.result import Result

FORMAT_VERSION = 1


def render(
    findings: Sequence[Finding],
    results: Sequence[Result],
    ok: bool,
    variations: Sequence[Attempt] = (),
) -> str:
    document = {
        "format_version": FORMAT_VERSION,
        "ok": ok,
        "findings": [asdict(finding) for finding in findings],
        "results": [asdict(result) for result in results],
        "variations": [asdict(attempt) for attempt in variations],
    }
    return json.dumps(document, indent=2, allow_nan=False)
