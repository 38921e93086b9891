"""What the checks share that compare one answer with another."""

import dataclasses
import re
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from opvet._checks.baseline import Answer, Baseline, Disagreement, gradient_key
from opvet._checks.trial import Trial
from opvet._checks.wording import backward_failure, percent
from opvet._model.finding import Finding, Location
from opvet._numerics import precision
from opvet._numerics.dice import Dice
from opvet._numerics.difference import difference
from opvet._numerics.nearby import is_movable, nearby
from opvet._subject.copies import is_plain
from opvet._subject.subject import Raised
from opvet._vary import structure

# One set of neighbours misses a tie once in 16 times. Each further set divides that by as much.
_NOISE_SETS = 3
# Without a measure of noise, a difference counts from this share of the norm, and from this many
# times the dtype's allowance. Sums in another order stay far below both.
_PLAIN_SHARE = 1e-2
_PLAIN_ALLOWANCES = 4
_NOT_IMPLEMENTED = re.compile(
    r"not (yet |currently )?(implemented|supported|differentiable)|unsupported(?! operand)"
    r"|n't support|not support|no autograd formula|must implement either",
    re.IGNORECASE,
)


def confirmed(baseline: Baseline, experiment: Callable[[], Answer]) -> Disagreement | None:
    """A disagreement that comes again, against fresh noise, and that a plain run does not show."""
    found = {d.name: d for d in baseline.disagreements(experiment())}
    for _ in range(_NOISE_SETS - 1):
        if not found:
            return None
        afresh = baseline.as_coarse_as(baseline.coarsest)
        found = {d.name: d for d in afresh.disagreements(experiment()) if d.name in found}
    control = baseline.answer_of(baseline.subject.run(baseline.sample)) if found else {}
    unsteady = {disagreement.name for disagreement in baseline.disagreements(control)}
    return next((d for name, d in found.items() if name not in unsteady), None)


def plain_difference(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], coarsest: torch.dtype
) -> Disagreement | None:
    """For two runs that should do the very same arithmetic, so that no noise is measured."""
    least = max(_PLAIN_SHARE, _PLAIN_ALLOWANCES * precision.allowance(coarsest))
    for name, tensor in expected.items():
        if name in actual and not (tensor.is_meta or tensor.is_nested) and tensor.numel():
            found = difference(actual[name], tensor, [], coarsest)
            if found and found.share > least:
                return Disagreement(name, found)
    return None


def evidence(found: Disagreement) -> tuple[tuple[str, str], ...]:
    share = found.difference.share
    error = [("error", f"{percent(share)} of its norm")] if share < 1e6 else []
    return (*error, ("worst", str(found)))


def input_behind(trial: Trial, key: str) -> str | None:
    """The input whose gradient this part of an answer is."""
    return next((name for name in trial.sample.tensors if gradient_key(name) == key), None)


def place_of(trial: Trial, key: str) -> Location | None:
    subject = trial.subject
    return subject.backward_location if input_behind(trial, key) else subject.identity.location


def is_refusal(raised: Raised) -> bool:
    """Whether it says in so many words that the case is not implemented."""
    return isinstance(raised.error, NotImplementedError) or bool(
        _NOT_IMPLEMENTED.search(str(raised))
    )


def failure(trial: Trial, raised: Raised) -> Finding:
    """A backward that raises. On a variation, a refusal is late but at least deliberate."""
    finding = backward_failure(trial, raised)
    deliberate = trial.variation is not None and is_refusal(raised)
    return dataclasses.replace(finding, severity="warning") if deliberate else finding


def other_values(tensors: Mapping[str, Tensor], dice: Dice) -> dict[str, Tensor]:
    """Plainly different values, as valid as the given ones, for the tensors that have some."""
    others = {}
    for name, tensor in tensors.items():
        if not is_plain(tensor) or tensor.numel() == 0:
            continue
        values = tensor.detach()
        if is_movable(values):
            delicate = structure.is_delicate(values)
            others[name] = values / 2 if delicate else nearby({name: values}, dice, rung=0)[name]
        elif structure.is_offsets(values):
            others[name] = _with_a_boundary_moved(values)
        elif values.dtype == torch.bool and structure.is_constant(values):
            others[name] = values ^ (dice.uniform(values.float()) < 0.5)
        elif values.dim() and not values.is_floating_point():
            others[name] = values.roll(1, values.shape.index(max(values.shape)))
    return others


def _with_a_boundary_moved(offsets: Tensor) -> Tensor:
    moved = offsets.clone()
    if len(offsets) > 2 and offsets[1] > 1:
        moved[1] -= 1
    return moved
