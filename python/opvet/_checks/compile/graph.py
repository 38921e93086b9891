"""Traces one operator and its backward as torch.compile does, and compares with the eager call."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from opvet import _torch_private
from opvet._checks.baseline import Baseline, Disagreement
from opvet._checks.compile.fakes import Unchecked, tracing
from opvet._checks.compile.operator_calls import OperatorCall
from opvet._checks.trial import Trial
from opvet._checks.wording import raise_site
from opvet._hooks import tree
from opvet._model.finding import Finding, Severity
from opvet._numerics.nearby import nearby
from opvet._subject.differentiable import with_values
from opvet._subject.sample import Sample
from opvet._subject.subject import ForwardRaised, Raised, Subject


class _Traced:
    """Calls an operator through AOTAutograd, with symbolic sizes. The first call traces."""

    def __init__(self, operator: Any) -> None:
        self._operator = operator
        self._compiled = _torch_private.aot_function(
            self._flat, self._keep, dynamic=True, keep_inference_input_mutations=True
        )
        self.targets: set[Any] = set()  # What the graphs call.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._arguments = Sample.of([str(i) for i in range(len(args))], args, kwargs, {})
        tensors = iter(self._compiled(*self._arguments.tensors.values()))
        return self._rebuild(next(tensors) if kept else None for kept in self._is_tensor)

    def _flat(self, *tensors: Tensor) -> list[Tensor]:
        named = dict(zip(self._arguments.tensors, tensors, strict=True))
        args, kwargs = self._arguments.replace(named).arguments()
        leaves, self._rebuild = tree.flatten(self._operator(*args, **kwargs), "result")
        self._is_tensor = [isinstance(leaf, Tensor) for _, leaf in leaves]
        return [leaf for _, leaf in leaves if isinstance(leaf, Tensor)]

    def _keep(self, graph: Any, _examples: Any) -> Any:
        self.targets.update(node.target for node in graph.graph.nodes)
        return _torch_private.make_boxed_func(graph)


class GraphCheck:
    def __init__(self, call: OperatorCall, seed: int) -> None:
        self._call, self._seed = call, seed
        self._traced = _Traced(call.operator)

    @property
    def operators_traced(self) -> set[Any]:
        return self._traced.targets

    def finding(self) -> Finding | None:
        """Raises Unchecked."""
        has_formula = any(key.startswith("Autograd") for key in self._call.kernels())
        if not has_formula and self._differentiates_in_kernel():
            message = "its results require grad, and it has no kernel for the Autograd key"
            hint = (
                "a traced graph does not look into the kernel, and loses the gradient: use "
                "torch.library.register_autograd, or the key CompositeImplicitAutograd"
            )
            return self._finding("trace-mismatch", "warning", message, ("hint", hint))
        return self._compare(self._eager(has_formula))

    def _differentiates_in_kernel(self) -> bool:
        if not (self._call.grad_enabled and self._call.sample.differentiable):
            return False
        args, kwargs = self._call.sample.arguments()
        with tracing():
            test = "test_autograd_registration"
            verdicts = torch.library.opcheck(
                self._call.operator, tuple(args), kwargs, test_utils=test, raise_exception=False
            )
        return isinstance(verdicts[test], AssertionError)

    def _eager(self, with_gradients: bool) -> Baseline:
        """With the gradients if they can be had: within a Function, an operator needs none."""
        sample = self._call.sample
        frozen = sample.replace({name: tensor.detach() for name, tensor in sample.tensors.items()})
        for candidate in [sample, frozen] if with_gradients else [frozen]:
            subject = Subject(self._call.operator, *candidate.arguments(), self._seed)
            try:
                baseline = Trial(subject, subject.example, self._seed).baseline
            except ForwardRaised:
                continue
            if baseline.backward_error is None:
                return baseline
        raise Unchecked(f"{self._call.name} raises when it is called by itself")

    def _compare(self, eager: Baseline) -> Finding | None:
        traced = Subject(self._traced, *eager.sample.arguments(), self._seed)
        try:
            with tracing():
                found = _disagreement(eager, traced) or _on_other_values(eager, traced, self._seed)
        except Raised as raised:
            if isinstance(raised.error, NotImplementedError):
                raise Unchecked(f"{self._call.name} refuses to be traced: {raised}") from None
            return self._failure(raised)
        if found is None:
            return None
        seeded = torch.Tag.nondeterministic_seeded
        random = any(seeded in getattr(target, "tags", ()) for target in self._traced.targets)
        notes = [("worst", f"in the traced graph, {found}")]
        if random:
            notes.append(("note", "a warning only: the graph draws random numbers"))
        hint = "what backward and setup_context do in Python is done once, while tracing"
        message = f"the traced graph and the eager call disagree on {found.name}"
        severity: Severity = "warning" if random else "error"
        return self._finding("trace-mismatch", severity, message, *notes, ("hint", hint))

    def _failure(self, raised: Raised) -> Finding:
        hint = (
            "the fake kernel and backward run on tensors with symbolic sizes and no values: put "
            "whatever needs a pointer or a value into an operator of its own"
        )
        notes = (("raised", str(raised)), ("hint", hint))
        finding = self._finding("trace-failure", "warning", "it cannot be traced", *notes)
        return dataclasses.replace(finding, location=raise_site(raised) or finding.location)

    def _finding(
        self, code: str, severity: Severity, message: str, *notes: tuple[str, str]
    ) -> Finding:
        subject = Subject(self._call.operator, *self._call.sample.arguments(), self._seed)
        return Finding(
            code=code,
            severity=severity,
            message=message,
            subject=self._call.name,
            location=subject.backward_location,
            notes=notes,
        )


def _disagreement(eager: Baseline, traced: Subject) -> Disagreement | None:
    """One that shows twice."""

    def found() -> dict[str, Disagreement]:
        return {d.name: d for d in eager.disagreements(eager.answer_of(traced.run(eager.sample)))}

    first = found()
    again = found() if first else {}
    return next((first[name] for name in first if name in again), None)


def _on_other_values(eager: Baseline, traced: Subject, seed: int) -> Disagreement | None:
    """A value that has been frozen into the graph is right for the example."""
    trial = Trial(eager.subject, eager.sample, seed)
    moved = with_values(eager.sample, nearby(eager.sample.tensors, trial.dice("compile")))
    try:
        other = dataclasses.replace(trial, sample=moved).baseline
    except ForwardRaised:
        return None
    return _disagreement(other, traced)
