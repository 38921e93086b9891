"""Where a report goes, and in which format."""

import os
import sys
from pathlib import Path
from typing import TextIO

from opvet._model.errors import OpvetError
from opvet._model.finding import printable
from opvet._report import formats, paths, text_format
from opvet._report.report import Report


class Destination:
    """Made before the work, so that a file that cannot be written is refused before it too.

    Args:
        format: A key of `formats.SUFFIXES`. By default the one of the file's suffix, or else text.
        file: By default the report goes to stdout.
    """

    def __init__(self, format: str | None = None, file: Path | None = None) -> None:
        by_suffix = {suffix: name for name, suffix in formats.SUFFIXES.items()}
        self.format = format or by_suffix.get(file.suffix.lower() if file else "", "text")
        self.file = paths.absolute(file) if file else None
        if self.file and self.file.is_dir():
            raise OpvetError(f"cannot write the report to {self.file}: it is a folder")
        if self.file and not os.access(
            self.file if self.file.exists() else self.file.parent, os.W_OK
        ):
            cause = "it is read-only" if self.file.parent.is_dir() else "there is no such folder"
            raise OpvetError(f"cannot write the report to {self.file}: {cause}")

    def refuse_overwriting(self, known: Path | None) -> None:
        if self.file and known and self.file.resolve() == known.resolve():
            raise OpvetError(f"the report would overwrite the known findings in {known}")

    def write(self, report: Report, table: str | None = None) -> None:
        """In the text format, `table` stands in place of the lines for each check."""
        if self.format == "text":
            colour = not self.file and text_format.wants_colour(sys.stdout)
            text = text_format.render(report, table, colour)
        else:
            text = formats.render(report, self.format)
        if not self.file:
            show(text, sys.stdout)
            return
        try:
            self.file.write_text(text + "\n", "utf-8")
        except OSError as error:
            show(text_format.render(report, table), sys.stderr)  # It may have taken hours.
            raise OpvetError(f"cannot write the report to {self.file}: {error.strerror}") from error
        show(f"{text_format.summary(report)}; see {printable(str(self.file))}", sys.stderr)


def show(text: str, stream: TextIO) -> None:
    """Prints, and spells out what the stream's encoding lacks."""
    encoding = stream.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:
        # A reader such as `head` has had enough. Python would meet the error again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
