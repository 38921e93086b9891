"""Does backward keep autograd's contract, for any set of frozen inputs and unused results?"""

from collections.abc import Iterator

import torch

from opvet._checks import comparing
from opvet._checks.backward import links, returns, saved
from opvet._checks.baseline import (
    Answer,
    Baseline,
    Disagreement,
    backward_answer,
    forward_answer,
    gradient_key,
)
from opvet._checks.chance import depends_on_seed
from opvet._checks.trial import Outcome, Trial, counted
from opvet._graph.waste import note_on_waste
from opvet._hooks.recording import recording
from opvet._hooks.records import Snapshot
from opvet._model.finding import Finding
from opvet._subject.subject import BackwardRaised

# The kinds of variation that can change what forward keeps for backward.
_OTHER_BRANCHES = ("flags", "defaults", "grads", "scalars")


def run(trial: Trial) -> Outcome:
    variation, example = trial.variation, trial.origin
    try:
        if variation and example and variation.used is not None:
            findings = list(_with_unused_results(trial, example, variation.used))
            return Outcome.of(findings, "the same gradients")
        findings = []
        if variation and example and variation.same_values:
            findings += _with_frozen_inputs(trial, example)
        if not trial.sample.differentiable:
            return Outcome("skipped", "no input requires grad", tuple(findings))
        findings = findings or list(links.cut_results(trial))
        if not trial.observation.run.differentiable:
            return Outcome("skipped", "no result requires grad", tuple(findings))
        return _contract(trial, findings)
    except BackwardRaised as raised:
        return Outcome.of([comparing.failure(trial, raised)], "", ["backward raises"])


def _contract(trial: Trial, findings: list[Finding]) -> Outcome:
    cotangents = trial.baseline.cotangents()
    with recording() as seen:
        run = trial.subject.run(trial.sample)
        visible = Snapshot(saved.visible_tensors(run, cotangents))
        versions = saved.versions(visible.tensors)
        gradients = run.backward(cotangents, list(trial.sample.differentiable))
    calls = [call for call in seen.calls if call.kind == "backward" and not call.builtin]
    covered = f"{counted(len(calls), 'custom backward')} watched; nothing written"

    steps = [
        saved.writes(trial, calls, visible, versions),
        links.without_formula(trial, run, gradients),
        returns.missing(trial, calls, gradients),
        returns.malformed(calls),
    ]
    if trial.variation is None or trial.variation.name in _OTHER_BRANCHES:
        steps.append(saved.second_backward(trial))
        if links.has_custom_node(run):
            steps.append(saved.unversioned(trial))
            covered += "; what it keeps is under the version check"
    # After an error, what the later steps find is likely to be its consequence.
    for step in steps:
        if all(finding.severity == "warning" for finding in findings):
            findings += step
    if trial.variation is None and not findings:
        covered = "; ".join(filter(None, [covered, note_on_waste(trial.subject, trial.sample)]))
    return Outcome.of(findings, covered, seen.blind_spots)


def _with_frozen_inputs(trial: Trial, example: Trial) -> Iterator[Finding]:
    """Freezing one input changes neither the results nor the other gradients."""
    baseline, subject = example.baseline, trial.subject

    def experiment() -> Answer:
        run = subject.run(trial.sample)
        answer = forward_answer(run, baseline.written)
        # A result that only backward needs may be a placeholder when nothing requires grad.
        answer = {k: v for k, v in answer.items() if _same_shape(v, baseline.answer.get(k))}
        if not baseline.backward_error:
            given = baseline.cotangents().items()
            used = {k: v for k, v in given if _same_shape(v, run.differentiable.get(k))}
            answer |= backward_answer(run, used) or _zeros_for(trial)
        return answer

    found = comparing.confirmed(baseline, experiment)
    if not found:
        return
    if name := comparing.input_behind(trial, found.name):
        hint = (
            "is each entry of needs_input_grad, and each requires_grad, read for the right input?"
        )
        if experiment()[found.name].any() and depends_on_seed(baseline, trial.seed):
            return
        yield _changed_gradient(trial, name, found, experiment(), "another input is frozen", hint)
    elif not depends_on_seed(baseline, trial.seed):
        yield Finding(
            code="inference-mismatch",
            severity="warning",
            message=f"{found.name} depends on which inputs require grad",
            subject=subject.name,
            location=subject.identity.location,
            notes=(*comparing.evidence(found), ("hint", "compare the path that skips autograd")),
        )


def _with_unused_results(trial: Trial, example: Trial, used: tuple[str, ...]) -> Iterator[Finding]:
    """A result that is not used is one whose cotangent is zero."""
    if example.baseline.backward_error:
        return
    baseline = Baseline(
        trial.subject,
        trial.sample,
        example.written,
        trial.dice("baseline"),
        lambda name, cotangent: cotangent if name in used else torch.zeros_like(cotangent),
    )

    def experiment() -> Answer:
        cotangents = {k: v for k, v in baseline.cotangents().items() if k in used}
        return backward_answer(trial.subject.run(trial.sample), cotangents)

    found = comparing.confirmed(baseline, experiment)
    if found and (name := comparing.input_behind(trial, found.name)):
        hint = "with set_materialize_grads(False), each cotangent may be None on its own"
        yield _changed_gradient(trial, name, found, experiment(), "a result is not used", hint)


def _changed_gradient(
    trial: Trial, name: str, found: Disagreement, answer: Answer, when: str, hint: str
) -> Finding:
    lost = not answer[found.name].any()
    return Finding(
        code="missing-gradient" if lost else "gradient-mismatch",
        severity="error",
        message=f"the gradient of `{name}` {'is lost' if lost else 'changes'} when {when}",
        subject=trial.subject.name,
        argument=name,
        location=trial.subject.backward_location,
        notes=(*comparing.evidence(found), ("hint", hint)),
    )


def _zeros_for(trial: Trial) -> Answer:
    wanted = trial.sample.differentiable.items()
    return {gradient_key(name): torch.zeros_like(tensor) for name, tensor in wanted}


def _same_shape(a: torch.Tensor, b: torch.Tensor | None) -> bool:
    return b is not None and (a.is_nested or a.shape == b.shape)
