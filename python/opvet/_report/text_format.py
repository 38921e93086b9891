"""The report for a terminal: the findings, a line for each check, and a verdict."""

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from opvet._model.finding import Finding, printable
from opvet._model.result import Result

_WIDTH = 100
_STATUS_WIDTH = len("inconclusive")


def render(findings: Sequence[Finding], results: Sequence[Result], ok: bool) -> str:
    blocks = [str(finding) for finding in findings]
    for subject, group in itertools.groupby(results, lambda result: result.subject):
        blocks.append("\n".join([printable(subject), *_table(list(group))]))
    return "\n\n".join([*blocks, _verdict(findings, results, ok)])


def _table(results: Sequence[Result]) -> Iterator[str]:
    width = max(len(result.check) for result in results)
    for result in results:
        head = f"  {result.check:{width}}  {result.status:{_STATUS_WIDTH}}  "
        lines = textwrap.wrap(
            printable(result.detail),
            _WIDTH - len(head),
            break_long_words=False,
            break_on_hyphens=False,
        )
        yield (head + ("\n" + " " * len(head)).join(lines)).rstrip()


def _verdict(findings: Sequence[Finding], results: Sequence[Result], ok: bool) -> str:
    severities = Counter(finding.severity for finding in findings)
    statuses = Counter(result.status for result in results)
    found = [f"{n} {severity}{'s' * (n > 1)}" for severity, n in sorted(severities.items())]
    verdict = f"{'ok' if ok else 'FAILED'}: {', '.join(found) or 'no findings'}"
    ended = ", ".join(f"{n} {status}" for status, n in sorted(statuses.items()))
    return f"{verdict}; checks: {ended}" if ended else verdict
