"""Is the answer the same when calls repeat, interleave, or follow an in-place update?"""

import contextlib
import dataclasses
from collections.abc import Iterator
from functools import partial

from opvet._checks import comparing
from opvet._checks.baseline import (
    Answer,
    Disagreement,
    backward_answer,
    cotangents_for,
    forward_answer,
)
from opvet._checks.state import caches, randomness
from opvet._checks.trial import Outcome, Trial
from opvet._hooks import tree
from opvet._hooks.records import Snapshot
from opvet._model.finding import Finding
from opvet._numerics.nearby import is_movable
from opvet._subject.differentiable import with_values
from opvet._subject.sample import Sample
from opvet._subject.subject import BackwardRaised, ForwardRaised, Raised, Run

# The kinds of variation that can switch on a cache or a random mask.
_OTHER_BRANCHES = ("flags", "defaults", "scalars")


def run(trial: Trial) -> Outcome:
    if finding := _unrepeatable(trial):
        return Outcome("inconclusive", "the same call gives different answers", (finding,))
    steps = [_interleaved(trial)]
    if trial.variation is None or trial.variation.name in _OTHER_BRANCHES:
        steps = [randomness.findings(trial), *steps, caches.findings(trial)]
    findings = list(_leaked_settings(trial))
    for step in steps:
        if all(finding.severity == "warning" for finding in findings):
            findings += step
    return Outcome.of(findings, "calls repeated, interleaved, and made after in-place updates")


def _leaked_settings(trial: Trial) -> Iterator[Finding]:
    for change in list(trial.subject.leaked_settings.values())[:1]:
        yield Finding(
            code="leaked-setting",
            severity="warning",
            message=f"{change}, and does not put it back",
            subject=trial.subject.name,
            location=trial.subject.identity.location,
            notes=(("hint", "use its context manager, or restore it in a finally block"),),
        )


def _unrepeatable(trial: Trial) -> Finding | None:
    """Only a warning: the operator may have a generator or a counter of its own."""
    subject, baseline = trial.subject, trial.baseline
    differs = partial(comparing.plain_difference, coarsest=baseline.coarsest)
    first = forward_answer(trial.observation.run, baseline.written)
    again = _cloned(_answer(trial, subject.run(trial.sample)))
    found, cause = (
        differs(again, baseline.answer) or differs(baseline.answer, first),
        "the same call",
    )
    if found and comparing.input_behind(trial, found.name) and _accumulates(trial, found, again):
        hint = "it grows by the same amount each time: is an accumulator never zeroed?"
        return _shared(trial, found, f"{found.name} carries over from one call to the next", hint)
    if not found and (example := trial.origin):
        before = example.baseline
        after = forward_answer(example.subject.run(example.sample), before.written)
        found = comparing.plain_difference(after, before.answer, before.coarsest)
        cause = "the example, after this call,"
    if not found:
        return None
    hint = "look for a buffer, a cache or a counter that outlives a call; ignore this code if the "
    return Finding(
        code="unrepeatable-result",
        severity="warning",
        message=f"{cause} gives another answer from the same random state",
        subject=subject.name,
        location=comparing.place_of(trial, found.name),
        notes=(*comparing.evidence(found), ("hint", hint + "operator is meant to keep state")),
    )


def _accumulates(trial: Trial, found: Disagreement, answer: Answer) -> bool:
    name = found.name
    later = [_cloned(_answer(trial, trial.subject.run(trial.sample))) for _ in range(2)]
    if any(name not in other or not is_movable(other[name]) for other in later):
        return False
    a, b, c = (other[name] for other in (answer, *later))
    steady = not comparing.plain_difference({name: c - b}, {name: b - a}, trial.baseline.coarsest)
    return steady and bool((b - a).any())


def _interleaved(trial: Trial) -> Iterator[Finding]:
    """Another call comes between a forward and its backward, as when a model shares a layer."""
    baseline, partner = trial.baseline, _partner(trial)
    try:
        if finding := _overwritten(trial, partner):
            yield finding
            return
        if baseline.backward_error or not baseline.cotangents():
            return
        for nested in (False, True) if trial.variation is None else (False,):
            if found := comparing.confirmed(baseline, partial(_around, trial, partner, nested)):
                message = f"{found.name} changes when another call comes before its backward"
                hint = (
                    "keep what backward needs on ctx, not in a global, a class or a shared buffer"
                )
                yield _shared(trial, found, message, hint)
                return
    except BackwardRaised as raised:
        finding = comparing.failure(trial, raised)
        message = "backward raises when another call has come after its forward"
        # A loud failure does no silent harm, and a module may update its state on purpose.
        yield dataclasses.replace(finding, code="shared-state", severity="warning", message=message)
    except ForwardRaised:
        return


def _partner(trial: Trial) -> Sample:
    """Other arguments. On a variation the example is, and it differs in a size or a setting."""
    if trial.origin is not None:
        return trial.origin.sample
    arguments = {
        name: tensor
        for name, tensor in trial.sample.tensors.items()
        if name not in trial.subject.module_tensors
    }
    partner = with_values(trial.sample, comparing.other_values(arguments, trial.dice("state")))
    try:
        trial.subject.run(partner)
    except ForwardRaised:
        return trial.sample  # It still draws other random numbers.
    return partner


def _around(trial: Trial, partner: Sample, nested: bool) -> Answer:
    subject = trial.subject
    ours = subject.run(trial.sample)
    with subject.random_state().restored_after():
        theirs = subject.run(partner, random=subject.random_state(trial.seed + 1), after=ours)
        if nested:
            _pull_back(trial, theirs)
    if all(partner.values[n] is trial.sample.values[n] for n in subject.module_tensors):
        ours = dataclasses.replace(ours, state=theirs.state)
    return backward_answer(ours, trial.baseline.cotangents())


def _overwritten(trial: Trial, partner: Sample) -> Finding | None:
    """Results and gradients that were handed out stay as they are."""
    subject = trial.subject
    ours = subject.run(trial.sample)
    answer = _answer(trial, ours)
    gradients = {name: t for name, t in answer.items() if comparing.input_behind(trial, name)}
    snapshot = Snapshot(tree.tensors_in(ours.output, "result") | gradients)
    _pull_back(trial, subject.run(partner, random=subject.random_state(trial.seed + 1), after=ours))
    for write in snapshot.finish({}).writes:
        return Finding(
            code="reused-result",
            severity="error",
            message=f"a later call overwrites {write.argument}",
            subject=subject.name,
            location=comparing.place_of(trial, write.argument),
            notes=(("hint", "allocate it afresh, or return a clone of the buffer"),),
        )
    return None


def _pull_back(trial: Trial, run: Run) -> None:
    with contextlib.suppress(BackwardRaised):
        backward_answer(run, cotangents_for(run, trial.dice("state", "partner")))


def _answer(trial: Trial, run: Run) -> Answer:
    try:
        return trial.baseline.answer_of(run)
    except Raised:
        return forward_answer(run, trial.baseline.written)


def _cloned(answer: Answer) -> Answer:
    return {name: tensor.detach().clone() for name, tensor in answer.items()}


def _shared(trial: Trial, found: Disagreement, message: str, hint: str) -> Finding:
    return Finding(
        code="shared-state",
        severity="error",
        message=message,
        subject=trial.subject.name,
        argument=comparing.input_behind(trial, found.name),
        location=trial.subject.identity.location,
        notes=(*comparing.evidence(found), ("hint", hint)),
    )
