"""Flattens nested arguments and results, and names what it finds."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from opvet import _torch_private

Path = tuple[Hashable, ...]

SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size})


class Item(NamedTuple):
    """A step of a path, into a sequence or a mapping."""

    key: Hashable

    def __str__(self) -> str:
        return f"[{self.key!r}]"


class Attribute(NamedTuple):
    """A step of a path, into an object."""

    key: str

    def __str__(self) -> str:
        return f".{self.key}"


class Spec(NamedTuple):
    """How leaves are nested. It is plain data, and pickles."""

    # `tuple`, `list`, a pytree's spec, or an instance of a dataclass without its values.
    container: Any = None
    children: tuple["Spec", ...] = ()
    fields: tuple[str, ...] | None = None  # Of a dataclass.

    def rebuild(self, leaves: Iterator[Any]) -> Any:
        if self.container is None:
            return next(leaves)
        parts = [child.rebuild(leaves) for child in self.children]
        if self.container is tuple or self.container is list:
            return self.container(parts)
        if self.fields is None:
            return _torch_private.tree_unflatten(parts, self.container)
        return _with_fields(self.container, dict(zip(self.fields, parts, strict=True)))


_LEAF = Spec()
Flattened = tuple[list[tuple[Path, Any]], Spec]


def flatten(value: Any, path: Path = ()) -> Flattened:
    """The leaves with their paths, and how they are nested.

    Containers are torch's pytrees, and dataclasses, which pytrees take for leaves.
    """
    if isinstance(value, torch.Tensor):
        return [(path, value)], _LEAF
    if type(value) in (tuple, list):  # Every result comes here, and pytrees are slow.
        parts = [flatten(item, (*path, Item(index))) for index, item in enumerate(value)]
        return _joined(parts, type(value))
    items, container = _torch_private.tree_flatten_with_path(value)
    if not container.is_leaf():
        parts = [flatten(item, (*path, *map(_step, entries))) for entries, item in items]
        return _joined(parts, container)
    # A class or a singleton is its own copy, and must not be emptied.
    if dataclasses.is_dataclass(value) and copy.copy(value) is not value:
        fields = tuple(f.name for f in dataclasses.fields(value) if hasattr(value, f.name))
        parts = [flatten(getattr(value, name), (*path, Attribute(name))) for name in fields]
        return _joined(parts, _with_fields(value, dict.fromkeys(fields)), fields)
    return [(path, value)], _LEAF


def _joined(
    parts: Sequence[Flattened], container: Any, fields: tuple[str, ...] | None = None
) -> Flattened:
    spec = Spec(container, tuple(child for _, child in parts), fields)
    return [leaf for leaves, _ in parts for leaf in leaves], spec


def _step(entry: Any) -> Hashable:
    if hasattr(entry, "name"):
        return Attribute(entry.name)
    return Item(entry.idx if hasattr(entry, "idx") else getattr(entry, "key", entry))


def _with_fields(instance: Any, values: Mapping[str, Any]) -> Any:
    twin = copy.copy(instance)
    for name, value in values.items():
        object.__setattr__(twin, name, value)  # Also for a frozen one.
    return twin


def spelt(path: Path) -> str:
    """As in `state['h']`."""
    return "".join(map(str, path))


def tensors_in(value: Any, name: str) -> dict[str, torch.Tensor]:
    # The watch comes here for every argument of every Function, and pytrees are slow.
    if isinstance(value, torch.Tensor):
        return {name: value}
    if type(value) in SCALARS:
        return {}
    if type(value) in (tuple, list):
        found = {}
        for index, item in enumerate(value):
            if type(item) not in SCALARS:
                found.update(tensors_in(item, f"{name}[{index}]"))
        return found
    leaves = flatten(value, (name,))[0]
    return {spelt(path): leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor)}


def positional_names(fn: Callable[..., Any], count: int) -> list[str]:
    """What `fn` calls its first `count` positional arguments."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):  # A builtin may have no signature.
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return (names + [f"{rest}[{i}]" for i in range(count - len(names))])[:count]


def named_tensors(
    names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, torch.Tensor]:
    arguments = [*zip(names, args, strict=True), *kwargs.items()]
    return {k: v for name, value in arguments for k, v in tensors_in(value, name).items()}
