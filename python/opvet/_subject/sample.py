"""One set of arguments, flat, so that each can be named and replaced."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opvet._hooks import tree


@dataclass(frozen=True)
class Sample:
    """Its tensors are never handed to the operator: every run gets copies."""

    values: Mapping[str, Any]  # The leaves of the arguments, then a module's own tensors.
    positional: tuple[tuple[str, tree.Rebuild], ...]
    keywords: tuple[tuple[str, tree.Rebuild], ...]
    owners: Mapping[str, str]  # The argument that each leaf lies in.

    @classmethod
    def of(
        cls,
        names: Sequence[str],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        module_tensors: Mapping[str, torch.Tensor],
    ) -> "Sample":
        values: dict[str, Any] = {}
        owners: dict[str, str] = {}

        def add(name: str, value: Any) -> tuple[str, tree.Rebuild]:
            leaves, rebuild = tree.flatten(value, name)
            values.update(leaves)
            owners.update((leaf, name) for leaf, _ in leaves)
            return name, rebuild

        positional = tuple(add(*pair) for pair in zip(names, args, strict=True))
        keywords = tuple(add(*pair) for pair in kwargs.items())
        for pair in module_tensors.items():
            add(*pair)
        return cls(values, positional, keywords, owners)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """Each distinct tensor, under its first name: one that is passed twice is one input."""
        first: dict[int, str] = {}
        for name, value in self.values.items():
            if isinstance(value, torch.Tensor):
                first.setdefault(id(value), name)
        return {name: self.values[name] for name in first.values()}

    @property
    def differentiable(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if tensor.requires_grad}

    def replace(self, changes: Mapping[str, Any]) -> "Sample":
        """With new values by name. A tensor that is passed twice is replaced in both places."""
        tensors = {
            id(self.values[name]): value
            for name, value in changes.items()
            if isinstance(self.values[name], torch.Tensor)
        }
        values = {
            name: changes[name] if name in changes else tensors.get(id(value), value)
            for name, value in self.values.items()
        }
        return dataclasses.replace(self, values=values)

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        leaves = iter(self.values.values())
        args = [rebuild(leaves) for _, rebuild in self.positional]
        return args, {name: rebuild(leaves) for name, rebuild in self.keywords}


def describe(tensor: torch.Tensor) -> str:
    """As in `bfloat16[35, 512]`."""
    shape = "[nested]" if tensor.is_nested else str(list(tensor.shape))
    return str(tensor.dtype).removeprefix("torch.") + shape
