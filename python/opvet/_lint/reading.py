"""Makes a Subject of a Function or an operator, by following its methods as autograd calls them."""

import ast
from typing import Any

from opvet._lint import decorators
from opvet._lint.decorators import Decorators
from opvet._lint.flow import context, functions
from opvet._lint.flow.functions import Arguments
from opvet._lint.flow.interpreter import Interpreter
from opvet._lint.flow.machine import Frame, State
from opvet._lint.flow.trace import Return, Trace
from opvet._lint.flow.values import CTX, NONE, Count, Items, Member, Star, Unknown, Value
from opvet._lint.index import Call, Index, Operator
from opvet._lint.resolver import Resolver, Symbol
from opvet._lint.scopes import Definition, Scope
from opvet._lint.signature import Parameter, Signature
from opvet._lint.source import Site
from opvet._lint.subject import Subject


class Reader:
    def __init__(self, index: Index, resolver: Resolver) -> None:
        self._resolver = resolver
        self._decorators = Decorators(resolver)
        self._kernels: dict[Scope, Any] = {}
        self._bases = {base for cls in index.functions for base in resolver.lineage(cls)[1:]}

    def function(self, cls: Scope, calls: list[Call]) -> Subject:
        assert isinstance(cls.node, ast.ClassDef)
        subject = Subject(cls.name, Site(cls.source, cls.node), self._resolver, calls, cls=cls)
        lineage = self._resolver.lineage(cls)
        members = ("forward", "setup_context", "backward", "vjp", "jvp", "boxed_grads_call")
        forward, setup, backward, vjp, jvp, boxed = (
            self._resolver.member(lineage, name) for name in members
        )
        subject.is_base = cls in self._bases and not calls
        if name := self._decorators.opaque(cls):
            subject.unreadable = f"@{name} may change the class"
            return subject
        subject.has_setup_context = not isinstance(setup, str)
        run = _Run(subject, Interpreter(self._resolver, self._decorators, self._kernels))
        readable = self._readable(forward) if setup is not None else None
        if readable:
            skip = _bound(readable) + (not subject.has_setup_context)
            subject.signature = Signature.of(readable, skip)
            subject.hiding_decorator = self._decorators.hides_parameters(readable)
            if "ctx" in subject.signature.names[:1]:  # A subclass calls it, with more in front.
                subject.signature, subject.is_base = None, not calls
                return subject
        inputs = run.inputs()
        result = run.forward(readable, inputs, with_ctx=not subject.has_setup_context)
        if subject.has_setup_context:
            run.setup_context(self._readable(setup), inputs, result)
        backward = vjp if isinstance(backward, str) else backward
        if not isinstance(backward, str):
            self._backward(run, backward, boxed=not isinstance(boxed, str))
        if method := self._readable(jvp):
            run.jvp(method)
        return subject

    def operator(self, operator: Operator) -> Subject:
        place = operator.definition or operator.autograd
        assert place
        subject = Subject(operator.name, place.site, self._resolver, operator.calls)
        subject.operator = operator
        run = _Run(subject, Interpreter(self._resolver, self._decorators, self._kernels))
        function = self._readable(operator.function)
        if function and operator.definition and not operator.definition.argument(None, "schema"):
            subject.signature = Signature.of(function)
        inputs = run.inputs()
        result = run.forward(function if subject.signature else None, inputs, with_ctx=False)
        if operator.autograd:
            setup = operator.autograd.argument(None, "setup_context")
            if setup or not all(keyword.arg for keyword in operator.autograd.node.keywords):
                symbol = self._resolver.resolve(setup, operator.autograd.scope)
                run.setup_context(self._readable(symbol), inputs, result)
            self._backward(run, operator.backward, boxed=False)
        return subject

    def _backward(self, run: "_Run", symbol: Symbol, *, boxed: bool) -> None:
        if method := self._readable(symbol):
            run.backward(method, boxed=boxed)
        elif isinstance(symbol, Scope) and (name := self._decorators.opaque(symbol)):
            run.subject.unreadable = f"@{name} may change what backward returns"
        else:
            run.subject.unreadable = "backward's definition was not found"

    def _readable(self, symbol: Symbol) -> Scope | None:
        if isinstance(symbol, Scope) and isinstance(symbol.node, Definition):
            return None if self._decorators.opaque(symbol) else symbol
        return None


def _bound(method: Scope) -> bool:
    return "classmethod" in decorators.names_of(method)


