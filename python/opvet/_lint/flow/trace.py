"""What was seen while following one method. The rules read these records."""

import ast
from dataclasses import dataclass, field
from typing import NamedTuple

from opvet._lint.flow.facts import Facts
from opvet._lint.flow.values import Unknown, Value
from opvet._lint.source import Site

# A place, and the calls that lead to it from the method, innermost first.
Stack = tuple[Site, ...]


class Return(NamedTuple):
    value: Value
    facts: Facts
    site: Site


class Write(NamedTuple):
    target: Value
    facts: Facts
    stack: Stack
    needs_tensor: bool  # `x += 1` and `x[i] = 1` write no tensor if x is a number or a dict.
    guarded: bool  # A kernel's store under a test that could not be decided.


class Unpack(NamedTuple):
    """One of autograd's tuples assigned to names, of which one may be starred."""

    value: Value
    names: list[str]
    starred: bool
    facts: Facts
    stack: Stack


class Lookup(NamedTuple):
    """One of autograd's tuples indexed by a constant."""

    value: Value
    position: int
    facts: Facts
    stack: Stack


class Reread(NamedTuple):
    first: Site | None  # None if it is one read in a loop.
    stack: Stack


@dataclass
class Trace:
    returns: list[Return] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    unpacks: list[Unpack] = field(default_factory=list)
    lookups: list[Lookup] = field(default_factory=list)
    rereads: list[Reread] = field(default_factory=list)
    names: dict[ast.AST, str] = field(default_factory=dict)  # That subscripts are assigned to.
    tuple_misuses: list[Stack] = field(default_factory=list)  # saved_tensors taken for a tensor.
    attribute_reads: dict[str, Stack] = field(default_factory=dict)


@dataclass
class ContextUse:
    """What any method, on any path, does with ctx."""

    attributes: set[str] = field(default_factory=set)  # Set, or asked for with hasattr.
    escaped: bool = False  # Code that was not read has it.
    dirty: list[Value] = field(default_factory=list)
    non_differentiable: list[Value] = field(default_factory=list)
    saved: dict[Unknown, str] = field(default_factory=dict)  # By memory, the name it was saved as.
    materializes: bool = True
