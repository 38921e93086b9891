"""The report as one HTML page that loads nothing else."""

import base64
import hashlib
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from opvet._model import catalogue
from opvet._model.finding import ErrorMap, printable
from opvet._model.result import Result
from opvet._report import text_format
from opvet._report.report import Report

_TEMPLATES = Path(__file__).parent / "templates"
_WORST_FIRST = ("failed", "inconclusive", "passed", "skipped")
# The heat scale is logarithmic, from an error of 0.1% to one of 100%. It is the same in every map,
# so that a slight error does not look like a lost block.
_DECADES = 3


@dataclass
class _Row:
    subject: str
    cells: defaultdict[str, list[Result]] = field(default_factory=lambda: defaultdict(list))
    findings: list[int] = field(default_factory=list)  # Their numbers on the page.

    @property
    def rank(self) -> int:
        return min(_rank(result) for results in self.cells.values() for result in results)


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"heat": _heat, "percent": _percent, "peak": _peak}
    script = (_TEMPLATES / "filter.js").read_text("utf-8")
    findings = sorted(report.findings, key=lambda finding: finding.severity)
    rows: dict[str, _Row] = {}
    for result in sorted(report.results, key=_rank):
        rows.setdefault(result.subject, _Row(result.subject)).cells[result.check].append(result)
    for number, finding in enumerate(findings, start=1):
        # A sweep has a row for each dtype, as in "add in float32", and findings by the operator.
        for subject, row in rows.items():
            if finding.subject in (subject, subject.rpartition(" in ")[0]):
                row.findings.append(number)
    checks = list(dict.fromkeys(result.check for result in report.results))
    page = environment.get_template("report.html").render(
        report=report,
        summary=text_format.summary(report),
        findings=findings,
        rows=list(rows.values()),
        checks=checks,
        statuses=_WORST_FIRST,
        tally=Counter((result.check, result.status) for result in report.results),
        entry=catalogue.entry,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode("ascii", "xmlcharrefreplace").decode()


def _rank(result: Result) -> int:
    return _WORST_FIRST.index(result.status)


def _heat(error: float) -> str:
    """A colour from pale yellow to dark red. It darkens steadily, so it reads without hue too."""
    level = max(0, min(1, 1 + math.log10(abs(error)) / _DECADES)) if math.isfinite(error) else 1
    return f"hsl({48 - 48 * level:.0f} 88% {74 - 36 * level:.0f}%)"


def _percent(error: float) -> str:
    return f"{float(f'{100 * error:.2g}'):g}%" if math.isfinite(error) else "not finite"


def _peak(grid: ErrorMap) -> float:
    cells = [cell if math.isfinite(cell) else math.inf for row in grid for cell in row]
    return max(cells, default=0)
