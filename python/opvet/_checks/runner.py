"""Runs the chosen checks on the example and on its variations, and gathers the report."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from opvet._checks import (
    alias,
    backward,
    comparing,
    gradient,
    last_words,
    layout,
    memory,
    mutation,
    reference,
    state,
    transforms,
)
from opvet._checks import compile as compile_check
from opvet._checks.ledger import Ledger
from opvet._checks.trial import Outcome, Trial
from opvet._hooks import functions
from opvet._model.attempt import Attempt
from opvet._model.errors import ExampleRejected
from opvet._numerics.nearby import is_movable
from opvet._report.report import Report
from opvet._subject import guard
from opvet._subject.subject import ForwardRaised, Subject
from opvet._vary.kinds import KINDS
from opvet._vary.variation import Origin, Variation

_T = TypeVar("_T")

# In the order in which they run on the example, causes before their symptoms.
CHECKS: Mapping[str, Callable[[Trial], Outcome]] = {
    "mutation": mutation.run,
    "alias": alias.run,
    "memory": memory.run,
    "backward": backward.run,
    "state": state.run,
    "layout": layout.run,
    "gradient": gradient.run,
    "reference": reference.run,
    "transforms": transforms.run,
    "compile": compile_check.run,
}


@dataclass(frozen=True)
class Options:
    checks: tuple[str, ...]
    ignored: frozenset[str]  # Checks and codes.
    reference: Callable[..., Any] | None
    seed: int
    strict: bool
    variations: tuple[str, ...] = ()
    fixed: frozenset[str] = frozenset()  # Leaves of the arguments.
    max_bytes: int | None = None


def run(subject: Subject, options: Options) -> Report:
    example = Trial(
        subject,
        subject.example,
        options.seed,
        options.reference,
        fixed=options.fixed,
        replay_options=_replay(options),
    )
    ledger = Ledger(options.ignored)
    attempts: list[Attempt] = []
    with subject.session(), last_words.enabled(), functions.installed():
        stopped = _try_example(example, options)
        # The operator has had its say. Its warnings on opvet's own samples are nobody's concern.
        with warnings.catch_warnings(action="ignore"):
            for check in options.checks:
                ledger.add(check, example, _on_example(check, example, options, ledger, stopped))
            if not stopped:
                attempts += _try_variations(example, options, ledger)
    results = [row for check in options.checks for row in ledger.results(subject.name, check)]
    return Report(ledger.findings(), results, options.strict, attempts)


def _try_example(trial: Trial, options: Options) -> Outcome | None:
    """The outcome of the alias check, if PyTorch stops the call over an alias."""
    try:
        _safely(_running(trial, "forward"), lambda: trial.observation)
    except ForwardRaised as raised:
        if "alias" in options.checks and (outcome := alias.stopped_by_torch(trial, raised)):
            return outcome
        raise ExampleRejected(
            f"{trial.subject.name} itself rejected the example, so nothing was checked. "
            f"It raised {raised}"
        ) from raised.error
    return None


def _on_example(
    check: str, example: Trial, options: Options, ledger: Ledger, stopped: Outcome | None
) -> Outcome:
    if check in options.ignored:
        return Outcome("skipped", "ignored")
    if stopped:
        return stopped if check == "alias" else Outcome("skipped", "forward does not return")
    reason = ledger.reason_to_skip(check, None)
    return Outcome("skipped", reason) if reason else _run_check(check, example)


def _try_variations(example: Trial, options: Options, ledger: Ledger) -> Iterator[Attempt]:
    subject, results = example.subject, example.observation.run.results
    writable = tuple(write.argument for write in example.observation.calls[-1].effects.writes)
    origin = Origin(
        subject,
        example.sample,
        results,
        writable,
        options.fixed,
        options.seed,
        options.max_bytes,
        has_reference=options.reference is not None,
    )
    active = [check for check in options.checks if check not in options.ignored]
    for kind in options.variations:
        if all(ledger.reason_to_skip(check, None) for check in active):
            return
        deriving = f"opvet was running {subject.name} to derive the variation {kind}"
        derived: list[Variation] = _safely(deriving, partial(list, KINDS[kind](origin)))
        for variation in derived:
            checks = [check for check in variation.checks if check in active]
            if not checks:
                continue
            attempt = partial(Attempt, subject.name, kind, variation.description)
            reasons = [ledger.reason_to_skip(check, variation) for check in checks]
            if all(reasons):
                yield attempt("skipped", reasons[0] or "")
            elif variation.obstacle:
                yield attempt("skipped", variation.obstacle)
            elif not origin.affords(variation.growth):
                yield attempt("skipped", f"over the budget of {origin.budget} bytes")
            elif refusal := _try_variation(example, variation, checks, ledger):
                yield attempt("refused", refusal)
            else:
                yield attempt("tried")


def _try_variation(
    example: Trial, variation: Variation, checks: list[str], ledger: Ledger
) -> str | None:
    """What the operator raised, if it refuses the variation."""
    trial = dataclasses.replace(
        example,
        subject=variation.subject or example.subject,
        sample=variation.make(),
        variation=variation,
        origin=example,
    )
    try:
        _safely(_running(trial, "forward"), lambda: trial.observation)
        if "gradient" in variation.checks:
            _safely(_running(trial, "backward"), lambda: trial.baseline)
    except ForwardRaised as raised:
        if "alias" in checks and (outcome := alias.stopped_by_torch(trial, raised)):
            ledger.add("alias", trial, outcome, variation.trusted)
            return None
        return str(raised)
    late = trial.baseline.backward_error if "gradient" in variation.checks else None
    refused_late = late is not None and comparing.is_refusal(late)
    if refused_late and variation.may_refuse_late:
        return f"in backward, {late}"
    trusted = variation.trusted and not refused_late and not _left_domain(trial, example)
    for check in checks:
        if not ledger.reason_to_skip(check, variation):
            # To these two, NaN is no sign of the domain's end but of memory that is not theirs.
            sure = variation.trusted if check in ("memory", "layout") else trusted
            ledger.add(check, trial, _run_check(check, trial), sure)
    return None


def _left_domain(trial: Trial, example: Trial) -> bool:
    """Whether results that were finite no longer are."""

    def finite(one: Trial) -> bool:
        results = one.observation.run.results.values()
        return all(result.isfinite().all() for result in results if is_movable(result))

    return not finite(trial) and finite(example)


def _run_check(check: str, trial: Trial) -> Outcome:
    message = _running(trial, f"the {check} check")
    try:
        if check == "memory":  # It sets up the allocator itself.
            _safely(message, lambda: trial.baseline)
            return last_words.while_saying(message, partial(CHECKS[check], trial))
        return _safely(message, partial(CHECKS[check], trial))
    except ForwardRaised as raised:
        return Outcome("inconclusive", f"the example was accepted once, and then raised {raised}")


def _safely(message: str, work: Callable[[], _T]) -> _T:
    """A small overrun then does not corrupt the heap, and a crash says what was running."""
    with guard.cushioned():
        return last_words.while_saying(message, work)


def _running(trial: Trial, what: str) -> str:
    varied = trial.variation
    where = f"the variation {varied.name}: {varied.description}" if varied else "the example"
    return f"opvet was running {what} of {trial.subject.name} on {where}"


def _replay(options: Options) -> str:
    fixed = f"fixed={sorted(options.fixed)}, " if options.fixed else ""
    return fixed + (f"max_bytes={options.max_bytes}, " if options.max_bytes else "")
