"""Finds the tensors that objects hold, lends the objects other ones, and puts everything back.

The objects are modules, closures, partials, globals and plain objects. They are changed in place,
since a backward may reach them again by a reference of its own.
"""

import collections
import contextlib
import enum
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opvet._hooks.attributes import is_method
from opvet._hooks.tree import SCALARS, Attribute, Item, Path

# Bounds the search from a function whose globals lead into a whole application. A tensor that it
# misses and that requires grad is still found in the autograd graph, and named as not covered.
_MOST_OBJECTS = 20_000
# Where a module keeps what is assigned to it, besides its __dict__.
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_LIBRARIES = sys.stdlib_module_names | {"torch", "opvet", "triton", "numpy", "_pytest"}


class Reach(enum.IntEnum):
    """How the operator comes by an object."""

    PASSED = 0  # It lies in an argument, and so is put back after each call.
    BOUND = 1  # It lies in an argument of a partial.
    CAPTURED = 2  # It is in a closure, a global or an attribute of the operator's own.


class Table(NamedTuple):
    """The places in one object that can be assigned to."""

    read: Callable[[], dict[Any, Any]]
    put: Callable[[Any, Any], object]
    clear: Callable[[], object] | None = None  # Set for a dict, which can gain places.


class _Part(NamedTuple):
    path: Path
    value: Any
    reach: Reach


@dataclass
class Holders:
    """What can be reached from some roots, each by its shortest path."""

    tensors: dict[int, tuple[Path, Tensor, Reach]] = field(default_factory=dict)  # By id.
    modules: list[nn.Module] = field(default_factory=list)
    generators: list[torch.Generator] = field(default_factory=list)
    # Each place that held something, with that.
    places: list[tuple[Table, Any, Any]] = field(default_factory=list)
    # For what must not change from call to call: each gives a function that brings back its state.
    savers: list[Callable[[], Callable[[], object]]] = field(default_factory=list)

    @classmethod
    def of(cls, roots: Iterable[tuple[Path, Any, Reach]], code: bool = True) -> "Holders":
        """Without `code`, functions and modules are not looked into."""
        found, seen = cls(), dict[int, object]()
        pending = [collections.deque[_Part]() for _ in Reach]
        for root in roots:
            pending[root[2]].append(_Part(*root))
        while len(seen) < _MOST_OBJECTS and (queue := next(filter(None, pending), None)):
            part = queue.popleft()
            if type(part.value) in SCALARS or id(part.value) in seen:
                continue
            seen[id(part.value)] = part.value
            if isinstance(part.value, Tensor):
                found.tensors[id(part.value)] = part
            elif isinstance(part.value, torch.Generator):
                found.generators.append(part.value)
            elif code or not callable(part.value):
                for inner in found._open(*part):
                    pending[inner.reach].append(inner)
        return found

    def _open(self, path: Path, value: Any, reach: Reach) -> Iterator[_Part]:
        if isinstance(value, tuple):
            yield from (_Part((*path, Item(i)), item, reach) for i, item in enumerate(value))
        elif isinstance(value, dict | list | collections.deque):
            table = _items(value) if isinstance(value, dict) else _elements(value)
            if reach == Reach.PASSED:
                self.savers.append(functools.partial(_saved_container, value))
            yield from self._parts(table, lambda key: (*path, Item(key)), reach)
        elif isinstance(value, nn.Module):
            yield from self._open_module(path, value, reach)
        elif isinstance(value, functools.partial):
            yield from self._open_partial(path, value, max(reach, Reach.BOUND))
        elif isinstance(value, types.FunctionType):
            yield from self._open_function(value)
        elif isinstance(value, types.MethodType | staticmethod | classmethod):
            yield _Part(path, value.__func__, Reach.CAPTURED)
            yield _Part(path, getattr(value, "__self__", None), Reach.CAPTURED)
        elif is_method(value):
            yield _Part(path, value.__self__, Reach.CAPTURED)
        elif isinstance(value, torch.library.CustomOpDef):
            yield from (_Part(path, v, Reach.CAPTURED) for v in vars(value).values() if callable(v))
        elif isinstance(value, type):
            for owner in filter(_is_users, value.__mro__):
                yield from self._parts(_class_table(owner), _in_class(owner), Reach.CAPTURED)
        elif isinstance(value, types.SimpleNamespace) or _is_data(value):
            for table in _attribute_tables(value):
                if reach == Reach.PASSED:
                    self.savers.append(functools.partial(_saved_table, table))
                yield from self._parts(table, lambda name: (*path, Attribute(name)), reach)
            yield _Part(path, type(value), Reach.CAPTURED)

    def _parts(self, table: Table, path_of: Callable[[Any], Path], reach: Reach) -> Iterator[_Part]:
        for key, value in table.read().items():
            self.places.append((table, key, value))
            yield _Part(path_of(key), value, reach)

    def _open_module(self, path: Path, module: nn.Module, reach: Reach) -> Iterator[_Part]:
        """Its attributes are put back one level deep: what lies deeper is a cache of its own."""
        self.modules.append(module)
        attributes = vars(module)
        for name in (*_REGISTRIES, None):
            table = _items(attributes[name] if name else attributes)
            self.savers.append(functools.partial(_saved_table, table))
            inner = reach if name else Reach.CAPTURED
            for part in self._parts(table, lambda key: (*path, Attribute(key)), inner):
                if name or part.path[-1].key not in _MODULE_INTERNALS:  # type: ignore[attr-defined]
                    yield part
        yield _Part(path, type(module), Reach.CAPTURED)

    def _open_partial(self, path: Path, fn: Any, reach: Reach) -> Iterator[_Part]:
        def put(_: object, args: tuple[Any, ...]) -> None:
            fn.__setstate__((fn.func, args, fn.keywords, vars(fn)))

        yield _Part(path, fn.func, reach)
        bound = Table(lambda: {"args": fn.args}, put)
        yield from self._parts(bound, lambda name: (*path, Attribute(name)), reach)
        yield from self._parts(_items(fn.keywords), lambda name: (name,), reach)

    def _open_function(self, fn: types.FunctionType) -> Iterator[_Part]:
        yield _Part((fn.__name__,), getattr(fn, "__wrapped__", None), Reach.CAPTURED)
        if fn.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES:
            return
        cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
        used, shared = sorted(_names_in(fn.__code__) & fn.__globals__.keys()), fn.__globals__
        for table in (
            Table(lambda: _contents(cells), lambda k, v: setattr(cells[k], "cell_contents", v)),
            Table(lambda: {name: shared[name] for name in used}, shared.__setitem__),
            _items(fn.__kwdefaults__ or {}),
        ):
            yield from self._parts(table, lambda name: (name,), Reach.CAPTURED)
        defaults = _attributes(fn, ["__defaults__"])
        yield from self._parts(
            defaults, lambda name: (fn.__name__, Attribute(name)), Reach.CAPTURED
        )

    def save(self) -> Callable[[], None]:
        """A function that brings back the present attributes of modules and passed objects."""
        restorers = [saver() for saver in self.savers]

        def restore() -> None:
            for restorer in restorers:
                restorer()

        return restore

    def places_of(self, ids: Iterable[int]) -> list[tuple[Table, Any, Any]]:
        """The places that hold one of these tensors, alone or in a tuple."""
        marks = dict.fromkeys(ids)
        return [place for place in self.places if substituted(place[2], marks) is not place[2]]


