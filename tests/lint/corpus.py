"""Reads the small programs in cases/. Each is linted, and run on torch to show what is true of it.

    raises: PATTERN         The error with which a faulty program of this file ends.
    === NAME                Starts a case. `-> PATTERN` after the name gives it another error.
    --- PATH                Starts a file of the case. The first is main.py, which is the one run.
    {{FAULTY||SOUND}}       The text of the faulty program, and that of its sound twin.
    # error[CODE]           A finding on this line of the faulty program. The twin has none.
    # undecided             The gradient count of the class on this line cannot be decided.

Every file starts with IMPORTS. For brevity most methods have no @staticmethod: torch takes them
from the class, and so needs none.
"""

import re
from pathlib import Path
from typing import NamedTuple

IMPORTS = (
    "import functools, torch; import torch.nn.functional as F; from torch import Tensor; "
    "from torch.autograd import Function; from torch.library import custom_op\n"
)
_CHOICE = re.compile(r"\{\{(.*?)\|\|(.*?)\}\}(?!\})", re.DOTALL)
_MARK = re.compile(r"(error|warning)\[([\w-]+)\]")


class Program(NamedTuple):
    name: str
    files: dict[str, str]
    raises: str | None  # None for a sound one.

    def write(self, folder: Path) -> None:
        for name, text in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    def lines(self) -> list[tuple[str, int, str]]:
        return [
            (name, number, line)
            for name, text in self.files.items()
            for number, line in enumerate(text.split("\n"), start=1)
        ]

    def findings(self) -> list[tuple[str, int, str, str]]:
        marks = [(n, at, *mark) for n, at, line in self.lines() for mark in _MARK.findall(line)]
        return sorted(marks) if self.raises else []

    def undecided(self) -> list[str]:
        return sorted(f"{name}:{at}" for name, at, line in self.lines() if "# undecided" in line)


def programs() -> list[Program]:
    found = []
    for path in sorted(Path(__file__).with_name("cases").glob("*.txt")):
        head, *cases = re.split(r"^=== ", path.read_text(), flags=re.MULTILINE)
        for case in cases:
            title, _, text = case.partition("\n")
            name, _, raises = title.partition(" -> ")
            name = f"{path.stem}: {name}"
            if _MARK.search(text):
                raises = raises or head.removeprefix("raises:").strip()
                assert raises and _CHOICE.search(text), f"{name} needs an error and a twin"
                found.append(Program(f"{name} (faulty)", _files(_CHOICE.sub(r"\1", text)), raises))
            found.append(Program(name, _files(_CHOICE.sub(r"\2", text)), None))
    return found


def _files(text: str) -> dict[str, str]:
    parts = ["main.py", *re.split(r"^--- (.*)\n", text, flags=re.MULTILINE)]
    return {name: IMPORTS + body for name, body in zip(parts[::2], parts[1::2], strict=True)}
