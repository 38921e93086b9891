"""Checks the operators of a library that is installed: python -m tools.trial torchvision"""

import argparse
from typing import Any

import opvet
from tools.trial import setting
from tools.trial.cases import LIBRARIES, Case

# Under the interpreter, all checks and variations would take minutes for each operator.
_UNDER_THE_INTERPRETER: list[dict[str, Any]] = [
    {"only": ["mutation", "alias", "memory", "backward", "state", "gradient"], "vary": False},
    {"only": ["layout", "backward"], "vary": ["layouts", "cotangents", "grads"]},
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("names", nargs="*", metavar="OPERATOR", help="default: all")
    parser.add_argument("--full", action="store_true", help="every check, however slow")
    options = parser.parse_args()
    interpreted = setting.prepare(options.library)
    cases = {case.name: case for case in LIBRARIES[options.library]()}
    if unknown := set(options.names) - set(cases):
        parser.error(f"no operator {min(unknown)}; there are {', '.join(cases)}")
    for name in options.names or cases:
        print(f"\n==== {name}", flush=True)
        _check(cases[name], _UNDER_THE_INTERPRETER if interpreted and not options.full else [{}])


def _check(case: Case, rounds: list[dict[str, Any]]) -> None:
    shown = set()
    for choices in rounds:
        try:
            report = opvet.check(case.fn, case.args, case.kwargs, raise_exception=False, **choices)
        except ValueError as error:
            if error.__cause__ is None:
                raise
            print(f"does not run here: {error.__cause__!r}")
            return
        undecided = [result for result in report.results if result.status == "inconclusive"]
        doubts = [f"{result.check} is inconclusive: {result.detail}" for result in undecided]
        for text in [*map(str, report.findings), *doubts]:
            if text not in shown:
                shown.add(text)
                print(text)
        print(str(report).splitlines()[-1], flush=True)


if __name__ == "__main__":
    main()
