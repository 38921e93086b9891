"""Flattens nested arguments and results, and names what it finds."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from opvet import _torch_private

Rebuild = Callable[[Iterator[Any]], Any]

_SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size})


def flatten(value: Any, name: str) -> tuple[list[tuple[str, Any]], Rebuild]:
    """The leaves, named as `name[0]` or `name.field`, and a function that nests new ones alike.

    Containers are torch's pytrees, and dataclasses, which pytrees take for leaves.
    """
    if isinstance(value, torch.Tensor):
        return [(name, value)], next
    items, spec = _torch_private.tree_flatten_with_path(value)
    if not spec.is_leaf():
        parts = [flatten(item, name + _torch_private.keystr(path)) for path, item in items]

        def rebuild(leaves: Iterator[Any]) -> Any:
            return _torch_private.tree_unflatten([part(leaves) for _, part in parts], spec)

    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [f.name for f in dataclasses.fields(value) if hasattr(value, f.name)]
        parts = [flatten(getattr(value, field), f"{name}.{field}") for field in fields]

        def rebuild(leaves: Iterator[Any]) -> Any:
            twin = copy.copy(value)
            for field, (_, part) in zip(fields, parts, strict=True):
                object.__setattr__(twin, field, part(leaves))  # Also for a frozen one.
            return twin

    else:
        return [(name, value)], next
    return [leaf for leaves, _ in parts for leaf in leaves], rebuild


def tensors_in(value: Any, name: str) -> dict[str, torch.Tensor]:
    # The watch comes here for every argument of every Function, and pytrees are slow.
    if isinstance(value, torch.Tensor):
        return {name: value}
    if type(value) in _SCALARS:
        return {}
    if type(value) in (tuple, list):
        found = {}
        for index, item in enumerate(value):
            if type(item) not in _SCALARS:
                found.update(tensors_in(item, f"{name}[{index}]"))
        return found
    return {path: leaf for path, leaf in flatten(value, name)[0] if isinstance(leaf, torch.Tensor)}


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
