"""`opvet explain`: the catalogue of codes, on the terminal."""

import argparse

from opvet._model import catalogue
from opvet._model.errors import OpvetError
from opvet._model.names import unknown_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("code", nargs="?", metavar="CODE", help="without one, lists all codes")


def run(options: argparse.Namespace) -> int:
    codes = catalogue.codes()
    if options.code is None:
        width = max(map(len, codes))
        for code in codes:
            print(f"{code:{width}}  {catalogue.entry(code).summary}")
    elif options.code in codes:
        entry = catalogue.entry(options.code)
        print(f"{entry.code}: {entry.summary}\n\n{entry.explanation}")
    else:
        raise OpvetError(unknown_name("code", options.code, codes))
    return 0
