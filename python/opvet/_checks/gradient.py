"""Is backward the derivative of forward?"""

import math
from collections.abc import Iterator

import torch

from opvet._checks.base import NUMERIC, OTHER_BRANCHES, Check, Outcome
from opvet._compare.trial import Trial
from opvet._core.autograd_graph import leaves_behind
from opvet._core.case import Change, Step, describe
from opvet._core.key import Key
from opvet._gradcheck import joint, ties
from opvet._gradcheck.confirmation import Mismatch
from opvet._gradcheck.derivative import Derivative, measurable_shapes
from opvet._gradcheck.explanation import mismatch_finding, pointwise_finding
from opvet._gradcheck.quantised import QuantisedGradient, Trend
from opvet._gradcheck.survey import Agreement, Screening, Undecided, Verdict
from opvet._model.finding import Finding
from opvet._model.prose import counted, percent
from opvet._numerics.formats import Format
from opvet._numerics.structure import all_finite, is_movable

# From this much work, a screen for each input takes more than a tenth of a second.
_COSTLY = 1000
# Of many inputs, no more than this many wrong ones are traced. They most often share a cause.
_MOST_WRONG = 3


class GradientCheck(Check):
    name = "gradient"
    wanted = OTHER_BRANCHES | Change.UNFROZEN | Change.BROADCAST
    wanted |= Change.HUGE | Change.VALUES | Change.MAGNITUDE | Change.TIES
    masks = NUMERIC | {"backward"}

    def wants(self, trial: Trial, step: Step) -> bool:
        # A random operator may draw in memory order, so its layouts cannot be compared.
        if step.change & Change.EVERY_LAYOUT:
            return trial.executor.draws_random_numbers(trial.case)
        return super().wants(trial, step)

    def run(self, trial: Trial) -> Outcome:
        doubts = [] if trial.step else list(_not_covered(trial))
        if not trial.case.differentiable or not trial.observation.run.differentiable:
            side = "result" if trial.case.differentiable else "input"
            return (
                Outcome.of([], "", doubts)
                if doubts
                else Outcome("skipped", f"no {side} requires grad")
            )
        if raised := trial.comparator.backward_error:
            return Outcome.of([trial.backward_failure(raised)], "", ["backward raises"])
        findings = list(_not_finite(trial))
        if trial.changes(Change.HUGE) and trial.reference and not findings:
            return Outcome("skipped", "the reference sees as much, at a part of the cost")
        if trial.has_doubtful_values and trial.quantisation(thorough=False):
            return Outcome("skipped", "a quantiser is made for a range of values", tuple(findings))
        if trial.changes(Change.TIES):
            return Outcome.of(findings or ties.findings(trial), "the slope along the ties")
        return _measure(trial, findings, doubts)


def _measure(trial: Trial, findings: list[Finding], doubts: list[str]) -> Outcome:
    shapes, passes, scales = measurable_shapes(trial), [], []
    for key, result in trial.observation.run.differentiable.items():
        if key not in shapes and (result.is_nested or result.numel()):
            doubts.append(f"`{key}` is {describe(result)}, of which no difference can be taken")
    coarse = trial.quantisation(thorough=False) if shapes else None
    keys = [key for key, tensor in trial.case.differentiable.items() if shapes and tensor.numel()]
    movable = [key for key in keys if is_movable(trial.case.leaves[key])]
    doubts += [f"`{k}` is not a dense tensor of 16 bits or more" for k in keys if k not in movable]
    together: list[Key] = []
    wrong = 0
    for key, shared in dict.fromkeys(movable).items() if coarse else _screenings(trial, movable):
        if wrong == _MOST_WRONG and len(movable) > joint.MANY:
            doubts.append("the other inputs are not measured until these are fixed")
            break
        if shared and shared.status == "blind":
            doubts.append(f"`{key}`: noise hides the slope")
            continue
        if shared:
            together.append(key)
            continue
        derivative = Derivative(trial, key)
        verdict = _verdict(derivative, coarse)
        if isinstance(verdict, Mismatch):
            findings.append(mismatch_finding(derivative, verdict))
            wrong += 1
        elif isinstance(verdict, Finding):
            findings.append(verdict)
            wrong += 1
        elif isinstance(verdict, Trend):
            scales.append(verdict.scale)
            passes.append(f"`{key}`: {verdict}")
        elif isinstance(verdict, Undecided):
            doubts.append(f"`{key}`: {verdict.reason}")
        else:
            scales += [verdict.scale] if verdict.scale else []
            surveyed = isinstance(verdict, Agreement) and _sensitivity(verdict)
            passes.append(f"`{key}`: {surveyed or 'screened'}{derivative.caveat}")
            has_zeros = trial.step and trial.step.stress == "degenerate"
            if found := (surveyed or has_zeros) and derivative.pointwise_mismatch():
                findings.append(pointwise_finding(derivative, found))
    if together:
        passes.append(f"{counted(len(together), 'input')} screened in groups")
    if not (findings or doubts or passes):
        return Outcome("skipped", "the inputs or the results are empty")
    return Outcome.of(findings, "; ".join(passes), doubts, resolution=max(scales, default=None))


