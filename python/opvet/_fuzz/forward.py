"""Renders the forward of one class.

Each statement folds something into a running `x`. Steps do not commute, and each keeps 3/4 or more
of what came before, so a lost or reordered one shows in the answer and values stay near 1. What
each value aliases is followed, so that nothing writes to a parameter or a constant.
"""

import itertools
from dataclasses import dataclass

from opvet._fuzz.classes import Class, Classes
from opvet._fuzz.program import Operand, Statement
from opvet._fuzz.signature import Signature

# Nested calls multiply. This bounds the statements that one call of a forward executes.
_MOST_STEPS = 30
# From this form on, a call passes tensors that exist already. At the other it ignores the result.
_FIRST_LENDING_FORM, _DISCARDING_FORM = 4, 10
_SCALES = (0.75, -1, 1)
_VIEWS = ("{}", "{}.view_as({})", "{}[:]", "{}.t().t()", "{}.detach()")
_UPDATES = ("{0}.add_(1)", "{0}.lerp_({1}, 0.25)", "{0}.mul_(-0.75)", "{0}.copy_({1} + 1)")
_FAMILY_OF: dict[Operand, str] = {
    "constant": "constants",
    "parameter": "parameters",
    "cache": "aliases",
    "local": "",
    "buffer": "",
}

# The origins of values, beside the name of an argument and the number of a fresh tensor.
_BUFFER, _FROZEN = "buffer", "frozen"


@dataclass(frozen=True)
class Value:
    expression: str
    origin: str | int


@dataclass(frozen=True)
class Call:
    path: tuple[str, ...]
    callee: "Forward"
    scale: float


