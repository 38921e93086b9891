"""A program as data.

Every value of these types renders to a valid model: a reference is a number taken modulo what is in
scope, and whatever belongs to a family that is off is left out. So a shrinker can delete anything.
The first member of each Literal is the simplest.
"""

from dataclasses import dataclass
from typing import Literal

BASE_FAMILIES = ("calls", "constants", "buffers")
FAMILIES = (
    *BASE_FAMILIES,
    "trees",
    "sharing",
    "parameters",
    "arguments",
    "aliases",
    "cond",
    "dynamic",
)

Action = Literal["nothing", "step", "call", "read", "update", "keep", "take", "cond", "operator"]
Operand = Literal["buffer", "local", "constant", "parameter", "cache"]
Holder = Literal["attribute", "list", "dict"]
Second = Literal["twin", "shared"]
Extra = Literal["none", "positional", "keyword", "list", "dict"]
Scale = Literal["none", "positional", "keyword"]
Returns = Literal["tensor", "tuple", "dict", "constant"]
Quirk = Literal["none", "tied", "unused"]
Preserve = Literal["none", "all", "some"]


@dataclass(frozen=True)
class Statement:
    action: Action
    target: int = 0  # A descendant or the module itself, or a local value.
    operand: Operand = "buffer"
    form: int = 0  # One of the action's spellings.
    route: int = 0  # Under which of its names a descendant is reached.


@dataclass(frozen=True)
class Module:
    body: tuple[Statement, ...] = ()
    called: bool = False  # By its parent, if no statement does it.
    parent: int = 0  # Counted back from the module before it, so that all zeros give a chain.
    holder: Holder = "attribute"
    second: Second = "twin"  # What the parent's other name for it refers to.
    extra: Extra = "none"
    folds: bool = True  # It starts by using each of those. Otherwise only a statement may.
    scale: Scale = "none"
    returns: Returns = "tensor"
    returns_alias: bool = False  # It may return an argument or state, and not only new tensors.
    quirk: Quirk = "none"
    preserved: bool = False


@dataclass(frozen=True)
class Program:
    # The root comes first. A None keeps the place of a deleted module, so that references hold.
    modules: tuple[Module | None, ...]
    families: frozenset[str]
    strict: bool = False
    preserve: Preserve = "none"
    decompose: bool = False
    reload: bool = False
    stand_in: bool = False  # Plain torch in place of the user's operator.


@dataclass(frozen=True)
class Operator:
    """How to spell a call of the user's operator."""

    name: str  # As the user gave it.
    imports: tuple[str, ...]
    call: str  # With a {} for each tensor.
    writes: tuple[bool, ...]  # For each tensor: as the schema declares, or else as observed.
    result: str | None  # What follows the call to pick a tensor from its result, if it has one.
    elementwise: bool  # That tensor is like the first argument.
    any_rows: bool  # It also takes other numbers of rows.