class _Run:
    def __init__(self, subject: Subject, machine: Interpreter) -> None:
        self.subject = subject
        self._machine = machine
        subject.context = machine.context
        machine.state.heap.update({context.SAVED: context.nothing_saved(), context.LAST_READ: NONE})

    def inputs(self) -> Items:
        subject, signature = self.subject, self.subject.signature
        values: list[Value] = [Star(count=Count(0))]
        needs = values
        if signature:
            values = [self._input(parameter) for parameter in signature.positional]
            subject.needs = [self._machine.need(i) for i in range(len(values))]
            # With setup_context the defaults are passed too.
            count = len(values) if subject.has_setup_context else signature.required
            needs = list(subject.needs[:count])
            if signature.star or count < len(values):
                needs.append(Star(count=Count(-count)))
            if signature.star:
                element = self._input(Parameter(signature.star, None, frozenset()))
                values.append(Star(element, Count(-len(values))))
        inputs, self._machine.needs = Items(values), Items(needs)
        inputs.role, self._machine.needs.role = "inputs", "needs"
        return inputs

    def _input(self, parameter: Parameter) -> Unknown:
        value = Unknown(2 << len(self.subject.inputs))
        value.tensor, value.tracked = parameter.is_tensor, not parameter.is_scalar
        self.subject.inputs[value] = parameter.name
        return value

    def forward(self, method: Scope | None, inputs: Items, *, with_ctx: bool) -> Value:
        if method is None or self.subject.signature is None:
            if with_ctx:
                self._machine.escape(CTX)
            return Unknown()
        keywords: dict[str, Value] = {}
        if self.subject.operator:
            keywords = {p.name: self._input(p) for p in self.subject.signature.keyword_only}
        arguments = Arguments([*[CTX] * with_ctx, *inputs.values], keywords, False)
        self.subject.forward.returns, result = self._follow(method, arguments, self.subject.forward)
        return result

    def setup_context(self, method: Scope | None, inputs: Items, result: Value) -> None:
        if method is None:
            self._machine.escape(CTX)
        elif self.subject.operator:
            keywords = {"ctx": CTX, "inputs": inputs, "output": result}
            self._follow(method, Arguments([], keywords, True), self.subject.forward)
        else:
            self._follow(method, Arguments([CTX, inputs, result], {}, False), self.subject.forward)

    def backward(self, method: Scope, *, boxed: bool) -> None:
        subject = self.subject
        signature = Signature.of(method, _bound(method) + 1)
        subject.backward_function = method
        subject.backward_signature = None if boxed else signature
        values: list[Value] = []
        for name in [*signature.names, *filter(None, [signature.star])]:
            cotangent = Unknown()
            cotangent.tensor = cotangent.tracked = not boxed
            # Autograd hands over zeros for a result that was not used, unless it is told not to.
            use = subject.context
            cotangent.present = not values and use.materializes and not use.escaped
            subject.cotangents[cotangent] = name
            values.append(Star(cotangent) if name == signature.star else cotangent)
        arguments = Arguments([CTX, *values], {}, False)
        subject.backward.returns, _ = self._follow(method, arguments, subject.backward)

    def jvp(self, method: Scope) -> None:
        self._machine.state.heap[context.SAVED] = Unknown()
        self._follow(method, Arguments([CTX, Star()], {}, False), self.subject.jvp)

    def _follow(
        self, method: Scope, arguments: Arguments, trace: Trace
    ) -> tuple[list[Return], Value]:
        machine, cls = self._machine, self.subject.cls
        if _bound(method):
            arguments.positional.insert(0, Member(cls))
        machine.trace = trace
        heap = machine.state.heap | {context.LAST_READ: NONE}
        machine.state = State({}, heap.copy(), {})
        frame = Frame(method, cls, (), owns_names=True)
        functions.run_frame(machine, frame, functions.bind(machine, method, arguments))
        returns = []
        for state, value, node in frame.exits:
            machine.state = state
            returns.append(Return(machine.contents(value), state.facts, Site(method.source, node)))
        if not returns:  # It always raises, so nothing is known of what it leaves on ctx.
            machine.state = State({}, heap | {context.SAVED: Unknown()}, {})
            machine.context.escaped |= trace is self.subject.forward
            return [], Unknown()
        return returns, machine.join_paths([(end, value) for end, value, _ in frame.exits], {})
