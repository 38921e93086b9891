"""The gradient where many elements are equal, which the probes only come near.

At a tie for a maximum, any split of the cotangent among the winners is right. Moving all elements
alike keeps the ties, so along that line forward is smooth, and every such split has one slope.
"""

from collections.abc import Iterator, Mapping

from torch import Tensor

from opvet._checks.trial import Trial
from opvet._model.finding import Finding
from opvet._numerics import precision
from opvet._numerics.nearby import is_movable, nearby
from opvet._subject.differentiable import filled, with_values
from opvet._subject.subject import Raised

# A share of the elements' size: several roundings in bfloat16, and short enough to be straight.
_STEP = 2.0**-4
# The differences over the line's two halves agree this well, or it crosses a kink, or is flat.
_STRAIGHT = 0.1
# Twice what a line that passes for straight can be off by. A tie that counts twice is off by 1.
_WRONG = 0.25
# Ties are broken by moves of this power of two, which stay on the line's straight part.
_APART = -5


def findings(trial: Trial) -> Iterator[Finding]:
    usual = trial.subject.example.values
    tied = {k: t.detach() for k, t in trial.sample.differentiable.items() if t is not usual[k]}
    step = _STEP * min(float(tensor.abs().max()) for tensor in tied.values())
    try:
        points = [_results(trial, tied, side * step) for side in range(-2, 3)]
        slopes = _straight_slopes(points, step)
        if not slopes:
            return
        true = sum(precision.norm(slope) ** 2 for slope in slopes.values())
        claimed = _claimed(trial, tied, slopes)
        if abs(claimed - true) <= _WRONG * true:
            return
        # Unless backward is right once the ties are broken, the line only seemed smooth.
        apart = _claimed(trial, nearby(tied, trial.dice("ties"), _APART), slopes)
    except Raised:
        return
    if abs(apart - true) <= _STRAIGHT * true:
        yield Finding(
            code="gradient-mismatch",
            severity="error",
            message="the gradient is wrong where elements are equal",
            subject=trial.subject.name,
            argument=next(iter(tied)) if len(tied) == 1 else None,
            location=trial.subject.backward_location,
            notes=(
                (
                    "error",
                    f"if all move alike, backward gives {claimed / true:.3g} times the slope",
                ),
                ("hint", "at a tie, give the cotangent to one winner, or share it among them"),
            ),
        )


def _claimed(trial: Trial, values: Mapping[str, Tensor], slopes: Mapping[str, Tensor]) -> float:
    """What backward gives for the slope along the line, with `slopes` for the cotangents."""
    run = trial.subject.run(with_values(trial.sample, values))
    fitting = {
        k: r for k, r in run.differentiable.items() if k in slopes and r.shape == slopes[k].shape
    }
    cotangents = {k: slopes[k].to(result.dtype, copy=True) for k, result in fitting.items()}
    gradients = run.backward(filled(run, cotangents), list(values)).values()
    return sum(float(precision.widened(g).sum()) for g in gradients if g is not None)


def _results(trial: Trial, tied: Mapping[str, Tensor], shift: float) -> dict[str, Tensor]:
    moved = {name: tensor + shift for name, tensor in tied.items()}
    results = trial.subject.run(with_values(trial.sample, moved)).differentiable
    return {
        name: precision.widened(result).clone()
        for name, result in results.items()
        if is_movable(result) and not result.is_complex()
    }


def _straight_slopes(points: list[dict[str, Tensor]], step: float) -> dict[str, Tensor]:
    slopes = {}
    for name, middle in points[2].items():
        if any(name not in point or point[name].shape != middle.shape for point in points):
            continue
        a, b, c, d, e = (point[name] for point in points)
        bend = max(map(precision.norm, (b - 2 * c + d, (e - a) / 2 - (d - b))))
        if bend < _STRAIGHT * precision.norm(d - b):
            slopes[name] = (d - b) / (2 * step)
    return slopes
