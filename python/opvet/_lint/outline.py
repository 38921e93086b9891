"""Parses a file with its long functions left out, and each of those when it is needed.

Most of a kernel library is never reached from a Function, and parsing is the largest cost. The
functions are found by their indentation, which a string or a bracket can defeat. The parser then
objects, and the caller parses the whole file.
"""

import ast
import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# Below these sizes, leaving something out saves too little to pay for parsing it by itself.
_MIN_FILE_CHARACTERS = 2048
_MIN_FUNCTION_LINES = 4
# Blank lines are the quickest way to a function's line numbers, until there are this many.
_MAX_PADDING = 2000

_HEADER = re.compile(r"\n([ \t]*)def (\w+)\(")
# The arguments of Triton's decorators are long, and say nothing of what the kernel does.
_TUNING = re.compile(r"(\n@\w+\.(?:autotune|heuristics)\()(\{?\n(?: .*\n)*+\}?\))(?=\n)")


class Gap(NamedTuple):
    """Where in the text a function is that was left out."""

    start: int
    end: int


def parse(text: str) -> tuple[ast.Module, dict[ast.AST, Gap]]:
    """The tree, and its definitions that have only their name, decorators and lines."""
    pieces, gaps = [], {}
    line, kept = 1, 0
    for header, end in _long_functions(text) if len(text) >= _MIN_FILE_CHARACTERS else ():
        start = header.start() + 1
        line += text.count("\n", kept, start)
        breaks = text.count("\n", start, end)
        gaps[line] = Gap(start, end)
        # The body is on the last line, so that all that encloses it ends where it should.
        pieces += [text[kept : header.end()], "\n" * breaks, "):pass"]
        line, kept = line + breaks, end
    rest = "".join([*pieces, text[kept:]])
    tree = ast.parse(_TUNING.sub(lambda m: m[1] + "\n" * m[2].count("\n") + ")", rest))
    stubs: dict[ast.AST, Gap] = {
        node: gaps[node.lineno] for node in _definitions(tree.body) if node.lineno in gaps
    }
    if len(stubs) < len(gaps):
        raise SyntaxError("what looks like a function is none")
    return tree, stubs


def parse_gap(text: str, gap: Gap, line: int) -> ast.stmt:
    """The definition, without its decorators."""
    is_indented = text[gap.start] != "d"
    skipped = line - 1 - is_indented
    padding = skipped if skipped <= _MAX_PADDING else 0
    opening = "\n" * padding + ("if 1:\n" if is_indented else "")
    node = ast.parse(opening + text[gap.start : gap.end]).body[0]
    if padding < skipped:
        ast.increment_lineno(node, skipped)
    return node.body[0] if isinstance(node, ast.If) else node


def definition_at(tree: ast.Module, line: int) -> ast.stmt | None:
    return next((node for node in _definitions(tree.body) if node.lineno == line), None)


def _long_functions(text: str) -> Iterator[tuple[re.Match[str], int]]:
    at = 0
    while header := _HEADER.search(text, at):
        after = _next_statement(header[1]).search(text, header.end())
        at = after.start() if after else len(text)
        body = text[header.end() : at].rstrip()
        ends_in_string = body.count('"""') % 2 or body.count("'''") % 2
        if body.count("\n") >= _MIN_FUNCTION_LINES and not ends_in_string:
            yield header, header.end() + len(body)


@functools.cache
def _next_statement(indent: str) -> re.Pattern[str]:
    """A line that is not further indented, not blank, no comment and no closing bracket."""
    return re.compile(rf"\n(?!{indent}[ \t)\]]|[ \t]*[\n#])")


def _definitions(block: Sequence[ast.AST]) -> Iterator[ast.FunctionDef]:
    """Those that are not inside another function."""
    for node in block:
        if type(node) is ast.FunctionDef:
            yield node
        elif type(node) not in (ast.Assign, ast.ImportFrom, ast.AsyncFunctionDef):
            for field in ("body", "orelse", "finalbody", "handlers", "cases"):
                yield from _definitions(getattr(node, field, ()))
