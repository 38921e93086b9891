"""Which tensor operations give a view, which give a new tensor, and which write."""

import ast

from opvet._lint.flow.machine import Machine
from opvet._lint.flow.values import (
    FALSE,
    TRUE,
    Items,
    Unknown,
    Value,
    alternatives,
    each,
    fresh_tensor,
    is_tensor,
)
from opvet._lint.scopes import last_name


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


VIEWS = _words("data detach squeeze unflatten unsqueeze view view_as view_as_complex view_as_real")
STRIDED_VIEWS = _words(
    "T as_strided diagonal expand expand_as mT movedim narrow permute select swapaxes t transpose"
)
# These copy a strided view, and return a dense tensor as it is.
DENSE_VIEWS = _words("contiguous flatten ravel reshape reshape_as")
CONVERSIONS = _words("bfloat16 double float half to type_as")
NEW_TENSORS = _words(
    "abs add addmm arange baddbmm bmm cat clamp clone conj cos cumsum div einsum empty empty_like "
    "exp flip full full_like gather index_select linear log masked_fill matmul mean mm mul neg "
    "new_empty new_full new_ones new_zeros ones ones_like pow repeat roll rsqrt scatter sigmoid "
    "sign sin softmax sqrt square stack sub sum tanh tensor zeros zeros_like"
)
INTEGER_TENSORS = _words("IntTensor LongTensor argmax argmin argsort bool byte int long")
_INTEGER_TYPES = _words("bool int int8 int16 int32 int64 long uint8")
# Only a tensor has these.
TENSOR_ATTRIBUTES = _words("data_ptr dim is_contiguous is_cuda numel requires_grad shape stride")
# They end in an underscore, and leave the elements as they are.
NOT_WRITES = _words(
    "as_strided_ detach_ rename_ requires_grad_ resize_ set_ share_memory_ squeeze_ swapaxes_ "
    "swapdims_ t_ transpose_ unsqueeze_"
)
_COLLECTIVES = _words(
    "all_gather_into_tensor all_reduce all_to_all_single broadcast recv reduce_scatter_tensor"
)


def view_of(base: Unknown, *, strided: bool = False) -> Unknown:
    view = Unknown(base.sources)
    view.base = base.memory
    view.present = True
    view.tensor, view.integer = base.tensor, base.integer
    view.strided, view.converted = strided or base.strided, base.converted
    return view


def note_tensor(value: Value) -> None:
    if isinstance(value, Unknown):
        value.tensor = True


def viewed(value: Value, name: str) -> Value | None:
    """The result of the method or attribute `name`, if it may share memory with `value`."""
    if not (name in VIEWS or name in DENSE_VIEWS or name in STRIDED_VIEWS or name in CONVERSIONS):
        return None

    def view(one: Value) -> Value:
        if not isinstance(one, Unknown) or (one.strided and name in DENSE_VIEWS):
            return fresh_tensor(one.sources)
        one.tensor |= name != "data"
        result = view_of(one, strided=name in STRIDED_VIEWS)
        result.converted |= name in CONVERSIONS
        result.integer &= name not in CONVERSIONS
        return result

    return each(value, view)


def indexed(value: Unknown, index: ast.expr) -> Unknown | None:
    """The view that plain indexing gives. An index that is a name may be a mask, which copies."""
    parts = index.elts if isinstance(index, ast.Tuple) else [index]
    for part in parts:
        is_plain = isinstance(part, ast.Constant) and not isinstance(part.value, str)
        if not (is_plain or isinstance(part, ast.Slice)):
            return None
    return view_of(value, strided=len(parts) > 1)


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
    if copies or name in ("cpu", "cuda"):
        return fresh_tensor(receiver.sources)
    if (view := viewed(receiver, name)) is not None:
        return view
    if name in NEW_TENSORS and (is_tensor(receiver) or name not in ("add", "sub", "repeat")):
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
    collective = module == "torch.distributed" and name in _COLLECTIVES
    if collective or is_in_place(name) or keywords.get("inplace") is TRUE:
        for one in alternatives(machine.contents(first)) if name.startswith("_foreach") else ():
            for each_tensor in one.values if type(one) is Items else ():
                machine.write(each_tensor, machine.stack(node), needs_tensor=False)
        if not name.startswith("_"):
            machine.write(first, machine.stack(node), needs_tensor=False)
        return None if collective else first
    if name in NEW_TENSORS or name in INTEGER_TENSORS or (name == "where" and len(node.args) == 3):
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
    return any(isinstance(arg, ast.Attribute) and arg.attr in _INTEGER_TYPES for arg in given)


def _is_dtype(node: ast.expr) -> bool:
    return "float" in last_name(node) or "dtype" in last_name(node)
