"""What backward does to the tensors that it is given, and how it keeps them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from opvet import _torch_private
from opvet._checks import comparing
from opvet._checks.baseline import Answer, backward_answer
from opvet._checks.trial import Trial
from opvet._hooks.records import Call, Snapshot
from opvet._model.finding import Finding, Location, Severity
from opvet._subject.copies import is_plain
from opvet._subject.subject import BackwardRaised, Run

_COTANGENT = "the cotangent of "
_SAVED = "saved_tensors"
# Each costs a forward and a backward, and a model has hundreds.
_MOST_UPDATES = 12


def visible_tensors(run: Run, cotangents: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those that the caller can still see during backward."""
    tensors = {name: copy.tensor for name, copy in run.inputs.items()} | dict(run.results)
    return tensors | {_COTANGENT + name: cotangent for name, cotangent in cotangents.items()}


def versions(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return {k: _torch_private.version_of(t) for k, t in tensors.items() if not t.is_inference()}


def writes(
    trial: Trial, calls: Sequence[Call], visible: Snapshot, before: Mapping[str, int]
) -> Iterator[Finding]:
    """A write to a saved tensor that nobody else can see is left to `second_backward`."""
    for call in calls:
        for write in call.effects.writes:
            if not write.argument.startswith(_SAVED):
                yield _cotangent_finding(call.name, f"`{write.argument}`", call.location)
                return
    subject, after = trial.subject, versions(visible.tensors)
    for write in visible.finish({}).writes:
        name = write.argument
        if name.startswith(_COTANGENT):
            yield _cotangent_finding(subject.name, name, subject.backward_location)
            return
        writers = (
            call
            for call in calls
            if any(w.footprint.may_share_elements(write.footprint) for w in call.effects.writes)
        )
        writer = next(writers, None)
        # A buffer may be there to be updated, as a running scale is, and the version shows it.
        openly = not visible.tensors[name].requires_grad and before.get(name) != after.get(name)
        yield Finding(
            code="saved-tensor-mutation",
            severity="warning" if openly or name in trial.written else "error",
            message=f"backward overwrites `{name}`, which the caller still holds",
            subject=writer.name if writer else subject.name,
            argument=name if name in trial.sample.values else None,
            location=writer.location if writer else subject.backward_location,
            notes=(("hint", "allocate the gradient, instead of building it in a saved tensor"),),
        )
        return


def _cotangent_finding(subject: str, what: str, location: Location | None) -> Finding:
    return Finding(
        code="cotangent-mutation",
        severity="error",
        message=f"backward overwrites {what}, which other branches of the graph may share",
        subject=subject,
        location=location,
        notes=(("hint", "write to a new tensor: contiguous() returns the cotangent itself"),),
    )


def second_backward(trial: Trial) -> Iterator[Finding]:
    """With retain_graph, it gives the same gradients or refuses."""
    subject, baseline, wanted = trial.subject, trial.baseline, list(trial.sample.differentiable)

    def experiment() -> Answer:
        run = subject.run(trial.sample)
        with subject.random_state().restored_after():
            run.backward(baseline.cotangents(), wanted, retain_graph=True)
        return backward_answer(run, baseline.cotangents())

    finding = partial(
        Finding, code="second-backward", subject=subject.name, location=subject.backward_location
    )
    try:
        found = comparing.confirmed(baseline, experiment)
    except BackwardRaised as raised:
        # Autograd's version check and a deliberate refusal both raise one of these.
        if not isinstance(raised.error, RuntimeError | AssertionError):
            yield finding(
                severity="warning",
                message="a second backward through the same graph raises",
                notes=(("raised", str(raised)), ("hint", "does backward clear a part of ctx?")),
            )
        return
    if found:
        hint = "does backward overwrite a saved tensor, or consume something that ctx holds?"
        yield finding(
            severity="error",
            message=f"a second backward through the same graph changes {found.name}",
            argument=comparing.input_behind(trial, found.name),
            notes=(*comparing.evidence(found), ("hint", hint)),
        )


def unversioned(trial: Trial) -> Iterator[Finding]:
    """After an in-place update of an input or a result, backward raises or is still right."""
    subject, baseline = trial.subject, trial.baseline
    tensors = visible_tensors(trial.observation.run, {})
    distinct = {id(t): name for name, t in reversed(tensors.items()) if is_plain(t)}
    names = [name for name in tensors if name in distinct.values()][-_MOST_UPDATES:]
    others = comparing.other_values({n: tensors[n] for n in names}, trial.dice("unversioned"))

    def experiment(name: str) -> Answer:
        run = subject.run(trial.sample)
        # Some tensors cannot be written, such as an expanded one.
        with torch.no_grad(), contextlib.suppress(RuntimeError):
            visible_tensors(run, {})[name].copy_(others[name])
        try:
            return backward_answer(run, baseline.cotangents())
        except BackwardRaised:
            return {}

    for name in others:
        if found := comparing.confirmed(baseline, partial(experiment, name)):
            # An input that needs no gradient is often a table that nothing ever updates.
            severity: Severity = "error" if tensors[name].requires_grad else "warning"
            yield Finding(
                code="unversioned-tensor",
                severity=severity,
                message=f"an in-place update of `{name}` before backward silently changes "
                f"{found.name}",
                subject=subject.name,
                argument=name if name in trial.sample.values else None,
                location=subject.identity.location,
                notes=(
                    *comparing.evidence(found),
                    ("hint", "keep it with ctx.save_for_backward, not as an attribute or as .data"),
                ),
            )
            return
