"""Which tensor operations give a view, which give a new tensor, and which write."""

import ast

from opvet._lint.flow.machine import Machine
from opvet._lint.flow.operations import (
    COLLECTIVES,
    COMMON_NAMES,
    CONVERSIONS,
    DENSE_VIEWS,
    INTEGER_TENSORS,
    INTEGER_TYPES,
    NEW_BY_FUNCTION,
    NEW_BY_METHOD,
    NOT_WRITES,
    SPLITS,
    STRIDED_VIEWS,
    VIEWS,
)
from opvet._lint.flow.values import (
    FALSE,
    TRUE,
    Const,
    Items,
    Star,
    Unknown,
    Value,
    alternatives,
    each,
    fresh_tensor,
    is_tensor,
)
from opvet._lint.scopes import last_name

# Their `gather`, `scatter` and `trace` give tuples, modules or nothing.
_OTHER_MEANINGS = ("torch.cuda", "torch.distributed", "torch.jit", "torch.nn.parallel")


def view_of(base: Unknown, *, strided: bool = False) -> Unknown:
    view = Unknown(base.sources)
    view.base = base.memory
    view.present = True
    view.tensor, view.integer = base.tensor, base.integer
    view.strided, view.converted = strided or base.strided, base.converted
    return view


def item_of(whole: Unknown, *, strided: bool = False) -> Unknown:
    """A part of a tensor, or one of a list of tensors."""
    view = view_of(whole, strided=strided)
    view.tensor |= whole.holds_tensors
    return view


def note_tensor(value: Value) -> None:
    if isinstance(value, Unknown):
        value.tensor = True


def viewed(value: Value, name: str) -> Value | None:
    """The result of the method or attribute `name`, if it may share memory with `value`."""
    if name in SPLITS and is_tensor(value):
        return each(value, lambda one: Items([Star(view_of(one, strided=True))]))  # type: ignore[arg-type]
    if not (name in VIEWS or name in DENSE_VIEWS or name in STRIDED_VIEWS or name in CONVERSIONS):
        return None

    def view(one: Value) -> Value:
        if not isinstance(one, Unknown) or (one.strided and name in DENSE_VIEWS):
            return fresh_tensor(one.sources)
        one.tensor |= name != "data"
        if name in CONVERSIONS and not one.memory.tracked:
            return fresh_tensor(one.sources)  # If this is saved, it is what backward may write.
        result = view_of(one, strided=name in STRIDED_VIEWS)
        result.converted |= name in CONVERSIONS
        result.integer &= name not in CONVERSIONS
        return result

    return each(value, view)


def indexed(machine: Machine, value: Unknown, index: ast.expr) -> Unknown | None:
    """The view that plain indexing gives. An index that is a name may be a mask, which copies."""
    parts = index.elts if isinstance(index, ast.Tuple) else [index]
    for part in parts:
        if type(part) is ast.Name:
            index_value = machine.state.names.get(part.id)
            is_counter = isinstance(index_value, Unknown) and index_value.position
            is_plain = is_counter or (type(index_value) is Const and type(index_value.value) is int)
        else:
            number = part.operand if type(part) is ast.UnaryOp else part
            is_plain = type(number) is ast.Constant and not isinstance(number.value, str | bool)
        if not (is_plain or type(part) is ast.Slice):
            return None
    if value.holds_tensors and type(index) is ast.Slice:
        return None
    return item_of(value, strided=len(parts) > 1)


def is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__") and name not in NOT_WRITES


def method(machine: Machine, node: ast.Call, name: str, receiver: Value) -> Value | None:
    """Follows a method that tensors have. None if `name` is not known as one."""
    if is_in_place(name):
        machine.write(receiver, machine.stack(node), needs_tensor=name.startswith("_"))
        return receiver
    if name in INTEGER_TENSORS or (name in ("to", "type") and _names_integer_type(node)):
        return _new_tensor(node, receiver.sources, integer=True)
    copies = name == "to" and (
        any(keyword.arg != "dtype" for keyword in node.keywords)
        or not all(_is_dtype(arg) for arg in node.args)
    )
    if name in CONVERSIONS:  # As in `x.to(dtype) if x.dtype != dtype else x.clone()`.
        tests = machine.state.facts.items()
        copies |= any(type(t) is Unknown and t.compares_dtypes and not same for t, same in tests)
    if copies or name in ("cpu", "cuda"):
        return fresh_tensor(receiver.sources)
    if (view := viewed(receiver, name)) is not None:
        return view
    if name in NEW_BY_METHOD and (is_tensor(receiver) or name not in COMMON_NAMES):
        note_tensor(receiver)
        return _new_tensor(node, receiver.sources)
    return None


def function(
    machine: Machine, node: ast.Call, dotted: str, first: Value, keywords: dict[str, Value]
) -> Value | None:
    """Follows a function of torch. None if nothing is known of its result."""
    module, _, name = dotted.removesuffix(".default").rpartition(".")
    if module.startswith("torch.ops.") and module != "torch.ops.aten":
        return None
    if dotted == "torch.is_inference_mode_enabled":
        return FALSE  # Only a call that autograd records leads to a backward.
    if "out" in keywords:
        machine.write(keywords["out"], machine.stack(node), needs_tensor=False)
        return keywords["out"] if is_tensor(keywords["out"]) else None
    collective = module == "torch.distributed" and name in COLLECTIVES
    if collective or is_in_place(name) or keywords.get("inplace") is TRUE:
        for one in alternatives(machine.contents(first)) if name.startswith("_foreach") else ():
            for each_tensor in one.values if type(one) is Items else [one]:
                machine.write(each_tensor, machine.stack(node), needs_tensor=False)
        if not name.startswith("_"):
            machine.write(first, machine.stack(node), needs_tensor=False)
        return None if collective else first
    if module.startswith(_OTHER_MEANINGS) or (name == "where" and len(node.args) == 1):
        return None
    if name in NEW_BY_FUNCTION or name in INTEGER_TENSORS:
        if name.endswith("_like"):
            note_tensor(first)
        return _new_tensor(node, first.sources, integer=name in INTEGER_TENSORS)
    return viewed(first, name) if module == "torch" else None


def _new_tensor(node: ast.Call, sources: int, *, integer: bool = False) -> Unknown:
    tensor = fresh_tensor(sources)
    tensor.integer = integer or (bool(node.keywords) and _names_integer_type(node))
    return tensor


def _names_integer_type(node: ast.Call) -> bool:
    given = [*node.args, *(keyword.value for keyword in node.keywords)]
    return any(isinstance(arg, ast.Attribute) and arg.attr in INTEGER_TYPES for arg in given)


def _is_dtype(node: ast.expr) -> bool:
    return "float" in last_name(node) or "dtype" in last_name(node)
