"""Tells a fault of a sharded function from a case that its placements do not describe.

A function may need equal shards, a flag may change where its results lie, and the user may have
declared another convention for gradients than the function follows.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from opvet._checks.base import Outcome
from opvet._checks.ranks import audit
from opvet._core.case import Change
from opvet._core.executor import Answer, Raised
from opvet._core.key import Key
from opvet._gradcheck.derivative import Derivative, measurable_shapes
from opvet._gradcheck.survey import Agreement
from opvet._model.finding import Finding
from opvet._model.prose import listed
from opvet._numerics.structure import is_index, is_movable
from opvet._ranks import control, placements
from opvet._ranks.call import Call
from opvet._ranks.placements import PARTIAL, REPLICATE, Place, Placement
from opvet._ranks.trial import RankTrial

_T = TypeVar("_T")
_Placements = Mapping[Key, Placement]
# Each costs a measurement of a gradient, or a forward.
_MOST_ALTERNATIVES = 12
_CODES = ("gradient-mismatch", "missing-gradient", "replica-mismatch", "reference-mismatch")
_OTHERWISE_PLACED = "with this setting it has other placements"


@dataclass(frozen=True)
class Excuse:
    reason: str
    findings: tuple[Finding, ...] = ()


def _once(compute: Callable[[RankTrial], _T]) -> Callable[[RankTrial], _T]:
    @functools.wraps(compute)
    def cached(trial: RankTrial) -> Any:
        if compute.__name__ not in vars(trial):
            vars(trial)[compute.__name__] = compute(trial)
        return vars(trial)[compute.__name__]

    return cached


@_once
def excuse(trial: RankTrial) -> Excuse | None:
    """Why no check is to judge this variation."""
    if trial.step is None or not audit(trial).calls:
        return None
    if _has_other_settings(trial) and _forward_is_wrong(trial) and _result_placements(trial):
        return Excuse(_OTHERWISE_PLACED)
    if not (unequal := _unequal_shares(trial)) or not _forward_is_wrong(trial):
        return None
    finding = trial.finding(
        "uneven-shards",
        "warning",
        f"the results are silently wrong when the ranks cannot share {unequal} equally",
        hint="if it needs equal shards, have the caller assert that; else exchange the sizes, and "
        "do not compute an offset or a count from this rank's own",
    )
    is_plain = all(step.change & Change.SIZE and not step.doubt for step in trial.case.steps)
    return Excuse("it needs equal shards", (finding,) if is_plain else ())


def with_other_placements(trial: RankTrial, outcome: Outcome) -> Outcome:
    """With a hint on each finding that other placements would settle."""
    findings = []
    for finding in outcome.findings:
        other = _settling(trial, finding) if finding.code in _CODES else None
        if other and _has_other_settings(trial):
            return Outcome("skipped", _OTHERWISE_PLACED)
        notes = [*finding.notes]
        if other:
            at = next((i for i, (label, _) in enumerate(notes) if label == "hint"), len(notes))
            notes.insert(at, ("hint", f"it would be right with {_spelt(other)}"))
        location = finding.location
        if finding.code.endswith("gradient") or finding.code.startswith("gradient"):
            backwards = [call.backward_location for call in audit(trial).calls]
            location = (len(backwards) == 1 and backwards[0]) or location
        findings.append(dataclasses.replace(finding, notes=tuple(notes), location=location))
    return dataclasses.replace(outcome, findings=tuple(findings))


@_once
def obstacle_to_one_rank(example: RankTrial) -> str | None:
    """Why the same function on one rank is no reference."""
    if all(len(call.cases) == 1 for call in audit(example).calls):
        return "there is only one rank"
    if (theirs := _results_of(example, example.on_one_rank)) is None:
        return "on one rank it raises"
    ours = example.observation.run.returned
    if [t.shape for t in ours.values()] != [t.shape for t in theirs.values()]:
        return "on one rank its results have other shapes"
    return None


@_once
def one_rank_agrees(example: RankTrial) -> bool:
    return not obstacle_to_one_rank(example) and not _differs(example, example.on_one_rank)


def _has_other_settings(trial: RankTrial) -> bool:
    steps = (step for step in trial.case.steps if step.kind != control.KIND)
    return any(step.change & (Change.SETTING | Change.MODE) for step in steps)


def _truth(trial: RankTrial) -> Callable[..., Any] | None:
    if trial.reference is not None and not isinstance(trial.reference, torch.nn.Module):
        return trial.reference
    is_usable = one_rank_agrees if trial.step else lambda t: not obstacle_to_one_rank(t)
    return trial.on_one_rank if is_usable(trial.example) else None


def _results_of(trial: RankTrial, fn: Callable[..., Any]) -> Answer | None:
    """Under the trial's own keys, and in a wider dtype where `fn` takes that."""
    executor = trial.executor.calling(fn)
    run = executor.attempt(trial.domain.widened(trial.case, torch.float32, fixed_too=True))
    if (run := run or executor.attempt(trial.case)) is None:
        return None
    return dict(zip(trial.observation.run.returned, run.answer(()).values(), strict=False))


def _differs(trial: RankTrial, fn: Callable[..., Any]) -> bool:
    theirs, ours = _results_of(trial, fn) or {}, trial.observation.run.returned
    if any(tensor.shape != ours[key].shape for key, tensor in theirs.items()):
        return True
    return any(trial.comparator.disagreements(theirs)) and not trial.comparator.is_random


@_once
def _forward_is_wrong(trial: RankTrial) -> bool:
    if any(finding.code == "replica-mismatch" for finding in audit(trial).of_forward):
        return True
    return (truth := _truth(trial)) is not None and _differs(trial, truth)


