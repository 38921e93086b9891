"""Reverse mode through torch.func, and reverse mode twice."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opvet._checks.baseline import gradient_key
from opvet._checks.derivatives import Derivative, is_measurable
from opvet._checks.transforms.pure import Pure, Tensors, Undecidable, as_gradients
from opvet._checks.trial import Trial
from opvet._checks.wording import percent
from opvet._model.finding import Finding
from opvet._numerics.confirmation import Mismatch
from opvet._numerics.nearby import is_movable
from opvet._numerics.reading import relative_error
from opvet._numerics.survey import Undecided, screen
from opvet._subject.autograd_graph import nodes_behind
from opvet._subject.subject import BackwardRaised, ForwardRaised, Subject, blaming

# Second order is screened for this many inputs, and as many cotangents: the first and the last.
_MOST_SCREENED = 4
_FUNC_HINT = "under torch.func, forward and backward get wrapped tensors, and no .grad or hooks"


def grad(pure: Pure) -> Iterator[Finding]:
    pure.require_gradients()
    inputs, cotangents = pure.inputs(), pure.baseline.cotangents()

    def loss(moving: Tensors) -> Any:
        results = pure(inputs | moving)
        return sum((results[name] * v.conj()).real.sum() for name, v in cotangents.items())

    with blaming(ForwardRaised):
        gradients = torch.func.grad(loss)({name: inputs[name] for name in pure.wrt})
    yield from pure.compare("torch.func.grad", as_gradients(gradients), _FUNC_HINT)


def vjp(pure: Pure) -> Iterator[Finding]:
    pure.require_gradients()
    with blaming(ForwardRaised):
        answer = pure.vjp(pure.inputs(), pure.baseline.cotangents())
    yield from pure.compare("torch.func.vjp", answer, _FUNC_HINT)


def second_order(pure: Pure) -> Iterator[Finding]:
    """The gradient check, applied to backward."""
    trial = pure.shared(_backward_as_trial)
    shapes = {
        name: tuple(v.shape) for name, v in trial.baseline.cotangents().items() if is_measurable(v)
    }
    cotangents = [_cotangent_key(name) for name in pure.differentiable]
    doubts = []
    # Cotangents first: if backward is not even differentiable in those, it ran an opaque kernel.
    for name in (*_some(cotangents), *_some(pure.wrt)):
        if not shapes or not is_movable(trial.sample.values[name]):
            continue
        derivative = Derivative(trial, name, shapes, pure.baseline.coarsest)
        if screen(derivative.prober, shapes) == "clean":
            continue
        verdict = derivative.decide()
        if isinstance(verdict, Undecided):
            doubts.append(f"`{name}`: {verdict.reason}")
        elif isinstance(verdict, Mismatch):
            yield _second_order_finding(pure, name, verdict, opaque=name in cotangents)
    if doubts:
        raise Undecidable(doubts[0])


def vjp_of_vjp(pure: Pure) -> Iterator[Finding]:
    trial = pure.shared(_backward_as_trial)
    tensors = pure.inputs(trial.sample)

    def backward(moving: Tensors) -> Tensors:
        given = tensors | moving
        cotangents = {name: given.pop(_cotangent_key(name)) for name in pure.differentiable}
        answer = pure.vjp(given, cotangents)
        return {f"result[{i}]": answer[gradient_key(name)] for i, name in enumerate(pure.wrt)}

    with blaming(ForwardRaised):
        moving = {name: tensors[name] for name in trial.sample.differentiable}
        _, pullback = torch.func.vjp(backward, moving)[:2]
        (gradients,) = pullback(trial.baseline.cotangents())
    yield from pure.compare("vjp of vjp", as_gradients(gradients), _FUNC_HINT, trial.baseline)


class _Constant(torch.autograd.Function):
    """Gives a gradient without a history the derivative that autograd takes it to have: zero."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, anchor: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        return None, None


def _backward_as_trial(pure: Pure) -> Trial:
    """A subject from the inputs and the cotangents to the gradients. Raises if that is refused."""
    pure.require_gradients()
    cotangents = pure.baseline.cotangents()
    tensors = pure.trial.sample.tensors
    tensors |= {_cotangent_key(name): v.requires_grad_() for name, v in cotangents.items()}
    subject = Subject(functools.partial(_backward, pure), (), tensors, pure.trial.seed)
    subject.constant_rows = pure.trial.subject.constant_rows
    trial = dataclasses.replace(pure.trial, subject=subject, sample=subject.example)
    if error := trial.baseline.backward_error:
        raise error
    return trial


def _backward(pure: Pure, /, **tensors: Tensor) -> list[Tensor]:
    cotangents = [tensors.pop(_cotangent_key(name)) for name in pure.differentiable]
    results = pure(tensors)
    gradients = torch.autograd.grad(
        [results[name] for name in pure.differentiable],
        [tensors[name] for name in pure.wrt],
        cotangents,
        create_graph=True,
        materialize_grads=True,
    )
    # once_differentiable raises only under backward(): autograd.grad silently prunes its node.
    if any(node.name() == "torch::autograd::Error" for node in nodes_behind(gradients)):
        raise BackwardRaised(RuntimeError("backward is marked once_differentiable"))
    return [g if g.requires_grad else _Constant.apply(g, cotangents[0]) for g in gradients]


def _second_order_finding(pure: Pure, name: str, mismatch: Mismatch, opaque: bool) -> Finding:
    evidence = f"the derivative of backward in `{name}` is off by "
    evidence += percent(relative_error(mismatch.readings))
    if opaque:
        hint = (
            "autograd cannot see into backward: mark it @once_differentiable, so that this raises"
        )
    else:
        hint = (
            "an intermediate saved in forward has no history: recompute it in backward from the "
            "inputs or results, or mark backward @once_differentiable"
        )
    argument = None if opaque else name
    finding = pure.finding("a second derivative", evidence, hint, argument, silent_zero=opaque)
    return dataclasses.replace(finding, location=pure.trial.subject.backward_location)


def _cotangent_key(result: str) -> str:
    return f"the cotangent of {result}"


def _some(names: list[str]) -> list[str]:
    half = _MOST_SCREENED // 2
    return list(dict.fromkeys(names[:half] + names[-half:]))
