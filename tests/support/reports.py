"""Short ways to call `opvet.check` and to read its report."""

import opvet


def check(fn, *args, **options):
    """On the example alone, unless `vary` is given."""
    return opvet.check(fn, args, raise_exception=False, **{"vary": False} | options)


def codes(report):
    return [(finding.severity, finding.code) for finding in report.findings]


def verdicts(report):
    return [(finding.severity, finding.code, finding.argument) for finding in report.findings]


def row(report, name):
    """A check's own result, which follows those for the parts that it skipped."""
    return [result for result in report.results if result.check == name][-1]


def hint(report):
    (finding,) = report.findings
    return dict(finding.notes)["hint"]


def passes(report):
    return not report.findings and report.results[-1].status == "passed"