class Forward:
    def __init__(self, classes: Classes, owner: Class, known: dict[Class, "Forward"]) -> None:
        self.owner, self._classes, self._known = owner, classes, known
        known[owner] = self
        module = owner.module
        wide = classes.has("arguments")
        self.signature = (
            Signature(module.extra, module.scale, module.returns) if wide else Signature()
        )
        self.lines: list[str] = []
        self.calls: list[Call] = []
        self.writes: set[str | int] = set()  # Origins.
        self.steps = 0
        self.pure = True  # Fit to be called in a branch of torch.cond.
        self._x, *self._locals = [Value(name, name) for name in self.signature.tensors]
        self._origins = itertools.count()
        self._feature = classes.features.add
        classes.features |= self.signature.features()
        self._render()

    def _render(self) -> None:
        classes, body = self._classes, self.owner.module.body
        if self.signature.scale != "none":
            self._assign("x * scale")
        for name in self.signature.tensors[1:] if self.owner.module.folds else ():
            self._assign(f"x.lerp({name}, 0.25)")
        if self._locals and not self.owner.module.folds:
            self._feature("unused-value")
        targets = {self._callee(each) for each in body if each.action == "call"}
        uncalled = [
            child
            for child in self.owner.descendants
            if child.parent is self.owner and child not in targets
            if child.module.called or not classes.has("calls")
        ]
        for position in range(len(body) + 1):
            if position == len(body) // 2:
                for child in uncalled:
                    self._invoke(child, Statement("call"))
            if position < len(body):
                self._statement(body[position])
        self._return()

    def _return(self) -> None:
        may_alias = self.owner.module.returns_alias and self._classes.has("aliases")
        if not may_alias and not isinstance(self._x.origin, int):
            self._statement(Statement("step"))
        second = self._locals[-1] if self._locals else self._x
        values = [self._x, second if may_alias else self._fresh(f"{second.expression} + 1")]
        self.lines.append(self.signature.returning(*(value.expression for value in values)))
        self.results = [value.origin for value in values[: self.signature.results]]
        for origin in self.results:
            if isinstance(origin, str):
                self._feature("returns-state" if _is_state(origin) else "returns-argument")
        if len(set(self.results)) < len(self.results):
            self._feature("same-results")

    def _statement(self, statement: Statement) -> None:
        has = self._classes.has
        match statement.action:
            case "step":
                self._assign("1 - 0.75 * x")
            case "call" if callee := self._callee(statement):
                for _ in range(2 if statement.form % 4 == 3 else 1):
                    self._invoke(callee, statement)
            case "read":
                other = self._operand(statement).expression
                product = other.endswith(".weight") and statement.form % 2
                self._assign(f"x * (1 - {other} / 4)" if product else f"x.lerp({other}, 0.25)")
            case "update":
                self._update(statement)
            case "keep" | "take" if has("aliases"):
                self._alias(statement)
            case "cond" if has("cond"):
                self._cond(statement)
            case "operator":
                self._operator(statement)

    def _emit(self, line: str) -> None:
        self.lines.append(line)
        self.steps += 1

    def _assign(self, expression: str) -> None:
        self._emit(f"x = {expression}")
        self._x = self._fresh("x")

    def _fresh(self, expression: str) -> Value:
        return Value(expression, next(self._origins))

    def _new_local(self, origin: str | int) -> Value:
        self._locals.append(Value(f"v{len(self._locals)}", origin))
        return self._locals[-1]

    def _callee(self, statement: Statement) -> Class | None:
        return self._classes.choose(self.owner, statement.target, itself=False)

    def _forward_of(self, callee: Class) -> "Forward":
        return self._known.get(callee) or Forward(self._classes, callee, self._known)

    def _operand(self, statement: Statement, writable: bool = False, skip: int = 0) -> Value:
        kind, target = statement.operand, statement.target + skip
        if kind == "local":
            values = [v for v in (*self._locals, self._x) if not writable or v.origin != _FROZEN]
            wanted = self._locals or statement.action != "read"
            if values and wanted and (self._classes.has("aliases") or not writable):
                return values[target % len(values)]
        if kind in ("parameter", "cache") and not self._classes.has(_FAMILY_OF[kind]):
            kind = "constant"
        family = _FAMILY_OF[kind]
        frozen = kind in ("constant", "parameter")
        if not family or not self._classes.has(family) or (frozen and writable):
            kind, frozen = "buffer", False
        owner = self._classes.choose(self.owner, target, itself=True) or self.owner
        name = self._classes.attribute(self.owner, owner, kind, statement.route)
        return Value(name, _FROZEN if frozen else _BUFFER)

    def _write(self, value: Value) -> None:
        self.writes.add(value.origin)
        self.pure = False
        self._feature("update")

    def _update(self, statement: Statement) -> None:
        classes, target = self._classes, self._operand(statement, writable=True)
        self._write(target)
        name, source = target.expression, "x"
        if classes.has("parameters") and not isinstance(target.origin, int):
            source += ".detach()"  # Or the graph of one call would reach into the next.
        if classes.dynamic:
            source += ".mean(0)"
        unusual = statement.form // 2 if classes.has("aliases") else 0
        if unusual == 3:
            self._feature("view")
            self._emit(f"{name}[:, {statement.form % 2}].mul_(-0.75)")
        elif unusual == 4 and name.startswith("self."):
            self._feature("assignment")
            self._emit(f"{name} += 1" if statement.form % 2 else f"{name} = 1 - {name}")
        elif unusual == 5 and target.origin == _BUFFER and "no-grad" not in classes.features:
            self._feature("no-grad")
            self._emit(f"with torch.no_grad():\n    {name}.add_(1)")
        else:
            self._emit(_UPDATES[statement.form % len(_UPDATES)].format(name, source))

    def _alias(self, statement: Statement) -> None:
        source = self._operand(statement)
        view = _VIEWS[max(0, statement.form % 6 - 1)]
        if view != "{}":
            self._feature("detach" if "detach" in view else "view")
        expression = view.replace("{}", source.expression)
        if statement.action == "keep":
            self._emit(f"{self._new_local(source.origin).expression} = {expression}")
        elif expression != "x":
            if source.origin != self._x.origin:
                self._feature("unused-value")
            self._emit(f"x = {expression}")
            self._x = Value("x", source.origin)

    def _invoke(self, callee: Class, statement: Statement) -> None:
        reference = self._classes.reference(self.owner, callee, statement.route)
        forward = self._forward_of(callee)
        if self.steps + forward.steps > _MOST_STEPS:
            return
        names = forward.signature.tensors
        values = [self._x]
        for n in range(1, len(names)):
            plain = statement.form < _FIRST_LENDING_FORM
            values.append(self._fresh(f"x + {n}") if plain else self._operand(statement, skip=n))
        for position, name in enumerate(names):
            if name in forward.writes and values[position].origin == _FROZEN:
                values[position] = self._fresh(f"{values[position].expression}.clone()")
            elif name in forward.writes:
                self.writes.add(values[position].origin)
        origins = [value.origin for value in values]
        if any(map(_is_state, origins)):
            self._feature("state-argument")
        elif len(set(origins)) < len(origins):
            self._feature("same-arguments")

        scale = _SCALES[statement.form % len(_SCALES)]
        arguments = forward.signature.arguments([value.expression for value in values], scale)
        passed: dict[str | int, str | int] = dict(zip(names, origins, strict=True))
        passed |= {o: next(self._origins) for o in forward.results if isinstance(o, int)}
        first, *more = [passed.get(origin, origin) for origin in forward.results]
        results = ["x", *(self._new_local(origin).expression for origin in more)]
        call = f"{reference.expression}({arguments})"
        if statement.form == _DISCARDING_FORM and not more:
            self._feature("unused-value")
            self._emit(call)  # For its effects alone.
        else:
            self._emit(forward.signature.unpacking(call, results))
            self._x = Value("x", first)
            if more and statement.form % 3 == 2:
                self._feature("unused-value")
            elif more:
                self._assign(f"x.lerp({results[1]}, 0.25)")
        self.calls.append(Call(reference.path, forward, scale))
        self.steps += forward.steps
        self.pure &= forward.pure

    def _cond(self, statement: Statement) -> None:
        branch, callee = "1 - t", self._callee(statement)
        if statement.form % 3 == 1 and isinstance(self._x.origin, int):
            other = self._operand(statement)
            if other.origin != self._x.origin:  # torch.cond refuses operands that alias.
                branch = f"t.lerp({other.expression}, 0.25)"
        elif statement.form % 3 == 2 and callee and isinstance(self._x.origin, int):
            name = self._classes.reference(self.owner, callee, statement.route).expression
            forward = self._forward_of(callee)
            if forward.pure and forward.signature == Signature():
                self._feature("call-in-cond")
                branch = f"t - {name}(t) / 4"
        self._feature("cond")
        self.pure = False
        self._assign(f"torch.cond(x[0, 0] > 0.5, lambda t: {branch}, lambda t: -t, (x,))")

    def _operator(self, statement: Statement) -> None:
        classes, operator = self._classes, self._classes.operator
        assert operator is not None
        # The operator may write where it says that it does not, so it gets nothing frozen. Its
        # arguments have one shape and share no memory, as most kernels expect.
        values: list[Value] = []
        for position in range(len(operator.writes)):
            value = self._x
            if position != statement.form % len(operator.writes) or statement.route % 2:
                value = self._x if classes.dynamic else self._operand(statement, writable=True)
            lent = not isinstance(value.origin, int)
            clash = any(
                v.origin == value.origin or (lent and not isinstance(v.origin, int)) for v in values
            )
            if clash or value.origin == _FROZEN or (lent and classes.has("parameters")):
                self._emit(f"v{len(self._locals)} = x + {position + 1}")
                value = self._new_local(next(self._origins))
            values.append(value)
        names = [value.expression for value in values]
        self.writes.update(value.origin for value in values)
        self.pure = False
        for value, declared in zip(values, operator.writes, strict=True):
            if declared:
                self._write(value)
                if classes.program.stand_in:
                    self._emit(f"{value.expression}.add_(1)")
        call = f"{names[0]}.cos()"
        if not classes.program.stand_in:
            self._feature("operator")
            call = operator.call.format(*names) + (operator.result or "")
            if operator.result is not None and not operator.elementwise:
                call += ".float().mean()"
        if operator.result is None:
            self._emit(call)
        else:
            self._assign(f"{call}.tanh() / 4 - x")


def _is_state(origin: str | int) -> bool:
    return origin in (_BUFFER, _FROZEN)
