"""Walks the graph that autograd has recorded."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor


def nodes_behind(tensors: Iterable[Tensor]) -> set[Any]:
    pending = [tensor.grad_fn for tensor in tensors]
    nodes = set()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [following for following, _ in node.next_functions]
    return nodes
