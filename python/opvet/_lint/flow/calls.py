"""Decides what a call calls, and follows it."""

import ast
import re

from opvet._lint.flow import context, functions, kernels, sequences, tensors
from opvet._lint.flow.facts import narrowed
from opvet._lint.flow.functions import Arguments
from opvet._lint.flow.machine import Machine
from opvet._lint.flow.operations import TENSOR_ATTRIBUTES
from opvet._lint.flow.values import (
    CTX,
    FALSE,
    NONE,
    TRUE,
    Const,
    Either,
    Global,
    Items,
    List,
    Member,
    Star,
    Unknown,
    Value,
    alternatives,
    each,
    either,
    matters,
)
from opvet._lint.resolver import Symbol
from opvet._lint.scopes import Scope, last_name

_KERNEL_WRAPPERS = {"wrap_triton", "capture_triton"}
_LIBRARY_NAMES = {"torch", "F", "len", "tuple", "list", "range", "zip", "bool", "any", "all"}
# They neither keep nor change a list, nor ctx.
_HARMLESS = re.compile(
    r"builtins\.(enumerate|id|isinstance|max|min|print|repr|reversed|sorted|sum|zip)"
)


def call(machine: Machine, node: ast.Call, *, wanted: bool = False) -> Value:
    """`wanted` has a function of the project read even if it is given nothing of interest."""
    func = node.func
    if type(func) is ast.Subscript:
        return _launch(machine, node, func.value)
    if type(func) is not ast.Attribute:
        return _call_value(machine, node, machine.evaluate(func), _arguments(machine, node), wanted)
    if type(func.value) is ast.Call and last_name(func.value.func) == "super":
        return _call_value(machine, node, _inherited(machine, func.attr), _arguments(machine, node))
    receiver = narrowed(machine.evaluate(func.value), machine.state.facts)
    if receiver is CTX and (result := context.call(machine, node, func.attr)):
        return result
    arguments = _arguments(machine, node)
    if receiver is CTX or type(receiver) in (Global, Member):
        callee = attribute(machine, func, receiver)
        return _call_value(machine, node, callee, arguments, wanted)
    if receiver.mutable and any(type(one) is List for one in alternatives(receiver)):
        return _list_method(machine, func.attr, receiver, arguments)
    if func.attr not in ("count", "index") and not func.attr.startswith("__"):
        machine.use_as_tensor(receiver, func)
    if result := tensors.method(machine, node, func.attr, receiver):
        return result
    if func.attr in TENSOR_ATTRIBUTES:
        tensors.note_tensor(receiver)
    return _not_followed(machine, machine.derived(func.attr, receiver), arguments)


def attribute(machine: Machine, node: ast.Attribute, base: Value) -> Value:
    name = node.attr
    if base is CTX:
        return context.read(machine, node, name)
    if type(base) is Global:
        dotted = ast.Attribute(base.node, name)  # type: ignore[arg-type]
        return machine.once((base, name), lambda: Global(dotted, base.scope))  # type: ignore[no-any-return]
    if type(base) is Member and base.symbol and isinstance(base.symbol, Scope):
        return Member(machine.resolver.attribute(base.symbol, name), base.symbol)
    if name in TENSOR_ATTRIBUTES:
        machine.use_as_tensor(base, node)
        tensors.note_tensor(base)
        if name == "requires_grad":
            return _requires_grad(machine, base)
    elif name in ("data", "T", "mT") and (view := tensors.viewed(base, name)):
        return view
    return machine.derived(name, base)


def _requires_grad(machine: Machine, tensor: Value) -> Value:
    if tensor in machine.inputs:
        return machine.need(machine.inputs.index(tensor))
    value = machine.derived("requires_grad", tensor)
    value.sources = -1  # It may be that of any input.
    return value


def _arguments(machine: Machine, node: ast.Call) -> Arguments:
    positional: list[Value] = []
    for arg in node.args:
        if type(arg) is not ast.Starred:
            positional.append(machine.evaluate(arg))
        elif type(items := sequences.spread(machine, machine.evaluate(arg.value))) is Items:
            positional += items.values
        else:
            machine.escape(items)
            positional.append(Star())
    keywords = {keyword.arg or "": machine.evaluate(keyword.value) for keyword in node.keywords}
    more_keywords = keywords.pop("", None) is not None
    return Arguments(positional, keywords, more_keywords)


def _call_value(
    machine: Machine, node: ast.Call, callee: Value, arguments: Arguments, wanted: bool = False
) -> Value:
    callee = narrowed(callee, machine.state.facts)
    if type(callee) is Either:
        yes, no = callee.yes, callee.no
        return machine.branch(
            callee.test,
            lambda: _call_value(machine, node, yes, arguments, wanted),
            lambda: _call_value(machine, node, no, arguments, wanted),
        )
    wanted = wanted or machine.reads_every_call
    if type(callee) is Member or (
        type(callee) is Global
        and (wanted or _is_library(callee) or any(map(matters, arguments.values())))
    ):
        member = _member(machine, callee)
        symbol = member.symbol
        if isinstance(symbol, Scope):
            if functions.can_follow(machine, symbol) and not _is_generator(symbol):
                return functions.follow(machine, node, member, arguments)
        elif isinstance(symbol, str):
            if result := _library_call(machine, node, symbol, arguments):
                return result
            if _HARMLESS.fullmatch(symbol) or (
                symbol.startswith(("torch.", "numpy.")) and not _has_ctx(arguments)
            ):
                return machine.derived("call", callee, *arguments.values())
    return _not_followed(machine, callee, arguments)


