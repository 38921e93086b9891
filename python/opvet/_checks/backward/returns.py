"""What backward returned, before the engine summed it, cast it or took None for zero."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from opvet._checks.backward.links import sloped_results
from opvet._checks.trial import Trial
from opvet._hooks.records import Call, Slot
from opvet._model.finding import Finding


def missing(
    trial: Trial, calls: Sequence[Call], gradients: Mapping[str, Tensor | None]
) -> Iterator[Finding]:
    """None is right for an input that has no effect, or only a stepped one."""
    at_fault = next((call for call in calls if _withholds(call)), None)
    for name, gradient in gradients.items():
        if gradient is not None:
            continue
        if sloped := sloped_results(trial, name, trial.observation.run.differentiable):
            yield Finding(
                code="missing-gradient",
                severity="error",
                message=f"`{name}` gets no gradient, although `{sloped[0]}` depends on it",
                subject=trial.subject.name,
                argument=name,
                location=at_fault.location if at_fault else trial.subject.backward_location,
                notes=(
                    (
                        "hint",
                        "backward returns None for it: compute it, or refuse an input that "
                        "requires grad"
                        if at_fault
                        else "it is cut off on the way: look for detach, .data, item, or an "
                        "operator whose backward returns None for it",
                    ),
                ),
            )


def _withholds(call: Call) -> bool:
    pairs = zip(call.needs_input_grad, call.gradients, strict=False)
    return any(needed and gradient is None for needed, gradient in pairs)


def malformed(calls: Sequence[Call]) -> Iterator[Finding]:
    """The engine repairs both of these in silence, so they are hazards rather than proof."""
    for call in calls:
        rows = zip(call.arguments or (), call.needs_input_grad, call.gradients, strict=False)
        for argument, needed, gradient in rows:
            if not needed or gradient is None or None in (argument.shape, gradient.shape):
                continue
            if gradient.shape != argument.shape:
                yield _finding(
                    "gradient-shape",
                    call,
                    argument,
                    f"has shape {list(gradient.shape or ())}, not {list(argument.shape or ())}",
                    "autograd sums it down, which hides a gradient that is in the wrong slot",
                )
            elif _digits(gradient.dtype) < _digits(argument.dtype):
                yield _finding(
                    "gradient-dtype",
                    call,
                    argument,
                    f"is {gradient.dtype}, not {argument.dtype}",
                    "autograd casts it up, but the digits are lost: allocate it like its input",
                )


def _digits(dtype: torch.dtype | None) -> float:
    if dtype is None or not (dtype.is_floating_point or dtype.is_complex):
        return 0
    return 1 / torch.finfo(dtype).eps


def _finding(code: str, call: Call, argument: Slot, what: str, hint: str) -> Finding:
    return Finding(
        code=code,
        severity="warning",
        message=f"the gradient that backward returns for `{argument.name}` {what}",
        subject=call.name,
        argument=argument.name,
        location=call.location,
        notes=(("hint", hint),),
    )
