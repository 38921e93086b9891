"""What the user can choose of a watched run, on the command line of `opvet run` and of pytest."""

import argparse
import fnmatch
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_BUDGET = "1GiB"
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMG])(?:iB|B)?|B)?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Settings:
    ops: str
    budget: int  # Bytes, for the copies of all kept calls together.
    no_replay: list[str]  # Shell patterns on names.

    def excludes(self, name: str) -> bool:
        return any(name == p or fnmatch.fnmatchcase(name, p) for p in self.no_replay)


def add_arguments(add: Callable[..., Any], prefix: str = "--") -> None:
    add(
        f"{prefix}ops",
        choices=("custom", "all"),
        default="custom",
        help="all: watch PyTorch's own operators too (default: custom)",
    )
    add(
        f"{prefix}budget",
        metavar="SIZE",
        type=size,
        default=_BUDGET,
        help=f"memory for the arguments of the kept calls (default: {_BUDGET})",
    )
    add(
        f"{prefix}no-replay",
        metavar="PATTERN",
        action="append",
        default=[],
        help="only watch the operators and Functions of this name; '*' for all",
    )


def size(text: str) -> int:
    if not (found := _SIZE.fullmatch(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 4096, 512MiB or 1.5GiB")
    return int(float(found[1]) * 1024 ** " KMG".index((found[2] or " ").upper()))