def substituted(value: Any, replacements: Mapping[int, Any]) -> Any:
    """With tensors swapped by their id, also inside tuples. `value` itself if there is none."""
    if not isinstance(value, tuple):
        return replacements.get(id(value), value)
    items = [substituted(item, replacements) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return getattr(type(value), "_make", type(value))(items)


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _is_users(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] not in _LIBRARIES


def _is_data(value: object) -> bool:
    """Whether it is an object that may hold a user's tensors, unlike a logger or a stream."""
    kind = type(value)
    return _is_users(kind) or kind.__module__.startswith(("torch.distributions", "argparse"))


def _items(mapping: Any) -> Table:
    # A scripted module keeps its tensors in C++, behind wrappers that cannot be cleared.
    return Table(
        lambda: dict(mapping.items()), mapping.__setitem__, getattr(mapping, "clear", None)
    )


def _elements(sequence: Any) -> Table:
    def put(index: int, value: Any) -> None:
        if index < len(sequence):  # The operator may have shortened it.
            sequence[index] = value

    return Table(lambda: dict(enumerate(sequence)), put)


def _attributes(owner: object, names: list[str]) -> Table:
    def read() -> dict[str, Any]:
        return {name: getattr(owner, name) for name in names if hasattr(owner, name)}

    return Table(read, functools.partial(object.__setattr__, owner))


def _attribute_tables(owner: object) -> Iterator[Table]:
    members = (
        item for kind in filter(_is_users, type(owner).__mro__) for item in vars(kind).items()
    )
    if slots := [
        name for name, member in members if isinstance(member, types.MemberDescriptorType)
    ]:
        yield _attributes(owner, slots)
    if type(owner).__dictoffset__:
        yield _items(vars(owner))


def _class_table(owner: type) -> Table:
    def read() -> dict[str, Any]:
        return {k: v for k, v in vars(owner).items() if k == "__call__" or not k.startswith("__")}

    return Table(read, functools.partial(setattr, owner))


def _in_class(owner: type) -> Callable[[str], Path]:
    return lambda name: (owner.__name__, Attribute(name))


def _contents(cells: Mapping[str, types.CellType]) -> dict[str, Any]:
    found = {}
    for name, cell in cells.items():
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            found[name] = cell.cell_contents
    return found


def _names_in(code: types.CodeType) -> set[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_names_in, nested))


def _saved_table(table: Table) -> Callable[[], None]:
    contents = table.read()

    def restore() -> None:
        if table.clear:
            table.clear()
        for key, value in contents.items():
            table.put(key, value)

    return restore


def _saved_container(container: Any) -> Callable[[], None]:
    if isinstance(container, dict):
        return _saved_table(_items(container))
    contents = list(container)

    def restore() -> None:
        container.clear()
        container.extend(contents)

    return restore
