"""The subject as a pure function from tensors to tensors, which is what transforms take."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from opvet._checks.baseline import Answer, Baseline, gradient_key
from opvet._checks.chance import depends_on_seed
from opvet._checks.trial import Trial
from opvet._hooks import tree
from opvet._model.finding import Finding, Severity
from opvet._subject.copies import copy_all
from opvet._subject.sample import Sample
from opvet._subject.subject import ForwardRaised, blaming

Tensors = dict[str, Tensor]
_T = TypeVar("_T")


class Inapplicable(Exception):
    """The transform has nothing to act on, as when no input requires grad."""


class Undecidable(Exception):
    """The transform ran, and its answer could not be judged. The message says why."""


class Pure:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.baseline = trial, trial.baseline
        self.wrt = list(trial.sample.differentiable)
        self.differentiable = list(self.baseline.cotangents())
        writes = trial.observation.calls[-1].effects.writes
        self.writable = {write.argument for write in writes}
        self._outputs = {*self.differentiable, *self.baseline.answer}
        self._shared: dict[Callable[[Pure], Any], Any] = {}

    def shared(self, make: Callable[["Pure"], _T]) -> _T:
        """`make(self)`, computed once for the transforms of a family."""
        if make not in self._shared:
            self._shared[make] = make(self)
        found: _T = self._shared[make]
        return found

    def require_gradients(self) -> None:
        if not self.wrt or not self.differentiable or self.baseline.backward_error:
            raise Inapplicable

    def inputs(self, sample: Sample | None = None) -> Tensors:
        """Fresh copies, detached."""
        copies = copy_all((sample or self.trial.sample).tensors)
        return {name: copy.tensor.detach() for name, copy in copies.items()}

    def __call__(
        self, tensors: Mapping[str, Tensor], fn: Callable[..., Any] | None = None
    ) -> Tensors:
        """The results by name. What the operator writes is cloned first, and returned too."""
        given = {n: t.clone() if n in self.writable else t for n, t in tensors.items()}
        output, _ = self.trial.subject.call(self.trial.sample.replace(given), fn)
        written = {f"{name} (written)": given[name] for name in given}
        results = tree.tensors_in(output, "result") | written
        return {name: tensor for name, tensor in results.items() if name in self._outputs}

    def split(self, results: Tensors) -> tuple[Tensors, Tensors]:
        """The differentiable results, and the others."""
        others = {name: t for name, t in results.items() if name not in self.differentiable}
        return {name: results[name] for name in self.differentiable}, others

    def vjp(
        self,
        tensors: Tensors,
        cotangents: Tensors,
        function: Callable[[Tensors], Tensors] | None = None,
    ) -> Answer:
        """The results and gradients through torch.func.vjp."""

        def of_inputs(moving: Tensors) -> tuple[Tensors, Tensors]:
            return self.split((function or self)(tensors | moving))

        moving = {name: tensors[name] for name in self.wrt}
        results, pullback, others = torch.func.vjp(of_inputs, moving, has_aux=True)  # type: ignore[misc]
        (gradients,) = pullback(cotangents)
        return {**results, **others, **as_gradients(gradients)}

    def finding(
        self,
        transform: str,
        evidence: str,
        hint: str,
        argument: str | None = None,
        *,
        silent_zero: bool = False,
    ) -> Finding:
        severity: Severity = "warning" if silent_zero else "error"
        what = "silently leaves out this operator" if silent_zero else "gives a wrong answer"
        return Finding(
            code="dropped-derivative" if silent_zero else "transform-mismatch",
            severity=severity,
            message=f"{transform} {what}",
            subject=self.trial.subject.name,
            argument=argument,
            location=self.trial.subject.identity.location,
            notes=(("error", evidence), ("hint", hint)),
        )

    def compare(
        self, transform: str, answer: Answer, hint: str, baseline: Baseline | None = None
    ) -> Iterator[Finding]:
        for disagreement in (baseline or self.baseline).disagreements(answer):
            if self._reads_unwritten_memory:
                raise Undecidable("the results hold memory that was never written")
            yield self.finding(transform, str(disagreement), hint)

    @functools.cached_property
    def draws_otherwise_under_func(self) -> bool:
        """Dropout draws in memory order, and torch.func gives intermediates other layouts."""
        if not depends_on_seed(self.baseline, self.trial.seed):
            return False
        inputs = self.inputs()
        try:
            with blaming(ForwardRaised):
                moving = {name: inputs[name] for name in self.wrt}
                results = torch.func.vjp(lambda m: self.split(self(inputs | m))[0], moving)[0]
        except ForwardRaised:
            return True
        return any(self.baseline.disagreements(results))

    @functools.cached_property
    def _reads_unwritten_memory(self) -> bool:
        """In deterministic mode, PyTorch fills fresh tensors with NaN or the largest integer."""
        was = torch.are_deterministic_algorithms_enabled()
        warned = torch.is_deterministic_algorithms_warn_only_enabled()
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            filled = self(self.inputs())
        finally:
            torch.use_deterministic_algorithms(was, warn_only=warned)
        return any(
            result.shape == plain.shape and bool((_is_fill(result) & ~_is_fill(plain)).any())
            for name, result in filled.items()
            if (plain := self.baseline.answer.get(name)) is not None
            and result.layout == torch.strided
        )


def as_gradients(gradients: Mapping[str, Tensor]) -> Answer:
    return {gradient_key(name): gradient for name, gradient in gradients.items()}


def _is_fill(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        return tensor.isnan()
    return tensor == torch.iinfo(tensor.dtype).max