def _unequal_shares(trial: RankTrial) -> str | None:
    """A dimension that the example shares equally, and that the function may need to be.

    Widths and vocabularies are chosen to divide. The number of rows is seldom the caller's choice,
    so there a reference is believed, unless an index counts across the shards.
    """
    calls = audit(trial).calls
    usual = {axis for call in audit(trial.example).calls for axis in call.uneven}
    uneven = [axis for call in calls for axis in call.uneven]
    new = [axis for axis in uneven if axis not in usual]
    cut = {key for key, _ in uneven}
    is_indexed = any(is_index(t) and key not in cut for key, t in trial.case.tensors.items())
    for key, dim in new:
        if dim or is_indexed or trial.reference is None:
            return f"dimension {dim} of {key.quoted}"
    return None if new else _undivided(trial, calls[0])


def _undivided(trial: RankTrial, call: Call) -> str | None:
    """One that the function cuts by itself, and whose remainder it drops."""
    before, usual = trial.example.case.tensors, audit(trial.example).calls[0].mesh
    axes = [
        f"dimension {dim} of {key.quoted}"
        for key, tensor in trial.case.tensors.items()
        for dim, sizes in enumerate(zip(before.get(key, tensor).shape, tensor.shape, strict=False))
        if any(
            not sizes[0] % old and sizes[1] % new for old, new in zip(usual, call.mesh, strict=True)
        )
    ]
    theirs = _results_of(trial, truth) if axes and (truth := _truth(trial)) else None
    ours = trial.observation.run.returned
    return axes[0] if any(t.shape != ours[k].shape for k, t in (theirs or {}).items()) else None


def _settling(trial: RankTrial, finding: Finding) -> _Placements | None:
    if finding.argument is None:
        return _result_placements(trial)
    known = vars(trial).setdefault("settling", {})
    if finding.argument not in known:
        keys = [key for key in trial.case.differentiable if str(key) == finding.argument]
        is_right = functools.partial(_gradients_are_right, keys or [*trial.case.differentiable])
        alternatives = _of_gradients(audit(trial).calls, finding.argument)
        known[finding.argument] = _first_under_which(is_right, trial, alternatives)
    found: _Placements | None = known[finding.argument]
    return found


@_once
def _result_placements(trial: RankTrial) -> _Placements | None:
    truth = _truth(trial)

    def is_right(other: RankTrial) -> bool:
        return not audit(other).of_forward and not (truth and _differs(other, truth))

    # With nothing to compare with, any placement but Replicate would pass.
    is_telling = truth is not None or _has_other_settings(trial)
    is_open = is_telling and _forward_is_wrong(trial)
    return _first_under_which(is_right, trial, _of_results(audit(trial).calls)) if is_open else None


def _first_under_which(
    holds: Callable[[RankTrial], bool], trial: RankTrial, alternatives: Iterator[_Placements]
) -> _Placements | None:
    distinct = {tuple(one.items()): one for one in alternatives if one}
    for other in itertools.islice(distinct.values(), _MOST_ALTERNATIVES):
        with control.changed(placements=other):
            try:
                if holds(dataclasses.replace(trial)):
                    return other
            except Raised:
                continue
    return None


def _gradients_are_right(keys: list[Key], trial: RankTrial) -> bool:
    found, names = audit(trial), set(map(str, keys))
    if found.stuck or found.of_forward or not measurable_shapes(trial):
        return False
    if any(f.argument in names or f.argument is None for f in found.of_backward):
        return False
    derivatives = (Derivative(trial, key) for key in keys if is_movable(trial.case.tensors[key]))
    return all(
        one.screen().status != "suspicious" and isinstance(one.decide(), Agreement)
        for one in derivatives
    )


def _of_gradients(calls: list[Call], argument: str) -> Iterator[_Placements]:
    """The gradient of a replicated value is either whole on each rank, or a term of the whole."""
    for call in calls:
        dims = range(len(call.mesh))
        for chosen in [*([dim] for dim in dims), *([list(dims)] if len(dims) > 1 else [])]:
            inputs = [key for key in call.inputs if str(key) == argument] or call.inputs
            ins = _flipped(call, {key: key.gradient for key in inputs}, chosen)
            outs = _flipped(
                call, {k: k.cotangent for k in call.shapes if k.role == "result"}, chosen
            )
            yield from (ins, outs, ins | outs)
            yield from ({key: placement} for key, placement in outs.items())


def _flipped(call: Call, gradients: Mapping[Key, Key], dims: list[int]) -> dict[Key, Placement]:
    found = {}
    for value, key in gradients.items():
        placement = list(call.placed[key])
        for dim in (dim for dim in dims if call.placed[value][dim] == REPLICATE):
            placement[dim] = PARTIAL if placement[dim] == REPLICATE else REPLICATE
        if tuple(placement) != call.placed[key]:
            found[key] = tuple(placement)
    return found


def _of_results(calls: list[Call]) -> Iterator[_Placements]:
    for call in calls:
        for key in (key for key in call.shapes if key.role == "result"):
            shards = [Place("shard", dim) for dim in range(max(map(len, call.shapes[key])))]
            placed = call.placed[key]
            for dim in range(len(placed)):
                for place in (REPLICATE, PARTIAL, *shards, Place("avg")):
                    if place != placed[dim]:
                        yield {key: (*placed[:dim], place, *placed[dim + 1 :])}


def _spelt(other: _Placements) -> str:
    def one(key: Key, placement: Placement) -> str:
        option = {"gradient": "in_grad", "cotangent": "out_grad"}.get(key.role, "out")
        name = key.path[0] if key.role == "cotangent" else key.input
        return f"{placements.spelt(placement)} for `{name}` in {option}_placements"

    return listed(one(*pair) for pair in other.items())
