"""Writes docs/codes.md from the catalogue of codes: `tools/bazel run //tools:codes_page`."""

import argparse
import os
import sys
from pathlib import Path

from opvet._model import catalogue

_HEAD = """\
<!-- Made from python/opvet/_model/codes by `tools/bazel run //tools:codes_page`. Edit those. -->

# Codes

Every finding has one of these codes. `opvet explain CODE` prints the same text, and
[Configuration](configuration.md) says how to waive a finding.

| Code | Meaning |
|---|---|
"""


def page() -> str:
    entries = list(map(catalogue.entry, catalogue.codes()))
    rows = [f"| [`{entry.code}`](#{entry.code}) | {entry.summary} |\n" for entry in entries]
    sections = [f"\n## {e.code}\n\n{e.summary}\n\n{e.explanation}\n" for e in entries]
    return "".join([_HEAD, *rows, *sections])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if the page is out of date")
    check = parser.parse_args(argv).check
    file = Path(os.environ.get("BUILD_WORKSPACE_DIRECTORY", "."), "docs", "codes.md")
    if not check:
        file.write_text(page(), "utf-8")
    elif not file.exists() or file.read_text("utf-8") != page():
        print(f"{file} is out of date: run tools/bazel run //tools:codes_page", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
