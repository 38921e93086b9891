"""Sends a check where it belongs: to the ranks of a sharded function, or to this one process."""

import contextlib
import dataclasses
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist

from opvet._compare.trial import Trial
from opvet._core.domain import Domain
from opvet._core.heartbeat import Heartbeat
from opvet._engine import isolation, runner
from opvet._engine.collector import FindingCollector
from opvet._engine.distributed import dtensors, rank_checks
from opvet._engine.options import Job
from opvet._engine.tally import Tally
from opvet._engine.tasks import Memory, Tasks, TooManyDeaths
from opvet._model.prose import quoted
from opvet._ranks import collectives, control, operator, placements
from opvet._ranks.collectives import Collective, Communicates
from opvet._ranks.group import Patience
from opvet._ranks.operator import Sharded
from opvet._ranks.trial import RankTrial

_CHECK = "ranks"
# Integers that the placements, or the number of ranks, depend on.
_STRUCTURAL = re.compile(
    r"(^|_)(dims?|axis|axes|idx|src|dst|root|ranks?|world|group|[cdepst]p)(_|\d|$)", re.IGNORECASE
)
# Under max_seconds a rank has hung after this share of it, and none sooner than the second figure.
_SHARE, _LEAST_SECONDS = 0.25, 2.0
# Each costs seconds, and a new set of ranks.
_MOST_HANGS = 6


def check(job: Job) -> Tally:
    """Raises as `isolation.check` does, and Communicates."""
    if functions := operator.within_reach(job.fn):
        return _on_ranks(job, functions)
    if found := dtensors.among(job):
        with found.as_sharded() as whole:
            tally = _on_ranks(whole, operator.within_reach(whole.fn))
        tally.domain += found.describe()
        return tally
    checks = tuple(name for name in job.options.checks if name != _CHECK) or job.options.checks
    with _no_collectives():
        return isolation.check(_with(job, checks=checks))


class _Tasks(Tasks):
    """The operator runs in other processes already, so no case is rehearsed in a fork."""

    @property
    def is_contained(self) -> bool:
        return True

    def start_forking(self, *_: Any, **__: Any) -> None:
        pass


def _on_ranks(job: Job, functions: Sequence[Sharded]) -> Tally:
    options, memory = job.options, Memory()
    patience = Patience(first=max(function.patience.first for function in functions))
    deadline = None
    if options.max_seconds is not None:
        deadline = time.monotonic() + options.max_seconds
        patience.first = max(2 * _SHARE * options.max_seconds, _LEAST_SECONDS)
        patience.usual = min(max(_SHARE * options.max_seconds, _LEAST_SECONDS), patience.usual)
    heartbeat = Heartbeat(deadline, memory.deaths)

    def steps() -> Any:
        if patience.hangs >= _MOST_HANGS:
            raise TooManyDeaths
        return heartbeat.steps

    # What keeps the ranks from running is reported whichever checks were asked for.
    checks = (_CHECK, *(name for name in options.checks if name != _CHECK))
    job = _with(
        job, checks=checks, isolate=False, adapt_check=rank_checks.adapted, adapt_trial=_adapted
    )
    tally = Tally(FindingCollector(dataclasses.replace(options, checks=tuple(checks))))
    with control.changed(steps=steps, patience=patience, examples={}):
        runner.run(job, tally, _Tasks(heartbeat, memory))
    for function in functions:
        tally.domain += (
            f"{key.quoted} differs between the ranks, and is taken as {placements.spelt(placement)}"
            for key, placement in function.inferred.items()
        )
    return tally


def _adapted(trial: Trial) -> Trial:
    domain = trial.domain
    settings = domain.settings(trial.case).items()
    fixed = {k for k, value in settings if type(value) is int and _STRUCTURAL.search(k.name)}
    domain = Domain(trial.subject, domain.fixed | fixed, domain.builder)
    return RankTrial.of(dataclasses.replace(trial, domain=domain))


def _with(job: Job, **options: Any) -> Job:
    return dataclasses.replace(job, options=dataclasses.replace(job.options, **options))


@contextlib.contextmanager
def _no_collectives() -> Iterator[None]:
    def stop(collective: Collective) -> Any:
        if collective.group.size() == 1:
            return collective.call()
        site = collectives.operator_site()
        raise Communicates(
            f"the operator calls {quoted([collective.kind])}{f' at {site}' if site else ''} in a "
            f"group of {collective.group.size()} ranks, which would not follow this check, so "
            "nothing was sent. Wrap it in opvet.sharded, which starts ranks of its own"
        )

    is_live = dist.is_available() and dist.is_initialized()
    with collectives.intercepted(stop) if is_live else contextlib.nullcontext():
        yield
