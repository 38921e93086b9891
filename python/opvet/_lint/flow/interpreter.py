"""The effect of a statement."""

import ast
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from opvet._lint.flow import calls, context, expressions, sequences
from opvet._lint.flow.facts import assume, truth
from opvet._lint.flow.machine import Machine, PathEnds, State
from opvet._lint.flow.trace import Unpack
from opvet._lint.flow.values import (
    CTX,
    NONE,
    Const,
    Count,
    Global,
    Items,
    List,
    Unknown,
    Value,
    alternatives,
    each,
)
from opvet._lint.scopes import bindings_in, blocks_of, last_name

# A loop over a written-out sequence of up to this many items is followed once for each.
_MAX_UNROLLED = 8


class Interpreter(Machine):
    def evaluate(self, node: ast.expr) -> Value:
        return expressions.EVALUATORS.get(type(node), expressions.other)(self, node)

    def run(self, block: Sequence[ast.stmt]) -> None:
        self.spend(len(block))
        for statement in block:
            if handler := _HANDLERS.get(type(statement)):
                handler(self, statement)

    def assign(self, target: ast.expr, value: Value) -> None:
        if type(target) is ast.Name:
            self.state.names[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            self._unpack(target, value)
        elif isinstance(target, ast.Starred):
            self.assign(target.value, value)
        elif isinstance(target, ast.Attribute) and self.evaluate(target.value) is CTX:
            context.store(self, target.attr, value)
        else:
            if isinstance(target, ast.Subscript):
                self._store_item(target, value)
            self.escape(value)

    def _unpack(self, target: ast.Tuple | ast.List, value: Value) -> None:
        value = self.contents(value) if value.mutable else value
        star = next((i for i, one in enumerate(target.elts) if type(one) is ast.Starred), None)
        if expressions.has_role(value):
            names = [last_name(one) for one in target.elts]
            unpack = Unpack(value, names, star is not None, self.state.facts, self.stack(target))
            self.trace.unpacks.append(unpack)
        parts = sequences.unpacked(self, value, len(target.elts), star)
        for one, part in zip(target.elts, parts, strict=True):
            self.assign(one, part)

    def _store_item(self, target: ast.Subscript, value: Value) -> None:
        base, index = self.evaluate(target.value), self.evaluate(target.slice)
        if type(base) is List and not isinstance(target.slice, ast.Slice):
            sequences.store_item(self, base, index, value)
        elif base.mutable:
            sequences.change_list(self, base, None)
        else:
            self.write(base, self.stack(target), needs_tensor=True)

    def _assignment(self, node: ast.Assign | ast.AnnAssign) -> None:
        if node.value:
            value = self.evaluate(node.value)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self.assign(target, value)
                self._note_names(target, node.value)

    def _note_names(self, target: ast.expr, value: ast.expr) -> None:
        if type(value) is ast.Subscript:
            self.trace.names[value] = last_name(target)
        elif type(value) is ast.Tuple and type(target) is ast.Tuple:
            self.trace.names.update(zip(value.elts, map(last_name, target.elts), strict=False))

    def _update(self, node: ast.AugAssign) -> None:
        target = node.target
        if isinstance(target, ast.Subscript):
            self._store_item(target, Unknown(self.evaluate(node.value).sources))
            return
        old, operand = self.evaluate(target), self.evaluate(node.value)
        if any(type(one) is List for one in alternatives(old)):
            is_sum = isinstance(node.op, ast.Add)
            sequences.change_list(self, old, sequences.spread(self, operand) if is_sum else None)
            return
        self.write(old, self.stack(node), needs_tensor=True)

        def updated(one: Value) -> Value:
            if isinstance(one, Unknown) and one.tensor:
                return one
            return expressions.binary(self, node.op, one, operand)

        known = self.context.attributes.copy()
        self.assign(target, each(old, updated))
        self.context.attributes &= known  # `ctx.n += 1` needs another statement to set it first.

    def _return(self, node: ast.Return) -> None:
        if type(node.value) is ast.Call:
            value = calls.call(self, node.value, wanted=not self.frame.callers)
        else:
            value = self.evaluate(node.value) if node.value else NONE
        self.frame.exits.append((self.state, value, node))
        raise PathEnds

    def _raise(self, node: ast.Raise) -> None:
        raise PathEnds

    def _assert(self, node: ast.Assert) -> None:
        if not self.frame.owns_names and type(node.test) is not ast.Constant:
            return  # What a general helper asserts is of no use to its caller.
        test = expressions.as_condition(self, self.evaluate(node.test))
        if truth(test, self.state.facts) is False:
            raise PathEnds
        if not self.frame.callers and (facts := assume(test, True, self.state.facts)) is not None:
            self.state.facts = facts

    def _if(self, node: ast.If) -> None:
        test = expressions.as_condition(self, self.evaluate(node.test))
        self.branch(test, lambda: self.run(node.body), lambda: self.run(node.orelse))

    def _with(self, node: ast.With) -> None:
        for item in node.items:
            self.evaluate(item.context_expr)
            if item.optional_vars:
                self.assign(item.optional_vars, Unknown())
        self.run(node.body)

    def _forget(self, block: Sequence[ast.stmt]) -> None:
        """Counters, flags and tuples that `block` assigns may have any value. Tensors stay."""
        names = self.state.names
        for name, _ in bindings_in(block):
            if name in names:
                names[name] = each(names[name], _forgotten)

    def _loop(self, node: ast.For | ast.While) -> None:
        items: Value = Unknown()
        if isinstance(node, ast.For):
            items, element = self._iterated(node.iter)
        outer_loop = self.loop_facts
        if type(items) is Items and not items.stars and items.least <= _MAX_UNROLLED:
            assert isinstance(node, ast.For)
            if not node.orelse and not _has_break(node):
                for value in items.values:
                    self.assign(node.target, value)
                    self._iteration(node.body)
                return

        def body() -> None:
            self.loop_facts = self.state.facts
            if isinstance(node, ast.For):
                self.assign(node.target, element)
            else:
                self.evaluate(node.test)
            if isinstance(node.body[-1], ast.Break | ast.Return):
                self.loop_facts = None
            self._iteration(node.body)

        self._forget(node.body)
        expressions.repeatedly(self, body)
        self._forget(node.body)
        self.loop_facts = outer_loop
        self.branch(Unknown(), lambda: self.run(node.orelse), lambda: None)
        test = node.test if isinstance(node, ast.While) else None
        if isinstance(test, ast.Constant) and test.value and not _has_break(node):
            raise PathEnds

    def _iterated(self, node: ast.expr) -> tuple[Value, Value]:
        """The items of a loop's iterable, and what stands for any one of them."""
        name = node.func.id if type(node) is ast.Call and type(node.func) is ast.Name else ""
        args = node.args if type(node) is ast.Call else []
        if name in ("zip", "enumerate") and not any(type(arg) is ast.Starred for arg in args):
            parts = [self._iterated(arg)[1] for arg in args]
            return Unknown(), Items(parts if name == "zip" else [sequences.counter(0), *parts[:1]])
        value = self.evaluate(node)
        items = sequences.spread(self, value)
        if name == "range":
            return items, sequences.counter(items.sources)
        return items, sequences.any_item(items if value.mutable else value)

    def _iteration(self, block: Sequence[ast.stmt]) -> None:
        frame, facts = self.frame, self.state.facts
        outer, frame.loop_exits = frame.loop_exits, []
        with contextlib.suppress(PathEnds):
            self.run(block)
            frame.loop_exits.append(self.state)
        ends, frame.loop_exits = frame.loop_exits, outer
        self.join_paths([(end, NONE) for end in ends], facts)

    def _leave_iteration(self, node: ast.Break | ast.Continue) -> None:
        self.frame.loop_exits.append(self.state)
        raise PathEnds

    def _one_of(self, sides: Sequence[Callable[[], None]]) -> None:
        if len(sides) == 1:
            sides[0]()
        else:
            self.branch(Unknown(-1), sides[0], lambda: self._one_of(sides[1:]))

    def _try(self, node: ast.Try) -> None:
        def attempt() -> None:
            reads = set(self.trace.attribute_reads)
            try:
                self.run(node.body)
            finally:
                if any(map(_catches_missing_attribute, node.handlers)):
                    self.context.attributes |= self.trace.attribute_reads.keys() - reads
            self.run(node.orelse)

        def handle(handler: ast.ExceptHandler) -> None:
            self._forget(node.body)
            self.run(handler.body)

        before = State(self.state.names.copy(), self.state.heap.copy(), self.state.facts)
        try:
            self._one_of([attempt, *(lambda h=h: handle(h) for h in node.handlers)])
        except PathEnds:
            self.state = before
            self.run(node.finalbody)
            raise
        self.run(node.finalbody)

    def _match(self, node: ast.Match) -> None:
        subject = self.evaluate(node.subject)
        for name, binding in bindings_in([node]):
            if binding.statement is node:
                self.state.names[name] = Unknown(subject.sources)
        sides: list[Callable[[], None]] = [lambda c=c: self.run(c.body) for c in node.cases]  # type: ignore[misc]
        last = node.cases[-1]
        if not isinstance(last.pattern, ast.MatchAs) or last.pattern.pattern or last.guard:
            sides.append(lambda: None)
        self._one_of(sides)

    def _define(self, node: ast.FunctionDef) -> None:
        self.state.names[node.name] = expressions.closure(self, node)

    def _import(self, node: ast.Import | ast.ImportFrom | ast.ClassDef) -> None:
        for name, _ in bindings_in([node]):
            after = ast.Name(name, lineno=(node.end_lineno or 0) + 1)
            self.state.names[name] = Global(after, self.frame.function)


def _has_break(statement: ast.stmt) -> bool:
    inner = (one for block in blocks_of(statement) for one in block)
    return type(statement) is ast.Break or any(map(_has_break, inner))


def _catches_missing_attribute(handler: ast.ExceptHandler) -> bool:
    kinds = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    return any(
        last_name(kind) in ("", "AttributeError", "Exception", "BaseException") for kind in kinds
    )


def _forgotten(value: Value) -> Value:
    return Unknown(-1) if type(value) in (Const, Items, Count) else value


_HANDLERS: dict[type, Callable[[Interpreter, Any], object]] = {
    ast.AnnAssign: Interpreter._assignment,
    ast.Assert: Interpreter._assert,
    ast.Assign: Interpreter._assignment,
    ast.AugAssign: Interpreter._update,
    ast.Break: Interpreter._leave_iteration,
    ast.ClassDef: Interpreter._import,
    ast.Continue: Interpreter._leave_iteration,
    ast.Expr: lambda interpreter, node: interpreter.evaluate(node.value),
    ast.For: Interpreter._loop,
    ast.FunctionDef: Interpreter._define,
    ast.If: Interpreter._if,
    ast.Import: Interpreter._import,
    ast.ImportFrom: Interpreter._import,
    ast.Match: Interpreter._match,
    ast.Raise: Interpreter._raise,
    ast.Return: Interpreter._return,
    ast.Try: Interpreter._try,
    ast.TryStar: Interpreter._try,
    ast.While: Interpreter._loop,
    ast.With: Interpreter._with,
}
