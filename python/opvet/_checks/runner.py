"""Runs the chosen checks on a subject, and gathers the report."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from opvet._checks import alias, gradient, mutation
from opvet._checks.trial import Outcome, Trial
from opvet._model.errors import ExampleRejected
from opvet._model.finding import Finding
from opvet._model.result import Result
from opvet._report.report import Report
from opvet._subject.subject import ForwardRaised, Subject

CHECKS: Mapping[str, Callable[[Trial], Outcome]] = {
    "mutation": mutation.run,
    "alias": alias.run,
    "gradient": gradient.run,
}


@dataclass(frozen=True)
class Options:
    checks: tuple[str, ...]
    ignored: frozenset[str]  # Checks and codes.
    reference: Callable[..., Any] | None
    seed: int
    strict: bool


def run(subject: Subject, options: Options) -> Report:
    trial = Trial(subject, subject.example, options.seed, options.reference)
    findings: list[Finding] = []
    results = []
    with subject.session():
        _try_example(trial)
        for check in options.checks:
            outcome = _run_check(check, trial, options)
            findings += outcome.findings
            results.append(Result(subject.name, check, outcome.status, outcome.detail))
    return Report(findings, results, options.strict)


def _try_example(trial: Trial) -> None:
    try:
        _ = trial.observation
    except ForwardRaised as raised:
        raise ExampleRejected(
            f"{trial.subject.name} itself rejected the example, so nothing was checked. "
            f"It raised {raised}"
        ) from raised.error


def _run_check(check: str, trial: Trial, options: Options) -> Outcome:
    if check in options.ignored:
        return Outcome("skipped", "ignored")
    try:
        outcome = CHECKS[check](trial)
    except ForwardRaised as raised:
        return Outcome("inconclusive", f"the example was accepted once, and then raised {raised}")
    distinct = {(f.code, f.subject, f.argument): f for f in reversed(outcome.findings)}
    replay = f'opvet.check(fn, args, only=["{check}"], seed={options.seed})'
    kept = tuple(
        dataclasses.replace(finding, replay=replay)
        for finding in reversed(distinct.values())
        if finding.code not in options.ignored
    )
    if errors := {finding.code: None for finding in kept if finding.severity == "error"}:
        return Outcome("failed", ", ".join(errors), kept)
    if waived := {
        finding.code: None for finding in outcome.findings if finding.severity == "error"
    }:
        return Outcome("skipped", f"found and ignored: {', '.join(waived)}", kept)
    return dataclasses.replace(outcome, findings=kept)
