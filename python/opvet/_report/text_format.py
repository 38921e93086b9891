"""The report for a terminal: the findings, a line for each check, and a verdict."""

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from opvet._model.attempt import Attempt
from opvet._model.finding import Finding, printable
from opvet._model.result import Result

_WIDTH = 100
_STATUS_WIDTH = len("inconclusive")
_LISTED = 2  # Variations on one line. Report.variations and the JSON have them all.


def render(
    findings: Sequence[Finding],
    results: Sequence[Result],
    ok: bool,
    variations: Sequence[Attempt] = (),
) -> str:
    blocks = [str(finding) for finding in findings]
    for subject, group in itertools.groupby(results, lambda result: result.subject):
        rows = [(result.check, result.status, result.detail) for result in group]
        blocks.append("\n".join([printable(subject), *_table(rows)]))
    if variations:
        blocks.append("\n".join(["variations", *_variations(variations)]))
    return "\n\n".join([*blocks, verdict(findings, results, ok)])


def _table(rows: Sequence[tuple[str, str, str]]) -> Iterator[str]:
    width = max(len(name) for name, _, _ in rows)
    for name, status, detail in rows:
        head = f"  {name:{width}}  {status:{_STATUS_WIDTH}}  "
        lines = textwrap.wrap(
            printable(detail),
            _WIDTH - len(head),
            break_long_words=False,
            break_on_hyphens=False,
        )
        yield (head + ("\n" + " " * len(head)).join(lines)).rstrip()


def _variations(attempts: Sequence[Attempt]) -> Iterator[str]:
    """For each kind, what was tried, and then what was not, by the reason."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for attempt in attempts:
        key = (attempt.variation, attempt.status, attempt.detail)
        groups.setdefault(key, []).append(attempt.description)
    rows = []
    for (kind, status, detail), descriptions in groups.items():
        more = f"; and {len(descriptions) - _LISTED} more" * (len(descriptions) > _LISTED)
        listed = "; ".join(descriptions[:_LISTED]) + more
        rows.append((kind, f"{status} {len(descriptions)}", listed + f" ({detail})" * bool(detail)))
    return _table(rows)


def verdict(findings: Sequence[Finding], results: Sequence[Result], ok: bool) -> str:
    severities = Counter(finding.severity for finding in findings)
    statuses = Counter(result.status for result in results)
    found = [f"{n} {severity}{'s' * (n > 1)}" for severity, n in sorted(severities.items())]
    head = f"{'ok' if ok else 'FAILED'}: {', '.join(found) or 'no findings'}"
    ended = ", ".join(f"{n} {status}" for status, n in sorted(statuses.items()))
    return f"{head}; checks: {ended}" if ended else head
