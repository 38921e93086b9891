"""What the methods and attributes of ctx do."""

import ast

from opvet._lint.flow import sequences
from opvet._lint.flow.facts import cases
from opvet._lint.flow.machine import Machine
from opvet._lint.flow.trace import Reread
from opvet._lint.flow.values import (
    CTX,
    NONE,
    Const,
    Items,
    Star,
    Unknown,
    Value,
    alternatives,
    each,
)

# Keys of the heap. An escape of ctx forgets those that are identifiers.
SAVED = "saved_tensors"
LAST_READ = "last read"

# Whoever holds one of these attributes can change what the rules rely on.
CHANGING = frozenset(
    [
        "__dict__",
        "__setattr__",
        "mark_dirty",
        "mark_non_differentiable",
        "save_for_backward",
        "set_materialize_grads",
    ]
)


class _Read(Value):
    def __init__(self, machine: Machine, node: ast.expr) -> None:
        self.site = machine.stack(node)[0]


def nothing_saved() -> Items:
    items = Items([])
    items.role = "saved"
    return items


def read(machine: Machine, node: ast.expr, name: str) -> Value:
    heap = machine.state.heap
    if name == "needs_input_grad":
        return machine.needs
    if name in (SAVED, "saved_variables"):
        earlier = (one for one, _ in cases(heap[LAST_READ], machine.state.facts))
        if first := next((one for one in earlier if isinstance(one, _Read)), None):
            machine.trace.rereads.append(Reread(first.site, machine.stack(node)))
        elif machine.loop_facts is machine.state.facts:
            machine.trace.rereads.append(Reread(None, machine.stack(node)))
        heap[LAST_READ] = _Read(machine, node)
        return each(heap[SAVED], lambda one: one if type(one) is Items else _any_saved(machine))
    if name in CHANGING:
        machine.escape(CTX)
    machine.trace.attribute_reads.setdefault(name, machine.stack(node))
    return heap.get(name) or machine.once(("ctx", name), lambda: Unknown(-1))


def _any_saved(machine: Machine) -> Items:
    """What code that was not read may have saved."""

    def make() -> Items:
        element = Unknown(-1)
        element.tensor = element.tracked = True
        machine.context.saved[element] = ""
        return Items([Star(element)])

    return machine.once("any saved", make)  # type: ignore[no-any-return]


def store(machine: Machine, name: str, value: Value) -> None:
    machine.context.attributes.add(name)
    machine.state.heap[name] = value
    if name == "to_save":
        machine.state.heap[SAVED] = Unknown()


def call(machine: Machine, node: ast.Call, name: str) -> Value | None:
    """Follows `ctx.name(...)`. None if that is not one of autograd's methods."""
    use = machine.context
    if name == "save_for_backward":
        saved = sequences.build(machine, node.args)
        machine.state.heap[SAVED] = each(saved, lambda items: _save(machine, node, items))
    elif name == "mark_dirty":
        use.dirty += _arguments(machine, node)
    elif name == "mark_non_differentiable":
        use.non_differentiable += _arguments(machine, node)
    elif name == "set_materialize_grads":
        flags = _arguments(machine, node)
        use.materializes &= bool(flags) and all(type(f) is Const and f.value for f in flags)
    else:
        return None
    return NONE


def _arguments(machine: Machine, node: ast.Call) -> list[Value]:
    """Every value that any argument can be. A Star among them means that some are not known."""
    return [
        one
        for items in alternatives(sequences.build(machine, node.args))
        for value in (items.values if type(items) is Items else [Star()])
        for one in alternatives(value)
    ]


def _save(machine: Machine, node: ast.Call, items: Value) -> Value:
    if type(items) is not Items:
        return items
    for value, label in zip(items.values, items.labels, strict=True):
        for one in alternatives(value.element or value if type(value) is Star else value):
            if isinstance(one, Unknown):
                one.tensor = one.memory.tracked = True
                machine.context.saved.setdefault(one.memory, label)
    saved = Items(items.values, items.labels)
    saved.role, saved.site = "saved", machine.stack(node)[0]
    return saved
