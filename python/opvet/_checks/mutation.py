"""Is every write declared, and every declared write real?"""

import contextlib
from collections.abc import Iterator

import torch

from opvet import _native
from opvet._checks.trial import Outcome, Trial, counted, with_note
from opvet._hooks.records import Call, Footprint, Write
from opvet._hooks.violations import schema_note, write_finding
from opvet._model.finding import Finding
from opvet._numerics.nearby import nearby
from opvet._subject.copies import is_plain
from opvet._subject.differentiable import with_values
from opvet._subject.observation import Observation, observe
from opvet._subject.subject import ForwardRaised
from opvet._vary import flags
from opvet._vary.variation import Origin

# Under these kinds of variation, the arguments ask for the same work as in the example.
_NO_REASON_TO_WRITE = ("grads", "layouts", "dtypes")


def run(trial: Trial) -> Outcome:
    seen = trial.observation
    *inner, whole = seen.calls
    findings = list(_undeclared(trial))
    if not findings:
        findings += _newly_written(trial, trial.origin) if trial.origin else _never_written(trial)
    written = [w.argument for w in whole.effects.writes if w.change in ("values", "metadata")]
    covered = f"{counted(len(seen.run.inputs), 'tensor')} compared bit for bit"
    if written:
        covered += f"; written as declared: {', '.join(written)}"
    if held := sum(not call.builtin for call in inner):
        covered += f"; {counted(held, 'call')} held to a contract"
    return Outcome.of(findings, covered, seen.blind_spots)


def _undeclared(trial: Trial) -> Iterator[Finding]:
    """Each write is blamed on the innermost call that hides it."""
    seen = trial.observation
    blamed: list[Footprint] = []
    for call in seen.calls:
        for write in call.effects.writes:
            if write.declared or call.kind == "backward":
                continue
            name = write.argument if call.kind == "callable" else seen.input_at(write.footprint)
            # What PyTorch does to its own temporaries is not the user's to fix.
            if call.builtin and name is None:
                continue
            if not any(
                write.footprint.may_share_elements(other) or write.footprint.same_view(other)
                for other in blamed
            ):
                finding = write_finding(call, write)
                evidence = name and _first_change(trial, name)
                yield with_note(finding, "first", evidence) if evidence else finding
            blamed.append(write.footprint)


def _first_change(trial: Trial, name: str) -> str | None:
    before, after = trial.sample.values[name], trial.observation.run.inputs[name].tensor
    if (
        not is_plain(before)
        or after.untyped_storage().nbytes() != before.untyped_storage().nbytes()
    ):
        return None
    if (before.shape, before.stride(), before.dtype) != (after.shape, after.stride(), after.dtype):
        return (
            f"{name} had sizes {list(before.shape)} and strides {list(before.stride())}, "
            f"and has {list(after.shape)} and {list(after.stride())}"
        )
    offset = _native.load().first_difference(before, after)
    if offset is None:
        return None
    index = tuple(int(i) for i in torch.unravel_index(torch.tensor(offset), before.shape))
    element = f"{name}{list(index) or ''}"
    return f"{element} was {before[index].item()!r}, and is {after[index].item()!r}"


def _newly_written(trial: Trial, example: Trial) -> Iterator[Finding]:
    """A plain function declares nothing, so its caller expects what the example did."""
    if trial.variation is None or trial.variation.name not in _NO_REASON_TO_WRITE:
        return
    expected = {write.argument for write in example.observation.calls[-1].effects.writes}
    for name in trial.written:
        if name not in expected:
            yield Finding(
                code="undeclared-mutation",
                severity="warning",
                message=f"`{name}` is written, which it is not in the example",
                subject=trial.subject.name,
                argument=name,
                location=trial.subject.identity.location,
                notes=(("hint", "contiguous(), reshape() and to() copy only when they have to"),),
            )


def _never_written(trial: Trial) -> Iterator[Finding]:
    """A write can leave the same bytes or hang on a flag, so other arguments are tried too."""
    idle = _idle(trial.observation)
    if not idle:
        return
    changed = nearby(trial.sample.tensors, trial.dice("mutation"))
    others = [with_values(trial.sample, changed)]
    origin = Origin(trial.subject, trial.sample, {}, (), trial.fixed, trial.seed)
    others += [variation.make() for variation in flags.of_arguments(origin)]
    for sample in others:
        with contextlib.suppress(ForwardRaised):
            again = _idle(observe(trial.subject, sample))
            idle = {key: found for key, found in idle.items() if key in again}
    for call, write in idle.values():
        yield Finding(
            code="overdeclared-mutation",
            severity="warning",
            message=f"`{write.argument}` is declared as written, but no call changed it",
            subject=call.name,
            argument=write.argument,
            location=call.location,
            notes=(
                *schema_note(call),
                ("hint", "if other arguments do write it, ignore this code"),
            ),
        )


def _idle(seen: Observation) -> dict[tuple[str, str], tuple[Call, Write]]:
    """The declared writes, by call and argument, that changed nothing in any call."""
    idle, used = {}, set()
    for call in seen.calls[:-1]:
        for write in call.effects.writes:
            # A list is declared as a whole.
            key = (call.name, write.argument.partition("[")[0])
            # A footprint shares nothing with itself exactly when it is empty.
            has_elements = write.footprint.shares_storage(write.footprint)
            if write.declared and write.change == "none" and has_elements and not call.builtin:
                idle[key] = (call, write)
            else:
                used.add(key)
    return {key: found for key, found in idle.items() if key not in used}
