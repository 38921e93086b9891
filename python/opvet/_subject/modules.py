"""Lends modules other parameters and buffers, and puts everything back afterwards."""

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

# Where a module keeps what is assigned to it, besides its __dict__.
_REGISTRIES = ("_parameters", "_buffers", "_modules")


class ModuleState:
    """The attributes of some modules and of all inside them, one level deep.

    torch.func.functional_call restores tensors alone, and before backward, which needs them again
    under checkpointing. A cache's key would also outlive the buffer that it describes.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list({id(m): m for root in modules for m in root.modules()}.values())
        self._saved = [(table, dict(table)) for table in self._tables()]

    def _tables(self) -> Iterator[Any]:
        for module in self._modules:
            yield vars(module)
            # A scripted module keeps these in C++, behind wrappers that cannot be cleared.
            yield from (vars(module)[name] for name in _REGISTRIES if name in vars(module))

    def restore(self) -> None:
        for table, contents in self._saved:
            if isinstance(table, dict):
                table.clear()
            for key, value in contents.items():
                table[key] = value

    def substitute(self, replacements: Mapping[int, Tensor]) -> None:
        """Swaps tensors, by their id, wherever a module holds them. Tied weights stay tied."""
        for table, contents in self._saved:
            for key, value in contents.items():
                if id(value) in replacements:
                    table[key] = replacements[id(value)]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Puts this state in place for a while."""
        present = ModuleState(self._modules)
        self.restore()
        try:
            yield
        finally:
            present.restore()


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def padding_rows(module: nn.Module) -> dict[int, int]:
    """By the id of an embedding's weight, the row that its documentation says gets no gradient."""
    tables = (m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {
        id(table.weight): table.padding_idx for table in tables if table.padding_idx is not None
    }


def captured_by(fn: Any) -> list[Any]:
    """What a callable can reach without being handed it: its closure, its globals, its `self`."""
    if isinstance(fn, functools.partial):
        return [*captured_by(fn.func), fn.func, *fn.args, *fn.keywords.values()]
    if inspect.ismethod(fn):
        attributes = getattr(fn.__self__, "__dict__", {})
        return [*captured_by(fn.__func__), fn.__self__, *attributes.values()]
    if not inspect.isfunction(fn):
        return list(getattr(fn, "__dict__", {}).values())
    found = [fn.__globals__[name] for name in fn.__code__.co_names if name in fn.__globals__]
    for cell in fn.__closure__ or ():
        with contextlib.suppress(ValueError):  # A cell that is not assigned yet.
            found.append(cell.cell_contents)
    return [*found, *(fn.__defaults__ or ())]
