"""The report as JUnit XML: a suite for each subject, and a case for each check and each finding.

Some case fails exactly when the report is not ok. What was not checked, and a warning that does not
fail, is a skipped case: services show those, and would hide a passed one.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from opvet._model.finding import Finding, printable
from opvet._report.report import Report

_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}


@dataclass(frozen=True)
class _Case:
    subject: str
    name: str
    outcome: str  # The tag of the element inside the case.
    message: str
    body: str = ""  # It is printable already.


def render(report: Report) -> str:
    suites: defaultdict[str, list[_Case]] = defaultdict(list)
    # Several services take a file without a case for a broken one.
    for case in list(_cases(report)) or [_Case("opvet", "run", "skipped", "nothing was checked")]:
        suites[printable(case.subject)].append(case)
    totals = _counts([case for cases in suites.values() for case in cases])
    del totals["skipped"]  # Jenkins's schema has no such attribute on the root.
    root = Element("testsuites", totals, name="opvet")
    for subject, cases in suites.items():
        suite = SubElement(root, "testsuite", _counts(cases), name=subject)
        seen: Counter[str] = Counter()
        for case in cases:
            # Services keep one case of each name.
            seen[name := printable(case.name)] += 1
            unique = name if seen[name] == 1 else f"{name} ({seen[name]})"
            _fill(SubElement(suite, "testcase", classname=subject, name=unique, time="0"), case)
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, "us-ascii").decode()}'


def _counts(cases: list[_Case]) -> dict[str, str]:
    outcomes = Counter(case.outcome for case in cases)
    counts = {name: str(outcomes[tag]) for name, tag in _COUNTED.items()}
    return {"tests": str(len(cases)), **counts, "time": "0"}


def _fill(element: Element, case: _Case) -> None:
    message = printable(case.message)
    if case.outcome != "system-out":
        SubElement(element, case.outcome, message=message).text = case.body or message
    elif message:
        SubElement(element, case.outcome).text = message


def _cases(report: Report) -> Iterator[_Case]:
    if report.incomplete:
        yield _Case("opvet", "run", "error", report.incomplete)
    for finding in report.findings:
        fails = report.strict or finding.severity == "error"
        yield _of_finding(finding, "failure" if fails else "skipped", finding.severity)
    outcomes = {
        "passed": "system-out",
        "failed": "skipped" if report.ok else "failure",
        "inconclusive": "failure" if report.strict else "skipped",
        "skipped": "skipped",
    }
    for result in report.results:
        message = ": ".join(filter(None, [result.status, result.detail]))
        yield _Case(result.subject, result.check, outcomes[result.status], message)
    for waiver in report.waived:
        yield _of_finding(waiver.finding, "skipped", f"{waiver.kind} ({waiver.reason})")


def _of_finding(finding: Finding, outcome: str, label: str) -> _Case:
    name = f"{finding.code} of {finding.argument}" if finding.argument else finding.code
    return _Case(finding.subject, name, outcome, f"{label}: {finding.message}", str(finding))
