"""Follows a call into the project's own functions and Triton kernels."""

import ast
from collections.abc import Iterable
from typing import NamedTuple

from opvet._lint import decorators
from opvet._lint.flow.facts import assume, narrowed
from opvet._lint.flow.machine import Frame, Machine, PathEnds, State
from opvet._lint.flow.values import (
    CTX,
    FALSE,
    NONE,
    TRUE,
    Const,
    Items,
    Member,
    Star,
    Unknown,
    Value,
    alternatives,
    matters,
)
from opvet._lint.scopes import Definition, Scope, last_name

# Calls within calls that are followed. Libraries reach their kernels in four or five.
MAX_DEPTH = 8


class Arguments(NamedTuple):
    positional: list[Value]  # A Star among them leaves the later positions unknown.
    keywords: dict[str, Value]
    more_keywords: bool  # There is a `**`.

    def values(self) -> list[Value]:
        return [*self.positional, *self.keywords.values()]


def can_follow(machine: Machine, function: Scope) -> bool:
    return (
        function not in machine.active
        and len(machine.active) < MAX_DEPTH
        and not machine.decorators.opaque(function)
        and function.is_readable
    )


def bind(machine: Machine, function: Scope, arguments: Arguments) -> dict[str, Value]:
    signature = machine.signature(function)
    given = Items(arguments.positional)
    names = dict(zip(signature.names, given.values[: given.leading], strict=False))
    rest = Items(given.values[len(names) :])
    if signature.star:
        names[signature.star] = rest if len(names) == len(signature.positional) else Items([Star()])
    if not signature.star or rest is not names[signature.star]:
        machine.escape(rest)
    keywords = arguments.keywords.copy()
    is_open = bool(given.stars) or arguments.more_keywords
    for name, default, _ in (*signature.positional, *signature.keyword_only):
        if name in keywords:
            names[name] = keywords.pop(name)
        elif name not in names:
            is_known = isinstance(default, ast.Constant) and not is_open
            names[name] = constant(default.value) if is_known else Unknown(rest.sources)  # type: ignore[union-attr]
    for value in keywords.values():
        machine.escape(value)
    if signature.double_star:
        names[signature.double_star] = Unknown()
    return names


def constant(value: object) -> Const:
    if isinstance(value, bool):
        return TRUE if value else FALSE
    return NONE if value is None else Const(value)


def follow(machine: Machine, node: ast.Call, callee: Member, arguments: Arguments) -> Value:
    function = callee.symbol
    assert isinstance(function, Scope)
    if callee.owner and "classmethod" in decorators.names_of(function):
        arguments = arguments._replace(positional=[Member(callee.owner), *arguments.positional])
    caller, before = machine.frame, machine.state
    names = bind(machine, function, arguments)
    if function.parent is caller.function:  # A closure sees the variables as they are now.
        names = {k: v for k, v in before.names.items() if k not in function.bindings} | names
    owns_names = any(value is CTX for value in names.values())
    frame = Frame(function, callee.owner, machine.stack(node), owns_names)
    run_frame(machine, frame, names)
    paths = [(State(before.names, end.heap, end.facts), value) for end, value, _ in frame.exits]
    facts = before.facts
    result = machine.join_paths(paths, facts)
    if len(paths) == 1 and len(machine.state.facts) > len(facts):
        machine.state.facts = facts  # That the helper did not raise is of no further use.
    return result


def run_frame(machine: Machine, frame: Frame, names: dict[str, Value]) -> None:
    """Fills `frame.exits`. A path that runs off the end has the definition as its node."""
    node = frame.function.node
    assert isinstance(node, Definition)
    caller = getattr(machine, "frame", frame)
    machine.frame = frame
    machine.active.append(frame.function)
    machine.state = State(names, machine.state.heap, machine.state.facts)
    try:
        if isinstance(node, ast.Lambda):
            value = machine.evaluate(node.body)
            frame.exits.append((machine.state, value, node.body))
        else:
            machine.run(node.body)
            nothing = Const(None)
            nothing.end_of = node
            frame.exits.append((machine.state, nothing, node))
    except PathEnds:
        pass
    machine.active.pop()
    machine.frame = caller


def launch(machine: Machine, node: ast.Call, kernel: Scope, arguments: Arguments) -> None:
    """Records a write for each argument that the kernel may store through."""
    given: list[tuple[int | str, Value]] = [
        *enumerate(arguments.positional),
        *arguments.keywords.items(),
    ]
    is_plain = Star not in map(type, arguments.positional)
    if is_plain and not machine.kernels.may_store(kernel, (k for k, v in given if matters(v))):
        return
    if "heuristics" in decorators.names_of(kernel) or "autotune" in decorators.names_of(kernel):
        arguments = arguments._replace(more_keywords=True)
    names = bind(machine, kernel, arguments)
    stack = machine.stack(node)
    caller, state = machine.frame, machine.state
    machine.frame = Frame(kernel, None, stack, owns_names=False)
    for store in machine.kernels.stores(kernel):
        target = narrowed(names[store.parameter], state.facts)
        if not matters(target):
            continue
        machine.state = State(names, state.heap, state.facts)
        others = _memories(value for name, value in names.items() if name != store.parameter)
        is_repeated = not others.isdisjoint(_memories([target]))
        for test, side in store.guards:
            value = machine.evaluate(test) if test else Unknown()
            if (facts := assume(value, side, machine.state.facts)) is None:
                break
            is_open_flag = facts is not machine.state.facts and last_name(test) in names
            if is_open_flag and is_repeated:
                break  # It is likely to stand in for a tensor that the flag turns off.
            machine.state.facts = facts
        else:
            guarded = machine.state.facts is not state.facts
            machine.write(target, (store.site, *stack), not store.is_pointer, guarded)
    machine.frame, machine.state = caller, state


def _memories(values: Iterable[Value]) -> set[Unknown]:
    ones = (one for value in values for one in alternatives(value))
    return {one.memory for one in ones if isinstance(one, Unknown) and one.memory.tracked}
