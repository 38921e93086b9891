"""Validation of the names that users type: checks, codes, variations."""

import difflib
from collections.abc import Collection, Iterable


def unknown_name(kind: str, name: object, known: Collection[str]) -> str:
    """The message for a name that is not among `known`."""
    close = difflib.get_close_matches(str(name), known, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return f"unknown {kind} {name!r}.{guess} Known: {', '.join(known)}."


def chosen_names(
    option: str, value: str | Iterable[str], kind: str, known: Collection[str]
) -> frozenset[str]:
    """The names in `value`, one or several. `option` starts the message if one is not known."""
    if not isinstance(value, Iterable):
        raise TypeError(f"{option} takes a list of names, not {type(value).__name__}")
    names = [value] if isinstance(value, str) else list(value)
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise ValueError(f"{option}: {unknown_name(kind, name, known)}")
    return frozenset(names)
