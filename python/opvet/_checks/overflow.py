"""Without a reference: results that break down on large values, long sums or degenerate rows."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from opvet._checks import comparing
from opvet._checks.baseline import Baseline, forward_answer
from opvet._checks.chance import depends_on_seed
from opvet._checks.trial import Trial
from opvet._model.finding import Finding
from opvet._numerics import precision
from opvet._numerics.nearby import is_movable
from opvet._subject.differentiable import with_values
from opvet._subject.precision import widen
from opvet._subject.subject import ForwardRaised

# Enough to undo the largest factor of any variation.
_HALVINGS = 10
# A true zero comes gradually, so just before it the row is far below this share.
_SUDDEN = 0.1
# They come within 0.1% of the scale at which it breaks.
_BISECTIONS = 10
# Nothing overflows within this bound, and the usual domains, such as those of log and acos, end.
_MODEST = 4


def findings(trial: Trial) -> Iterator[Finding]:
    variation, example = trial.variation, trial.origin
    if variation is None or example is None or variation.strain is None:
        return
    if variation.strain in ("cancelling", "long"):
        yield from _lost_digits(trial)
        return
    for name, result in trial.observation.run.results.items():
        usual = example.observation.run.results.get(name)
        if usual is None or not (is_movable(result) and is_movable(usual)):
            continue
        now, before = precision.widened(result), precision.widened(usual)
        if not before.isfinite().all():
            continue
        if variation.strain == "degenerate" and now.isnan().any():
            yield _finding(trial, f"`{name}` holds NaN", "guard the division, as with an epsilon")
            return
        broken = variation.strain == "large" and _is_broken(now, before)
        if broken and _breaks_suddenly(trial, example, name, before):
            what = "collapses to zero" if now.isfinite().all() else "is not finite"
            hint = "an intermediate overflows: subtract the maximum, or square in a wider dtype"
            yield _finding(trial, f"`{name}` {what}, far within the range of its dtype", hint)
            return


def _lost_digits(trial: Trial) -> Iterator[Finding]:
    """The operator in a wider dtype stands in for the reference, and shows the conditioning."""
    baseline, subject = trial.baseline, trial.subject
    if baseline.coarsest == torch.float64:
        return
    ours, wide = forward_answer(trial.observation.run, ()), widen(trial.sample, baseline.coarsest)
    ours = {name: r for name, r in ours.items() if is_movable(r) and r.isfinite().all()}
    try:
        truth = forward_answer(subject.run(wide), ())
        if not comparing.plain_difference(ours, truth, baseline.coarsest):
            return
        wider = Baseline(subject, wide, (), trial.dice("digits")).as_coarse_as(baseline.coarsest)
    except ForwardRaised:
        return
    found = next(wider.disagreements(ours), None)
    if found and not depends_on_seed(baseline, trial.seed):
        message = f"`{found.name}` loses far more digits than the rounding of its inputs explains"
        hint = "accumulate in float32, and take a variance from the centred values"
        yield _finding(trial, message, hint, ("worst", f"{found}, as it is in a wider dtype"))


def _is_broken(values: Tensor, usual: Tensor) -> bool:
    return not values.isfinite().all() or bool(_collapsed(values, usual).any())


def _collapsed(values: Tensor, usual: Tensor) -> Tensor:
    """The rows that are all zeros, and had none."""
    if values.shape != usual.shape or values.dim() == 0 or values.shape[-1] < 2:
        return torch.tensor(False)
    return ~values.any(-1) & usual.all(-1)


def _breaks_suddenly(trial: Trial, example: Trial, name: str, usual: Tensor) -> bool:
    """An exponential that truly overflows is past the root of the maximum one halving earlier."""
    scaled = {k: t for k, t in trial.sample.tensors.items() if t is not example.sample.values[k]}
    broken = precision.widened(trial.observation.run.results[name])
    if _is_outside_the_domain(trial, scaled, name):
        return False
    for halvings in range(1, _HALVINGS + 1):
        smaller = {key: tensor.detach() / 2**halvings for key, tensor in scaled.items()}
        try:
            result = trial.subject.run(with_values(trial.sample, smaller)).results[name]
        except ForwardRaised:
            return False
        values = precision.widened(result)
        if _is_broken(values, usual):
            broken = values
        elif not broken.isfinite().all():
            return float(values.abs().max()) < math.sqrt(torch.finfo(result.dtype).max) / 2
        else:
            return _jumps(trial, name, smaller, _collapsed(broken, usual), usual)
    return False


def _jumps(trial: Trial, name: str, sound: dict[str, Tensor], rows: Tensor, usual: Tensor) -> bool:
    """Whether `rows` drop to zero at once on the way to twice `sound`. A ramp is the operator's."""
    low, high, middle, last = 1.0, 2.0, 1.0, 0.0
    for _ in range(_BISECTIONS + 1):
        scaled = with_values(trial.sample, {key: t * middle for key, t in sound.items()})
        try:
            values = precision.widened(trial.subject.run(scaled).results[name])[rows]
        except ForwardRaised:
            return False
        if values.any(-1).all():
            low, last = middle, float(values.abs().amax(-1).min())
        else:
            high = middle
        middle = (low + high) / 2
    return last > _SUDDEN * float(usual[rows].abs().amax(-1).min())


def _is_outside_the_domain(trial: Trial, scaled: Mapping[str, Tensor], name: str) -> bool:
    real = {key: tensor.detach() for key, tensor in scaled.items() if not tensor.is_complex()}
    modest = {key: tensor.clamp(-_MODEST, _MODEST) for key, tensor in real.items()}
    try:
        result = trial.subject.run(with_values(trial.sample, modest)).results[name]
    except ForwardRaised:
        return True
    return bool(modest) and not result.isfinite().all()


def _finding(trial: Trial, message: str, hint: str, *notes: tuple[str, str]) -> Finding:
    return Finding(
        code="numeric-breakdown",
        severity="warning",
        message=message,
        subject=trial.subject.name,
        location=trial.subject.identity.location,
        notes=(*notes, ("hint", hint)),
    )
