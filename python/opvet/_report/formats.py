"""The formats by name. Each is a module `NAME_format` with `render(report)`, loaded when used."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opvet._report.report import Report

# The suffix that stands for each, where a file is named and no format.
SUFFIXES = {"text": ".txt", "json": ".json", "junit": ".xml", "sarif": ".sarif", "html": ".html"}


def render(report: "Report", name: str) -> str:
    """All formats but text are ASCII, so that no encoding of a stream or file can spoil them."""
    text: str = importlib.import_module(f"opvet._report.{name}_format").render(report)
    return text
