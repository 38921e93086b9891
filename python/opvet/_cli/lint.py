"""`opvet lint`: the rules of docs/lint.md over files and folders."""

import argparse
import dataclasses

from opvet._lint.entry import OPT_IN, lint
from opvet._model import catalogue
from opvet._model.errors import OpvetError
from opvet._model.finding import printable
from opvet._model.names import unknown_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a Python file, or a folder")
    for flag, purpose in (
        ("--select", f"turn on opt-in rules: {', '.join(OPT_IN)}"),
        ("--ignore", "waive findings with these codes"),
    ):
        parser.add_argument(
            flag, action="extend", type=_codes, default=[], metavar="CODE,...", help=purpose
        )
    parser.add_argument("--strict", action="store_true", help="fail on a warning too")
    parser.add_argument(
        "--verbose", action="store_true", help="list the Functions whose count was not decided"
    )
    parser.epilog = "A comment `# opvet: ignore[CODE]` waives a finding on its line."


def _codes(text: str) -> list[str]:
    return [code.strip() for code in text.split(",")]


def run(options: argparse.Namespace) -> int:
    for kind, given, known in (
        ("opt-in rule", options.select, OPT_IN),
        ("code", options.ignore, catalogue.codes()),
    ):
        if unknown := [name for name in given if name not in known]:
            raise OpvetError(unknown_name(kind, unknown[0], known))
    if "" in options.paths:
        raise OpvetError("a path is empty")
    report = lint(options.paths, select=options.select, ignore=options.ignore)
    *undecided, summary = report.results
    for result in undecided if options.verbose else ():
        print(printable(f"not decided: {result.subject}: {result.detail}"))
    if options.strict and report.findings:
        summary = dataclasses.replace(summary, status="failed")
    report = dataclasses.replace(report, results=[summary], strict=options.strict)
    print(report)
    return 0 if report.ok else 1