def _verdict(
    derivative: Derivative, coarse: Format | None
) -> Verdict | Screening | Trend | Finding:
    """`coarse` is the format of a quantised forward. Backward's is measured only on suspicion."""
    trial = derivative.trial
    if not coarse and trial.step:
        screening = derivative.screen()
        if screening.status != "suspicious":
            return screening if screening.status == "clean" else Undecided("noise hides the slope")
        coarse = trial.quantisation(thorough=True)
    exact = None
    if not coarse:
        exact = derivative.decide()
        if isinstance(exact, Agreement) or not (coarse := trial.quantisation(thorough=True)):
            return exact
    on_average = QuantisedGradient(derivative, coarse).decide(thorough=not trial.step)
    if isinstance(on_average, Trend):
        return on_average
    if not isinstance(exact := exact or derivative.decide(), Agreement):
        return on_average
    # Over long steps `ceil` and a row of poles look like rounding. Their exact derivative is right.
    is_exact = isinstance(on_average, Undecided) or exact.scattered < coarse.noise
    return exact if is_exact else on_average


def _screenings(trial: Trial, keys: list[Key]) -> Iterator[tuple[Key, Screening | None]]:
    """Each input with the screening that it shares with others, if it needs none of its own."""
    if len(keys) > joint.MANY and trial.step is None:
        # A loop over the inputs goes wrong at its ends, so those two get the whole survey.
        yield from ((key, None) for key in (keys[0], keys[-1]))
        yield from joint.screenings(trial, keys[1:-1], gross=False)
    elif len(keys) > joint.MANY or _is_secondary(trial):
        # Each input has had a finer screen on the simpler cases that this one is made of.
        yield from joint.screenings(trial, keys, gross=True)
    else:
        yield from ((key, None) for key in keys)


def _is_secondary(trial: Trial) -> bool:
    """Whether a fault that first shows here is likely to be gross, or the case is costly."""
    if trial.step is None or trial.step.stress == "degenerate":
        return False
    costly = trial.work * len(trial.case.differentiable) > _COSTLY
    by_values = trial.changes(Change.VALUES | Change.MAGNITUDE | Change.HUGE)
    return costly or by_values or trial.is_combined or trial.is_shortened


def _not_covered(trial: Trial) -> Iterator[str]:
    """The tensors that require grad, and whose gradient cannot be measured."""
    for key in trial.subject.unlinked:
        yield f"`{key}` is not covered: it requires grad, and autograd links no result to it"
    run = trial.observation.run
    ours = {id(copy.leaf) for copy in run.inputs.values()}
    others = {id(t): t for t in leaves_behind(run.differentiable.values()) if id(t) not in ours}
    # One that forward makes for itself is another in the next call.
    again = leaves_behind(trial.run().differentiable.values()) if others else []
    for tensor in (leaf for leaf in again if id(leaf) in others):
        yield (
            f"a {describe(tensor)} that requires grad is not covered, since it is held where opvet "
            "cannot replace it: pass it as an argument"
        )


def _not_finite(trial: Trial) -> Iterator[Finding]:
    """Backward on the case itself, which the probes only come near."""
    results = trial.observation.run.differentiable.values()
    if not all(all_finite(r) for r in results if is_movable(r)):
        return
    for key, tensor in trial.case.differentiable.items():
        gradient = trial.comparator.answer.get(key.gradient)
        if gradient is None or not is_movable(gradient) or all_finite(gradient):
            continue
        index = [int(i) for i in torch.nonzero(~gradient.isfinite())[0]]
        value, at = gradient[tuple(index)].item(), tensor[tuple(index)].item()
        yield trial.finding(
            "nonfinite-gradient",
            "warning",
            f"the gradient of `{key}` is not finite, although the results are",
            argument=key,
            at=key.gradient,
            first=f"{key}{index or ''} is {at:g}, and its gradient {value:g}",
            hint="does forward guard a division or a masked row that backward does not?",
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
