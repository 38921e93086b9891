"""`opvet explain`: the catalogue of codes, on the terminal."""

import argparse
import sys

from opvet._model import catalogue
from opvet._model.errors import OpvetError
from opvet._model.names import unknown_name
from opvet._report.destination import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("code", nargs="?", metavar="CODE", help="without one, lists all codes")


def run(options: argparse.Namespace) -> int:
    codes = catalogue.codes()
    if options.code is None:
        width = max(map(len, codes))
        text = "\n".join(f"{code:{width}}  {catalogue.entry(code).summary}" for code in codes)
    elif options.code in codes:
        entry = catalogue.entry(options.code)
        text = f"{entry.code}: {entry.summary}\n\n{entry.explanation}"
    else:
        raise OpvetError(unknown_name("code", options.code, codes))
    show(text, sys.stdout)
    return 0
