"""The manual's pages, as GitHub reads them."""

import functools
import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

TOP = Path(__file__).parents[2]
_MARKDOWN = MarkdownIt().enable("table")


class Page:
    def __init__(self, file):
        self.file = file
        self._tokens = _MARKDOWN.parse(file.read_text("utf-8"))

    def __str__(self):
        return self.file.name

    def fences(self, language):
        """The number of each one's first line, and its text."""
        fences = [token for token in self._tokens if token.type == "fence"]
        return [(f.map[0] + 2, f.content) for f in fences if f.info.strip() == language]

    def program(self):
        """The `python` fences, in their places, so that a traceback's lines are the page's."""
        text = ""
        for line, code in self.fences("python"):
            text += "\n" * (line - 1 - text.count("\n")) + code
        return text

    def anchors(self):
        slugs = Counter()
        for before, token in zip(self._tokens, self._tokens[1:], strict=False):
            if before.type == "heading_open":
                title = "".join(child.content for child in token.children).lower()
                slugs[re.sub(r"[^\w -]", "", title).replace(" ", "-")] += 1
        return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}

    def links(self):
        """The path and the anchor of each relative link and image."""
        children = [child for token in self._tokens for child in token.children or ()]
        targets = filter(
            None, (child.attrGet("href") or child.attrGet("src") for child in children)
        )
        return [
            (unquote(u.path), unquote(u.fragment)) for u in map(urlsplit, targets) if not u.scheme
        ]

    def broken_links(self):
        # Bazel gives a test links to the pages, and a page may point to any file of the checkout.
        here = self.file.resolve()
        broken = []
        for path, anchor in self.links():
            target = here.parent / path if path else here
            if not target.exists():
                broken.append(path)
            elif anchor and target.suffix == ".md" and anchor not in _anchors_of(target):
                broken.append(f"{path}#{anchor}")
        return broken


@functools.cache
def _anchors_of(file):
    return Page(file).anchors()


PAGES = [Page(file) for file in [TOP / "README.md", *sorted(TOP.glob("docs/**/*.md"))]]
