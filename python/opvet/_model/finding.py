"""One thing that is wrong, and all that is needed to act on it."""

from dataclasses import dataclass
from typing import Literal

from opvet._model import catalogue

Severity = Literal["error", "warning"]
ErrorMap = tuple[tuple[float, ...], ...]

_EXCERPT_REACH = 120  # Characters shown on each side of the column: a whole ordinary line.


@dataclass(frozen=True)
class Location:
    path: str
    line: int
    column: int | None = None  # Counted from 1.
    function: str | None = None
    excerpt: str | None = None  # The text of the line.

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"


@dataclass(frozen=True, kw_only=True)
class Finding:
    """An error is proved. A warning is a hazard, or rests on values that the user did not supply.

    Attributes:
        code: A slug that `opvet explain` knows.
        message: One sentence on what is wrong.
        subject: The operator, Function or callable at fault.
        argument: The name of the argument concerned, if there is one.
        location: Where to look in the source.
        notes: Labelled evidence and advice, such as `("hint", "...")`, in the order of display.
        replay: A call that shows the finding again.
        error_map: A coarse grid over the tensor, rows by columns, of the relative error.
    """

    code: str
    severity: Severity
    message: str
    subject: str
    argument: str | None = None
    location: Location | None = None
    notes: tuple[tuple[str, str], ...] = ()
    replay: str | None = None
    error_map: ErrorMap | None = None

    def __post_init__(self) -> None:
        if self.code not in catalogue.codes():
            raise ValueError(f"{self.code!r} is not in the catalogue of codes")

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> list[str]:
        lines = [f"{self.severity}[{self.code}] {self.subject}: {self.message}"]
        if where := self.location:
            column = f":{where.column}" if where.column else ""
            function = f", in {where.function}" if where.function else ""
            lines.append(f"  --> {where}{column}{function}")
            lines += _excerpt(where)
        notes = [*self.notes, *([("replay", self.replay)] if self.replay else [])]
        return lines + [f"  {label:8} {text}" for label, text in notes]


def _excerpt(where: Location) -> list[str]:
    """The line, or the part of a long one around the column, with a caret under the column."""
    if where.excerpt is None:
        return []
    at = (where.column or 1) - 1
    before = where.excerpt[:at].lstrip()[-_EXCERPT_REACH:].replace("\t", " ")
    after = where.excerpt[at : at + _EXCERPT_REACH].replace("\t", " ")
    return [f"   | {before}{after}".rstrip(), f"   | {' ' * len(printable(before))}^"]


def printable(text: str) -> str:
    """Spells out control characters, so that a user's name cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
