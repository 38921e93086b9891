"""Is backward the derivative of forward?"""

import math
from collections.abc import Iterator

import torch

from opvet._checks import ties
from opvet._checks.baseline import cotangents_for
from opvet._checks.derivatives import Derivative, is_measurable
from opvet._checks.trial import Outcome, Trial
from opvet._checks.wording import backward_failure, mismatch_finding, percent
from opvet._model.finding import Finding
from opvet._numerics import precision
from opvet._numerics.confirmation import Mismatch
from opvet._numerics.nearby import is_movable
from opvet._numerics.survey import Agreement, Undecided, screen
from opvet._subject.sample import describe
from opvet._subject.subject import BackwardRaised, Run


def run(trial: Trial) -> Outcome:
    inputs = trial.sample.differentiable
    if not inputs:
        return Outcome("skipped", "no input requires grad")
    example = trial.subject.run(trial.sample)
    if not example.differentiable:
        return Outcome("skipped", "no result requires grad")
    try:
        findings = list(_not_finite(trial, example))
    except BackwardRaised as raised:
        return Outcome.of([backward_failure(trial, raised)], "", ["backward raises"])
    strain = trial.variation.strain if trial.variation else None
    if strain == "tied":
        return Outcome.of(findings or ties.findings(trial), "the slope along the ties")

    doubts, passes = [], {}
    shapes = {}
    for name, result in example.differentiable.items():
        if is_measurable(result):
            shapes[name] = tuple(result.shape)
        elif result.is_nested or result.numel():
            doubts.append(f"`{name}` is {describe(result)}, of which no difference can be taken")
    dtypes = [t.dtype for t in (*trial.sample.tensors.values(), *example.results.values())]
    del example

    for name, tensor in inputs.items():
        if not shapes or tensor.numel() == 0:
            continue
        if not is_movable(tensor):
            doubts.append(f"`{name}` is not a dense tensor of 16 bits or more")
            continue
        derivative = Derivative(trial, name, shapes, precision.coarsest(dtypes))
        screened = screen(derivative.prober, shapes) if trial.variation else None
        if screened == "clean":
            passes[name] = "screened"
            findings += derivative.wrong_at_example() if strain == "degenerate" else ()
            continue
        if screened == "blind":
            doubts.append(f"`{name}`: noise hides the slope")
            continue
        verdict = derivative.decide()
        if isinstance(verdict, Mismatch):
            findings.append(mismatch_finding(derivative, verdict))
        elif isinstance(verdict, Undecided):
            doubts.append(f"`{name}`: {verdict.reason}")
        else:
            passes[name] = _sensitivity(verdict) + derivative.caveat
            findings += derivative.wrong_at_example()
    if not (findings or doubts or passes):
        return Outcome("skipped", "the inputs or the results are empty")
    return Outcome.of(findings, "; ".join(f"`{k}`: {v}" for k, v in passes.items()), doubts)


def _not_finite(trial: Trial, example: Run) -> Iterator[Finding]:
    """Backward on the example itself, which the probes only come near."""
    finite = all(precision.widened(r).isfinite().all() for r in example.differentiable.values()
                 if not r.is_nested and not r.is_meta)  # fmt: skip
    cotangents = cotangents_for(example, trial.dice("gradient"))
    gradients = example.backward(cotangents, list(trial.sample.differentiable))
    for name, gradient in gradients.items():
        if not finite or gradient is None or not is_movable(gradient):
            continue
        broken = ~gradient.isfinite()
        if broken.any():
            index = [int(i) for i in torch.nonzero(broken)[0]]
            value, at = (
                gradient[tuple(index)].item(),
                trial.sample.values[name][tuple(index)].item(),
            )
            yield Finding(
                code="nonfinite-gradient",
                severity="warning",
                message=f"the gradient of `{name}` is not finite, although the results are",
                subject=trial.subject.name,
                argument=name,
                location=trial.subject.backward_location,
                notes=(
                    ("first", f"{name}{index or ''} is {at:g}, and its gradient {value:g}"),
                    (
                        "hint",
                        "does forward guard a division or a masked row that backward does not?",
                    ),
                ),
            )


def _sensitivity(agreement: Agreement) -> str:
    if agreement.constant:
        return "no result depends on it, and its gradient is zero"
    kinds = {"scale": agreement.scale, "scattered": agreement.scattered, "edge": agreement.edge}
    seen = [
        f"{kind} {percent(error, up=True)}" for kind, error in kinds.items() if 0 < error < math.inf
    ]
    caveat = " (over long steps: forward moves in fine ones)" if agreement.stepped else ""
    return f"would have seen errors from {', '.join(seen)}{caveat}"