def _is_library(callee: Global) -> bool:
    """A guess that costs no parse. The resolver has the last word."""
    node = callee.node
    while type(node) is ast.Attribute:
        node = node.value
    return last_name(node) in _LIBRARY_NAMES


def _has_ctx(arguments: Arguments) -> bool:
    return any(value is CTX for value in arguments.values())


def _is_generator(function: Scope) -> bool:
    return (function.is_def and "yield" in function.text) and any(
        isinstance(inner, ast.Yield | ast.YieldFrom) for inner in ast.walk(function.node)
    )


def _not_followed(machine: Machine, callee: Value, arguments: Arguments) -> Value:
    values = arguments.values()
    for value in values:
        machine.escape(value)
    return machine.derived("call", callee, *values)


def _member(machine: Machine, callee: Value) -> Member:
    if type(callee) is not Global:
        return callee if type(callee) is Member else Member(None)

    def resolved() -> Member:
        owner: Symbol = None
        if type(callee.node) is ast.Attribute:
            owner = machine.resolver.resolve(callee.node.value, callee.scope)
        symbol = machine.resolver.resolve(callee.node, callee.scope)
        return Member(symbol, owner if isinstance(owner, Scope) else None)

    return machine.once(("member", callee), resolved)  # type: ignore[no-any-return]


def _inherited(machine: Machine, name: str) -> Value:
    cls, owner = machine.frame.function.parent, machine.frame.owner
    lineage = machine.resolver.lineage(owner) if owner else []
    if cls not in lineage:
        return Unknown()
    return Member(machine.resolver.member(lineage[lineage.index(cls) + 1 :], name), owner)


def _launch(machine: Machine, node: ast.Call, kernel: ast.expr) -> Value:
    if type(kernel) is ast.Call and last_name(kernel.func) in _KERNEL_WRAPPERS and kernel.args:
        kernel = kernel.args[0]
    callee, arguments = machine.evaluate(kernel), _arguments(machine, node)
    if not any(map(matters, arguments.values())):
        return Unknown()
    return _launch_value(machine, node, callee, arguments)


def _launch_value(machine: Machine, node: ast.Call, callee: Value, arguments: Arguments) -> Value:
    if type(callee) is Either:
        yes, no = callee.yes, callee.no
        return machine.branch(
            callee.test,
            lambda: _launch_value(machine, node, yes, arguments),
            lambda: _launch_value(machine, node, no, arguments),
        )
    symbol = _member(machine, callee).symbol
    if not isinstance(symbol, Scope) or not kernels.is_kernel(symbol):
        return _not_followed(machine, callee, arguments)
    functions.launch(machine, node, symbol, arguments)
    return NONE


def _list_method(machine: Machine, name: str, receiver: Value, arguments: Arguments) -> Value:
    added: Value | None = None
    if name == "append":
        added = Items(arguments.positional)
    elif name == "extend" and arguments.positional:
        added = sequences.spread(machine, arguments.positional[0])
    elif name == "copy":
        return machine.new_list(machine.contents(receiver))
    sequences.change_list(machine, receiver, added)
    return Unknown()


def _library_call(
    machine: Machine, node: ast.Call, dotted: str, arguments: Arguments
) -> Value | None:
    first = arguments.positional[0] if arguments.positional else Items([])
    if dotted == "torch.autograd.grad":
        inputs = arguments.keywords.get("inputs", [*arguments.positional, Unknown(), Unknown()][1])
        return each(machine.contents(inputs), sequences.one_for_each)
    if dotted.startswith("torch."):
        return tensors.function(machine, node, dotted, first, arguments.keywords)
    if dotted.startswith("numpy."):
        target = first if dotted == "numpy.copyto" else arguments.keywords.get("out", NONE)
        machine.write(target, machine.stack(node), needs_tensor=False)
        return None
    name = dotted.removeprefix("builtins.")
    if name in ("getattr", "hasattr", "setattr") and first is CTX:
        return _by_name(machine, node, name, arguments.positional[1:])
    if name == "tuple":
        return sequences.spread(machine, first)
    if name == "list":
        return sequences.as_list(machine, sequences.spread(machine, first))
    if name == "zip":
        return sequences.zipped([sequences.spread(machine, one) for one in arguments.positional])
    if name == "len":
        return each(machine.contents(first), lambda one: sequences.length(machine, one))
    if name == "range" and len(arguments.positional) == 1:
        return sequences.repeat(Items([Unknown(first.sources)]), machine.contents(first))
    if name == "bool":
        return either(machine.contents(first), TRUE, FALSE)
    if name in ("any", "all") and type(items := sequences.spread(machine, first)) is Items:
        return None if items.stars else _fold(items, name == "any")
    if name == "typing.cast" and len(arguments.positional) == 2:
        return arguments.positional[1]
    return None


def _fold(items: Items, is_any: bool) -> Value:
    result: Value = FALSE if is_any else TRUE
    for value in reversed(items.values):
        result = either(value, TRUE, result) if is_any else either(value, result, FALSE)
    return result


def _by_name(machine: Machine, node: ast.Call, function: str, rest: list[Value]) -> Value | None:
    name = rest[0].value if rest and type(rest[0]) is Const else None
    if not isinstance(name, str):
        return None if function == "setattr" else Unknown(-1)
    if function == "setattr":
        context.store(machine, name, rest[-1])
        return NONE
    if function == "getattr" and len(rest) == 1:
        return context.read(machine, node, name)
    machine.context.attributes.add(name)
    return machine.once((function, name), lambda: Unknown(-1))  # type: ignore[no-any-return]
