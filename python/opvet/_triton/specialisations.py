"""Counts the specialisations that launches on a GPU need, each of which takes seconds to compile.

Whether Triton has one in a cache is not asked, so that the count is the same in every run.
"""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opvet._hooks import frames
from opvet._hooks.attributes import replaced
from opvet._model.errors import OpvetError
from opvet._report import progress
from opvet._triton import private
from opvet._triton.experiment import note_launch

# Triton compiles apart for pointers and integers that are multiples of this.
_DIVISIBILITY = 16
# Other sizes and combined cases may need this many new ones, about a minute of compiling. From
# then on, only the cases that share a known one are tried.
_MOST_FOR_SEARCH = 48


class PastTheLimit(OpvetError):
    """A launch needs a new specialisation, and the search has had its share."""


@dataclass
class _Tally:
    seen: set[Hashable] = field(default_factory=set)
    for_search: int = 0  # Those that were first met within `limited`.
    is_limited: bool = False


_tally = _Tally()


def of(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    """Equal for launches of a JITFunction that share their compiled code."""
    given = dict(zip(kernel.arg_names, args, strict=False)) | dict(kwargs)
    values = [_traits(given.pop(p.name, None), p) for p in kernel.params]
    options = sorted((k, repr(v)) for k, v in given.items() if k not in ("grid", "warmup"))
    return kernel.fn, *values, *options


def _traits(value: Any, parameter: Any) -> object:
    if parameter.is_constexpr:
        return repr(value)
    if isinstance(value, tuple):
        return tuple(_traits(part, parameter) for part in value)
    by_value = not parameter.do_not_specialize
    by_alignment = by_value and not parameter.do_not_specialize_on_alignment
    if hasattr(value, "data_ptr"):
        return value.dtype, by_alignment and frames.invoke(value.data_ptr) % _DIVISIBILITY == 0
    if type(value) is int:
        is_narrow = -(2**31) <= value < 2**31
        return is_narrow, by_value and value == 1, by_alignment and value % _DIVISIBILITY == 0
    return type(value), repr(getattr(value, "block_shape", None))


@contextlib.contextmanager
def counted() -> Iterator[None]:
    original = private.JITFunction.run

    @frames.forwarding
    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("warmup"):
            _note(kernel, args, kwargs)
        return original(kernel, *args, **kwargs)

    with replaced(private.JITFunction, run=run), replaced(_tally, seen=set(), for_search=0):
        yield


def _note(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    note_launch(kernel, args, kwargs)
    if (specialisation := of(kernel, args, kwargs)) in _tally.seen:
        return
    if _tally.is_limited:
        if _tally.for_search >= _MOST_FOR_SEARCH:
            raise PastTheLimit(
                f"`{kernel.fn.__name__}` would be compiled once more: give max_cases to try it"
            )
        _tally.for_search += 1
    _tally.seen.add(specialisation)
    progress.activity(f"compiling {kernel.fn.__name__} (Triton kernel {len(_tally.seen)})")


def limited(is_limited: bool) -> contextlib.AbstractContextManager[None]:
    """Within it, a launch may raise PastTheLimit."""
    return replaced(_tally, is_limited=is_limited)
