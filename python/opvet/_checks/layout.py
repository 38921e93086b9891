"""Is the answer the same for any strides and offset of inputs and cotangents?"""

from torch import Tensor

from opvet._checks import comparing
from opvet._checks.baseline import Answer, Baseline, Disagreement
from opvet._checks.chance import depends_on_seed
from opvet._checks.trial import Outcome, Trial
from opvet._model.finding import Finding
from opvet._subject.copies import as_like
from opvet._subject.subject import BackwardRaised
from opvet._vary.strides import dense
from opvet._vary.variation import Variation


def run(trial: Trial) -> Outcome:
    variation, example = trial.variation, trial.origin
    if variation is None or example is None:
        return Outcome("skipped", "no variation of layout was tried")
    baseline = example.baseline if variation.same_values else _dense(trial, example, variation)
    lay = variation.lay_cotangent
    if lay and baseline.backward_error:
        return Outcome("skipped", "backward raises")

    def experiment() -> Answer:
        cotangents = {k: lay(v) if lay else v for k, v in baseline.cotangents().items()}
        return baseline.answer_of(trial.subject.run(trial.sample), cotangents)

    try:
        found = comparing.confirmed(baseline, experiment)
    except BackwardRaised as raised:
        return Outcome.of([comparing.failure(trial, raised)], "", ["backward raises"])
    if found and not lay and depends_on_seed(baseline, trial.seed):
        return Outcome("skipped", "a random operator may draw its numbers in memory order")
    return Outcome.of([_finding(trial, example, found)] if found else [], "the same answer")


def _dense(trial: Trial, example: Trial, variation: Variation) -> Baseline:
    """Expanding changes the values, so the same ones are laid out densely to compare with."""

    def adjust(name: str, cotangent: Tensor) -> Tensor:
        laid = variation.lay_cotangent(cotangent) if variation.lay_cotangent else cotangent
        return cotangent if laid is cotangent else dense(laid)

    varied = _varied(trial, example)
    sample = trial.sample.replace({name: as_like(t, dense(t)) for name, t in varied.items()})
    return Baseline(trial.subject, sample, example.written, trial.dice("baseline"), adjust)


def _varied(trial: Trial, example: Trial) -> dict[str, Tensor]:
    originals = example.sample.values
    return {k: tensor for k, tensor in trial.sample.tensors.items() if tensor is not originals[k]}


def _finding(trial: Trial, example: Trial, found: Disagreement) -> Finding:
    varied = _varied(trial, example)
    names = " and ".join(f"`{name}`" for name in varied) or "the cotangent"
    retyped = any(t.dtype != example.sample.values[name].dtype for name, t in varied.items())
    if retyped:
        hint = "does the kernel read indices of one width only? Convert them, or refuse the others"
    elif any(tensor.is_conj() for tensor in varied.values()):
        hint = "a kernel that reads raw memory needs resolve_conj() first"
    elif not varied:
        hint = "autograd hands backward any layout: call contiguous() on the cotangent"
    elif found.name.endswith("(written)"):
        hint = "does the write go to a copy, as contiguous() and reshape() may make?"
    elif comparing.input_behind(trial, found.name):
        hint = "forward copes and backward does not: is the tensor saved before it is made dense?"
    else:
        hint = "pass the strides to the kernel, call contiguous() first, or refuse the layout"
    return Finding(
        code="layout-mismatch",
        severity="error",
        message=f"{found.name} depends on the {'dtype' if retyped else 'layout'} of {names}",
        subject=trial.subject.name,
        argument=next(iter(varied)) if len(varied) == 1 else None,
        location=comparing.place_of(trial, found.name),
        notes=(*comparing.evidence(found), ("hint", hint)),
    )
