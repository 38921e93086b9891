"""Which files, and which of their lines, may use a name. It spares parsing the rest."""

import functools
import os
import re
from collections.abc import Iterator, Sequence

from opvet._lint.source import Source

# After a word: anything but the rest of a word, or of a sentence.
_USE = re.compile(r"(?!\w| (?!as |if |else )[a-z]+ )|(?<=class) ")
# Before a word: the start of a longer one, or an owner that has nothing of the project's.
_NO_USE = re.compile(r"(?<=\w)|(?<=\bdef )|(?<=\btl\.)|(?<=\bself\.)|(?<=[^.]\btorch\.)")
# One pass over every word costs about as much as this many searches for one.
_MAX_SEARCHES = 64
_IMPORTED = re.compile(rb"import(?:[ \t]*\([^)]*|(?:.*\\\r?\n)*.*)")
_WORD_BYTES = bytes(c if c > 127 or chr(c).isalnum() or c in b"_*" else 32 for c in range(256))


class Vocabulary:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._imported = functools.cache(_imported)
        self._words = functools.cache(lambda source: _words(source.data.replace(b"*", b" ")))

    def users(self, names: set[tuple[str, Source]]) -> Iterator[tuple[Source, set[str]]]:
        """Each file that may use some of the names, which come with the file that binds them."""
        homes = {home for _, home in names}
        wanted = {name.encode() for name, _ in names}
        # A file has to import the name, or a module on the way to it.
        modules = {part for home in homes for part in home.path.removesuffix(".py").split("/")}
        ways = wanted | {b"*", *map(os.fsencode, modules)}
        for source in self._sources:
            has_access = source in homes or not self._imported(source).isdisjoint(ways)
            if (has_access or b"torch.ops" in source.data) and (
                hits := self._words(source) & wanted
            ):
                yield source, {word.decode() for word in hits}


def _imported(source: Source) -> set[bytes]:
    return _words(b" ".join(_IMPORTED.findall(source.data)))


def _words(text: bytes) -> set[bytes]:
    return set(text.translate(_WORD_BYTES).split())


def _occurrences(text: str, words: set[str]) -> Iterator[tuple[int, int]]:
    if len(words) > _MAX_SEARCHES:
        yield from (match.span() for match in re.finditer(r"\w+", text) if match[0] in words)
        return
    for word in words:
        at = text.find(word)
        while at >= 0:
            yield at, at + len(word)
            at = text.find(word, at + len(word))


def lines_with(text: str, words: set[str]) -> list[int]:
    """Where the words may be code that matters. A hit in a function has that function parsed."""
    found = _occurrences(text, words)
    starts = [at for at, end in found if _USE.match(text, end) and not _NO_USE.match(text, at)]
    lines, line, counted = [], 1, 0
    for start in sorted(starts):
        line += text.count("\n", counted, start)
        counted = start
        lines.append(line)
    return lines
