"""One tensor that is passed for two arguments must act as two equal tensors do."""

import dataclasses
from typing import Any

from opvet._checks import comparing
from opvet._checks.baseline import Baseline
from opvet._checks.chance import depends_on_seed
from opvet._checks.trial import Outcome, Trial
from opvet._model.finding import Finding
from opvet._subject.subject import BackwardRaised


def run(trial: Trial, kept: str, replaced: str) -> Outcome:
    subject = trial.subject

    def apart(*args: Any, **kwargs: Any) -> Any:
        sample = subject.sample_of(args, kwargs)
        values = {**sample.values, kept: sample.values[kept].clone()}
        args_apart, kwargs_apart = dataclasses.replace(sample, values=values).arguments()
        return subject.identity.call(*args_apart, **kwargs_apart)

    baseline = Baseline(subject.calling(apart), trial.sample, trial.written, trial.dice("baseline"))
    try:
        found = comparing.confirmed(baseline, lambda: baseline.answer_of(subject.run(trial.sample)))
    except BackwardRaised as raised:
        # Where the tensor is also written, that is autograd's version check at work.
        findings = [] if trial.written else [comparing.failure(trial, raised)]
        return Outcome.of(findings, "", ["backward raises"])
    if not found or depends_on_seed(baseline, trial.seed):
        return Outcome("passed", "the same answer as for two equal tensors")
    finding = Finding(
        code="same-tensor-twice",
        severity="error",
        message=f"{found.name} changes when `{kept}` and `{replaced}` are one tensor",
        subject=subject.name,
        argument=replaced,
        location=comparing.place_of(trial, found.name),
        notes=(
            *comparing.evidence(found),
            (
                "hint",
                "finish reading before writing, or refuse an output that overlaps an input"
                if trial.written
                else "is there a shortcut for this case? Autograd adds the two gradients",
            ),
        ),
    )
    return Outcome.of([finding], "")
