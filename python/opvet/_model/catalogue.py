"""The catalogue of codes.

Each code is one file, `codes/CODE.md`: a line of summary, a blank line, and the explanation.
"""

import functools
from dataclasses import dataclass
from pathlib import Path

_FOLDER = Path(__file__).parent / "codes"


@dataclass(frozen=True)
class Entry:
    code: str
    summary: str
    explanation: str  # Markdown.


@functools.cache
def codes() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _FOLDER.glob("*.md")))


def entry(code: str) -> Entry:
    summary, _, explanation = (_FOLDER / f"{code}.md").read_text("utf-8").partition("\n")
    return Entry(code, summary, explanation.strip())
