"""Do the fake kernel and the traced graph agree with the real kernel?

It is asked of each custom operator that forward or backward calls. The fake kernels are compared
on every variation, and the graphs, which cost far more, on the example.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from opvet._checks.compile import operator_calls
from opvet._checks.compile.fakes import Unchecked, fake_finding
from opvet._checks.compile.graph import GraphCheck
from opvet._checks.compile.operator_calls import OperatorCall
from opvet._checks.trial import Outcome, Trial, counted
from opvet._model.finding import Finding
from opvet._subject.copies import is_plain
from opvet._subject.subject import ForwardRaised, Subject


@dataclass
class _Known:
    """What earlier trials of one subject have shown."""

    operators: set[str] = field(default_factory=set)
    backward_seen: bool = False
    without_fake: set[str] = field(default_factory=set)
    agreed: set[Hashable] = field(default_factory=set)  # Signatures of calls.


_known: weakref.WeakKeyDictionary[Subject, _Known] = weakref.WeakKeyDictionary()


def run(trial: Trial) -> Outcome:
    known = _known.setdefault(trial.subject, _Known())
    known.operators |= operator_calls.custom_operators(trial.observation.calls)
    if not known.backward_seen and trial.observation.run.differentiable:
        known.operators |= operator_calls.custom_operators_with_backward(trial)
        known.backward_seen = True
    wanted = known.operators - known.without_fake
    try:
        calls = operator_calls.outermost_calls(trial, wanted) if wanted else []
    except ForwardRaised as raised:
        return Outcome("inconclusive", f"under a dispatch mode it raises {raised}")
    if not calls:
        if doubts := trial.observation.blind_spots:
            return Outcome("inconclusive", "; ".join(doubts))
        return Outcome("skipped", "it calls no custom operator that needs a fake kernel")

    findings: dict[str, Finding] = {}
    unchecked: dict[str, str] = {}
    for call in calls:
        signature = _signature(call)
        if call.name in findings or call.name in unchecked or signature in known.agreed:
            continue
        try:
            if finding := fake_finding(call):
                findings[call.name] = finding
            else:
                known.agreed.add(signature)
        except Unchecked as reason:
            unchecked[call.name] = str(reason)
    known.without_fake |= {name for name, f in findings.items() if f.code == "missing-fake"}
    compared = [c for c in calls if c.name not in unchecked and c.name not in known.without_fake]
    if not compared:
        reasons = [*unchecked.values(), *(f"{name} has no fake kernel" for name in findings)]
        return Outcome("skipped", "; ".join(reasons), tuple(findings.values()))

    covered = f"the fake kernels of {counted(len({c.name for c in compared}), 'operator')} compared"
    if trial.variation is None and not findings:
        covered += f"; {counted(_trace(trial, compared, findings, unchecked), 'graph')} traced"
    return Outcome("passed", covered, tuple(findings.values()), tuple(unchecked.values()))


def _trace(
    trial: Trial, calls: list[OperatorCall], findings: dict[str, Finding], unchecked: dict[str, str]
) -> int:
    """Each operator once. One that a backward calls is traced as a part of that backward."""
    done: set[Any] = set()
    count = 0
    for call in calls:
        if call.operator in done:
            continue
        graph = GraphCheck(call, trial.seed)
        try:
            if finding := graph.finding():
                findings[call.name] = finding
            count += 1
        except Unchecked as reason:
            unchecked[call.name] = str(reason)
        done |= {call.operator, *graph.operators_traced}
    return count


def _signature(call: OperatorCall) -> Hashable:
    """All that a fake kernel is given, and all that it is held to."""

    def of(value: Any) -> Hashable:
        if not isinstance(value, Tensor):
            return repr(value)
        if not is_plain(value):
            return object()  # Equal to no other.
        layout = (value.shape, value.stride(), value.storage_offset())
        return (*layout, value.dtype, value.device, value.is_conj(), value.is_neg())

    leaves = [*call.sample.values.items(), *call.results.items()]
    return call.name, call.aliases, tuple((name, of(value)) for name, value in leaves)
