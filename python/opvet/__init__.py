"""opvet checks that a PyTorch operator keeps its promises.

The names in `__all__` are the whole public interface. They load on first use, so that importing
opvet does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from opvet import laws

if TYPE_CHECKING:
    from opvet._engine.distributed.sharded import sharded
    from opvet._engine.entry import check
    from opvet._graph.graph import backward_graph
    from opvet._lint.entry import lint
    from opvet._model.finding import Finding
    from opvet._model.result import Result
    from opvet._native import load_operators
    from opvet._report.report import CheckFailed, CheckWarning, Report
    from opvet._schema.aliasing import is_alias_of, overlaps
    from opvet._schema.info import SchemaInfo
    from opvet._schema.mode import SchemaCheckMode
    from opvet._watch.entry import watch

__all__ = [
    "CheckFailed",
    "CheckWarning",
    "Finding",
    "Report",
    "Result",
    "SchemaCheckMode",
    "SchemaInfo",
    "backward_graph",
    "check",
    "is_alias_of",
    "laws",
    "lint",
    "load_operators",
    "overlaps",
    "sharded",
    "watch",
]

_HOMES = {
    "CheckFailed": "_report.report",
    "CheckWarning": "_report.report",
    "Finding": "_model.finding",
    "Report": "_report.report",
    "Result": "_model.result",
    "SchemaCheckMode": "_schema.mode",
    "SchemaInfo": "_schema.info",
    "backward_graph": "_graph.graph",
    "check": "_engine.entry",
    "is_alias_of": "_schema.aliasing",
    "lint": "_lint.entry",
    "load_operators": "_native",
    "overlaps": "_schema.aliasing",
    "sharded": "_engine.distributed.sharded",
    "watch": "_watch.entry",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'opvet' has no attribute {name!r}")
    return getattr(importlib.import_module(f"opvet.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
