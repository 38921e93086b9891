"""Runs the chosen checks on the example and on its variations, and gathers the report."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from opvet._checks import alias, gradient, last_words, memory, mutation, reference, transforms
from opvet._checks import compile as compile_check
from opvet._checks.ledger import Ledger
from opvet._checks.trial import Outcome, Trial
from opvet._model.attempt import Attempt
from opvet._model.errors import ExampleRejected
from opvet._report.report import Report
from opvet._subject.copies import is_plain
from opvet._subject.subject import ForwardRaised, Subject
from opvet._vary.kinds import KINDS
from opvet._vary.variation import Origin, Variation

# In the order in which they run on the example, causes before their symptoms: mutation, alias,
# memory, backward, state, layout, gradient, reference, transforms, compile.
CHECKS: Mapping[str, Callable[[Trial], Outcome]] = {
    "mutation": mutation.run,
    "alias": alias.run,
    "memory": memory.run,
    "gradient": gradient.run,
    "reference": reference.run,
    "transforms": transforms.run,
    "compile": compile_check.run,
}

# Without max_bytes, a variation may take this much, or this many times the example if that is more.
_DEFAULT_BYTES = 64 << 20
_DEFAULT_GROWTH = 3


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
        subject, subject.example, options.seed, options.reference, replay_options=_replay(options)
    )
    ledger = Ledger(options.ignored)
    with subject.session(), last_words.enabled():
        _try_example(example)
        for check in options.checks:
            reason = "ignored" if check in options.ignored else ledger.reason_to_skip(check, None)
            outcome = Outcome("skipped", reason) if reason else _run_check(check, example)
            ledger.add(check, example, outcome)
        attempts = list(_try_variations(example, options, ledger))
    results = [row for check in options.checks for row in ledger.results(subject.name, check)]
    return Report(ledger.findings(), results, options.strict, attempts)


def _try_example(trial: Trial) -> None:
    try:
        last_words.while_saying(_running(trial, "forward"), lambda: trial.observation)
    except ForwardRaised as raised:
        raise ExampleRejected(
            f"{trial.subject.name} itself rejected the example, so nothing was checked. "
            f"It raised {raised}"
        ) from raised.error


def _try_variations(example: Trial, options: Options, ledger: Ledger) -> Iterator[Attempt]:
    subject, results = example.subject, example.observation.run.results
    size = _bytes_of([*example.sample.tensors.values(), *results.values()])
    budget = options.max_bytes or max(_DEFAULT_BYTES, _DEFAULT_GROWTH * size)
    writable = tuple(write.argument for write in example.observation.calls[-1].effects.writes)
    most_growth = budget / max(size, 1)
    origin = Origin(
        subject, example.sample, results, writable, options.fixed, options.seed, most_growth
    )
    active = [check for check in options.checks if check not in options.ignored]
    for kind in options.variations:
        if all(ledger.reason_to_skip(check, None) for check in active):
            return
        deriving = f"opvet was running {subject.name} to derive the variation {kind}"
        for variation in last_words.while_saying(deriving, partial(list, KINDS[kind](origin))):
            checks = [check for check in variation.checks if check in active]
            if not checks:
                continue
            attempt = partial(Attempt, subject.name, kind, variation.description)
            reasons = [ledger.reason_to_skip(check, variation) for check in checks]
            if all(reasons):
                yield attempt("skipped", reasons[0] or "")
            elif not origin.affords(variation.growth):
                yield attempt("skipped", f"over the budget of {budget} bytes")
            elif refusal := _try_variation(example, variation, checks, ledger):
                yield attempt("refused", refusal)
            else:
                yield attempt("tried")


def _try_variation(
    example: Trial, variation: Variation, checks: list[str], ledger: Ledger
) -> str | None:
    """What the operator raised, if it refuses the variation."""
    trial = dataclasses.replace(
        example, sample=variation.make(), variation=variation, origin=example
    )
    try:
        last_words.while_saying(_running(trial, "forward"), lambda: trial.observation)
    except ForwardRaised as raised:
        return str(raised)
    for check in checks:
        if not ledger.reason_to_skip(check, variation):
            ledger.add(check, trial, _run_check(check, trial))
    return None


def _run_check(check: str, trial: Trial) -> Outcome:
    message = _running(trial, f"the {check} check")
    try:
        return last_words.while_saying(message, partial(CHECKS[check], trial))
    except ForwardRaised as raised:
        return Outcome("inconclusive", f"the example was accepted once, and then raised {raised}")


def _running(trial: Trial, what: str) -> str:
    varied = trial.variation
    where = f"the variation {varied.name}: {varied.description}" if varied else "the example"
    return f"opvet was running {what} of {trial.subject.name} on {where}"


def _bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors if is_plain(tensor))


def _replay(options: Options) -> str:
    fixed = f"fixed={sorted(options.fixed)}, " if options.fixed else ""
    return fixed + (f"max_bytes={options.max_bytes}, " if options.max_bytes else "")
