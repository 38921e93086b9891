"""Checks the operators of a library that is installed: python -m tools.trial torchvision"""

import argparse
import statistics

import opvet
from tools.benchmarks.timing import cpu_seconds
from tools.trial import setting
from tools.trial.cases import LIBRARIES, Case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("names", nargs="*", metavar="OPERATOR", help="default: all")
    options = parser.parse_args()
    setting.prepare(options.library)
    cases = {case.name: case for case in LIBRARIES[options.library]()}
    if unknown := set(options.names) - set(cases):
        parser.error(f"no operator {min(unknown)}; there are {', '.join(cases)}")
    seconds = []
    for name in options.names or cases:
        print(f"\n==== {name}", flush=True)
        before = cpu_seconds()
        if _check(cases[name]):
            seconds.append(cpu_seconds() - before)
            print(f"{seconds[-1]:.1f} CPU seconds", flush=True)
    if seconds:
        median, most = statistics.median(seconds), max(seconds)
        print(
            f"\n{len(seconds)} checks: {median:.1f} CPU seconds at the median, {most:.1f} at most"
        )


def _check(case: Case) -> bool:
    """Whether the operator runs here."""
    try:
        report = opvet.check(case.fn, case.args, case.kwargs, raise_exception=False)
    except ValueError as error:
        if error.__cause__ is None:
            raise
        print(f"does not run here: {error.__cause__!r}")
        return False
    print(*report.findings, sep="\n")
    for result in report.results:
        if result.status == "inconclusive" or result.check == "triton":
            print(f"{result.check}: {result.status}: {result.detail}")
    print(str(report).splitlines()[-1])
    return True


if __name__ == "__main__":
    main()
