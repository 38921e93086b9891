"""Which parameters a Triton kernel may store through, from its text alone.

Kernels are much of a library's code, and most store only to tensors that have just been made. This
screen errs towards too many names. It never leads to a finding: it says which kernels to parse.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_PROSE = re.compile(r'#.*|"""(?s:.*?)"""|"[^"\n]*"' + r"|'[^'\n]*'")
_NAME = re.compile(r"\w+")
_PUNCTUATION = re.compile(r"[][(){},]")
_HEADER = re.compile(r"def \w+\(([^][()*/]*)\)[^:]*:")
_PARAMETER = re.compile(r",\s*(\w+)(: \w+\.constexpr)?")
_KEYWORD = re.compile(r"\s*(\w+) ?=(?!=)")
_STORE = re.compile(r"(?:store|atomic_)\w*\(")
_INNER_KERNEL = re.compile(r"\n[ \t]*+(?:[\w, ]++= ?)?(\w++)\(")
# With the lines that go on with it, and unless its value is plainly no pointer.
_ASSIGNMENT = re.compile(
    r"\n([ \t]*+)([\w, ]++)=(?! ?tl\.(?:load|dot|where|zeros|sum|arange)\()"
    r"(.*+(?:\n++\1[ \t)\]].*+)*+)"
)
_ONE_LINER = re.compile(r"(\n[ \t]*+)(?:if|elif|else|for|while)\b.*?: +(?=\S)")
_LOADED = re.compile(r"\.load\(\s*\w+")


class Screen(NamedTuple):
    parameters: list[str]
    suspects: set[str]

    def suspects_argument(self, key: int | str) -> bool:
        """`key` is the argument's position or keyword."""
        names = [key] if isinstance(key, str) else self.parameters[key : key + 1]
        return not self.suspects.isdisjoint(names)


NO_STORES = Screen([], set())


def screen(text: str, inner_kernel: Callable[[str], Screen | None]) -> Screen | None:
    """None if it may store through anything. `inner_kernel` gives the screen of one by name."""
    text = _PROSE.sub("", text.replace("\\\n", " "))
    if (header := _HEADER.search(text)) is None:
        return None
    body = _ONE_LINER.sub(r"\1", "\n " + text[header.end() :].replace(";", "\n "))
    pointers = []
    for store in _STORE.finditer(body):
        arguments = _arguments(body, store.end())
        pointers += [body[body.rfind("\n", 0, store.start()) : store.start()], next(arguments)]
        if "=" in pointers[-1]:
            pointers += arguments
    for call in _INNER_KERNEL.finditer(body):
        callee = inner_kernel(call[1])
        for position, argument in enumerate(
            _arguments(body, call.end()) if callee != NO_STORES else ()
        ):
            named = _KEYWORD.match(argument)
            if callee is None or callee.suspects_argument(named[1] if named else position):
                pointers.append(argument)
    parameters = _PARAMETER.findall("," + header[1])
    variables = {name for name, is_constant in parameters if not is_constant}
    return Screen([name for name, _ in parameters], variables & _sources(pointers, body))


def _sources(texts: list[str], body: str) -> set[str]:
    """The names in `texts`, and all that `body` assigns to those."""
    assigned: dict[str, list[str]] = {}
    for _, targets, value in _ASSIGNMENT.findall(body) if texts else ():
        for name in targets.replace(",", " ").split():
            assigned.setdefault(name, []).append(value)
    names: set[str] = set()
    while texts:
        found = set(_NAME.findall(_LOADED.sub("", ";".join(texts)))) - names
        names |= found
        texts = [value for name in found & assigned.keys() for value in assigned[name]]
    return names


def _arguments(text: str, start: int) -> Iterator[str]:
    """Those in the bracket that opens before `start`."""
    depth = 0
    for mark in _PUNCTUATION.finditer(text, start):
        if (character := mark[0]) in "([{":
            depth += 1
        elif depth:
            depth -= character != ","
        else:
            yield text[start : mark.start()]
            start = mark.end()
            if character != ",":
                return
    yield text[start:]
