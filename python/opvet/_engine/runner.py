"""Runs the chosen checks on the example and on its variations, in this process."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from opvet._checks import registry
from opvet._checks.base import Check, Outcome
from opvet._compare.trial import Trial
from opvet._core import compiled
from opvet._core.builder import Builder
from opvet._core.discovery import Discovery, discovering
from opvet._core.domain import Domain
from opvet._core.executor import Executor, ForwardRaised, one_at_a_time
from opvet._core.heartbeat import Death, Fatal, OutOfTime
from opvet._core.identity import identify
from opvet._core.key import Key
from opvet._core.subject import Subject
from opvet._engine import crash_context, miniature
from opvet._engine.collector import crash_finding
from opvet._engine.judge import Judge
from opvet._engine.miniature import Miniature
from opvet._engine.options import Job, Options
from opvet._engine.plan import Plan
from opvet._engine.rehearsals import running
from opvet._engine.tally import Tally
from opvet._engine.tasks import Crashed, Tasks, TooManyDeaths
from opvet._hooks import functions
from opvet._model.errors import BAD_ARGUMENT, ExampleRejected, InternalError, OpvetError
from opvet._model.names import unknown_name
from opvet._numerics.structure import is_movable
from opvet._report import progress
from opvet._reproduce.capture import with_crash_reproducer
from opvet._triton import session as triton_session

# Under `isolate`, the example's further checks are not run once this many have crashed.
_MOST_CRASHES = 2
_TRIAL_CALL = "opvet was asking which shapes and values the operator accepts"


class UnknownArgument(OpvetError, ValueError):
    """`fixed` names no input."""


def run(job: Job, tally: Tally, tasks: Tasks, publish: Callable[[], None] = lambda: None) -> None:
    """Goes on from where `tally` stands, and calls `publish` whenever that has changed.

    Raises ExampleRejected, and InternalError for any exception from opvet's own code.
    """
    try:
        with (
            stopping(tally, job.options),
            one_at_a_time,
            # One stack is enough: a kernel may die of dozens of trial calls.
            contextlib.nullcontext() if tasks.memory.deaths else crash_context.enabled(),
            functions.installed(),
            triton_session.installed("triton" in set(job.options.checks) - job.options.ignored),
            progress.late_bar(job.options.shows_progress),
        ):
            _Run(job, tally, tasks, publish).run()
    except OpvetError:
        raise
    except ForwardRaised as raised:
        raise ExampleRejected(
            f"{tally.subject} itself rejected the example, so nothing was checked. "
            f"It raised {raised}",
            str(raised),
        ) from raised.error
    except Exception as error:
        if not tally.lost_context:  # Else it comes from putting the device's state back.
            raise InternalError(error) from error


@contextlib.contextmanager
def stopping(tally: Tally, options: Options) -> Iterator[None]:
    """What ends a check early leaves a partial report."""
    try:
        yield
    except OutOfTime:
        tally.stopped = f"stopped at max_seconds={options.max_seconds:g}"
    except TooManyDeaths:
        tally.stopped = "stopped, since the process keeps dying"
    except KeyboardInterrupt:
        tally.stopped, tally.interrupted = "interrupted", True


class _Run:
    def __init__(self, job: Job, tally: Tally, tasks: Tasks, publish: Callable[[], None]) -> None:
        self._job, self._options, self._tally = job, job.options, tally
        self._tasks, self._publish, self._collector = tasks, publish, tally.collector
        checks = registry.make(
            job.options.checks, job.options.reference is not None, bool(job.options.laws)
        )
        self._checks = list(map(job.options.adapt_check, checks))
        self._active = [check for check in self._checks if check.name not in job.options.ignored]
        self._builder = Builder(job.args, job.kwargs) if callable(job.args) else None
        self._subject: Subject | None = None

    def run(self) -> None:
        job, tasks = self._job, self._tasks
        with contextlib.ExitStack() as undo:
            try:
                args, kwargs = tasks.do(
                    ("arguments",), "opvet was building the example", self._arguments
                )
                identity = identify(job.fn, args, kwargs)
                self._tally.subject, self._tally.location = identity.name, identity.location
                self._publish()
                found = discovering(job.fn, args, kwargs, job.options.reference, job.options.seed)
                self._check(undo.enter_context(found))
            except Crashed as crashed:
                self._stop_at(crashed.death, None)
            except Fatal as fatal:
                if tasks.heartbeat.in_child:
                    raise
                self._tally.lost_context = True
                steps = tasks.heartbeat.steps
                guessing = tasks.heartbeat.position.task[:1] == ("derive",) and not steps
                self._stop_at(
                    fatal.death,
                    next((s.doubt for s in steps if s.doubt), _TRIAL_CALL if guessing else None),
                )

    def _arguments(self) -> tuple[Sequence[Any], Mapping[str, Any]]:
        if self._builder is None:
            assert not callable(self._job.args)
            return self._job.args, self._job.kwargs
        try:
            return self._builder({}, self._options.seed)
        except ForwardRaised as raised:
            message = (
                f"the builder {self._builder.name} rejected its own defaults. It raised {raised}"
            )
            raise ExampleRejected(message, str(raised)) from raised.error

    def _check(self, discovery: Discovery) -> None:
        self._subject = discovery.subject
        example = self._trial(discovery, discovery.subject)
        stopped = self._first_call(example)
        # The operator has had its say. Its warnings on opvet's own cases are nobody's concern.
        with warnings.catch_warnings(action="ignore"), compiled.recompiling() as recompiled:
            if (
                not stopped
                and (subject := discovery.refined(example.observation.run)) is not example.subject
            ):
                self._first_call(example := self._trial(discovery, subject))
            self._tally.gaps = [] if stopped else list(self._gaps(example))
            judge = self._judge(example, self._options)
            small = functools.cache(lambda: self._smaller(discovery, judge))
            for check in self._checks:
                if (task := ("example", check.name)) not in self._tally.done:
                    runs = not (stopped or self._reason_not_to_run(check))
                    chosen = (runs and check.small_first and small()) or judge
                    with self._noting_size(chosen):
                        outcome = self._on_example(chosen, check, stopped)
                        replay = chosen.options.replay(check.name, ())
                        self._collector.add(
                            check, chosen.example, outcome, None, replay, chosen.options
                        )
                    self._tally.done.add(task)
                    self._publish()
            if self._collector.crashes:
                self._tally.stopped = "stopped until the crash is fixed"
            elif not stopped:
                settled = self._collector.reason_to_skip_all() is not None
                self._vary(judge, None if settled else small(), lambda: bool(recompiled))

    def _judge(self, example: Trial, options: Options) -> Judge:
        return Judge(example, self._active, self._tasks, self._collector, options)

    def _smaller(self, discovery: Discovery, judge: Judge) -> Judge | None:
        """For a smaller copy of a large example."""
        if "sizes" not in self._options.variations:
            return None
        small = None
        for find in (miniature.with_shorter_lists, miniature.with_smaller_sizes):
            larger = small or judge
            if found := find(larger.example, self._tasks, larger.rehearsals):
                small = self._judge_of(found, discovery, larger) or small
        return small

    def _judge_of(self, found: Miniature, discovery: Discovery, larger: Judge) -> Judge | None:
        builder = self._builder
        if builder and callable(self._job.args):
            name = builder.name
            builder = Builder(functools.partial(self._job.args, **found.defaults), self._job.kwargs)
            builder.name = name
        subject = dataclasses.replace(larger.example.subject, example=found.case)
        small = self._trial(discovery, subject, builder)
        if larger.example.is_shortened or len(found.case.leaves) < len(larger.example.case.leaves):
            small = dataclasses.replace(small, is_shortened=True)
        try:
            self._tasks.do(
                ("miniature", "forward"), running(small, "forward"), lambda: small.observation
            )
        except (ForwardRaised, Crashed):
            return None
        steps = filter(None, [larger.options.shrunk, found.step])
        step = dataclasses.replace(found.step, description="; ".join(s.description for s in steps))
        return self._judge(small, dataclasses.replace(self._options, shrunk=step))

    @contextlib.contextmanager
    def _noting_size(self, judge: Judge) -> Iterator[None]:
        """Meanwhile findings say so, if they were made on the smaller copy."""
        self._collector.shrunk = judge.options.shrunk
        yield
        self._collector.shrunk = None

    def _vary(self, judge: Judge, small: Judge | None, recompiles: Callable[[], bool]) -> None:
        with progress.late_bar(self._options.shows_progress) as show:

            def on_case(done: int, total: int, description: str) -> None:
                self._publish()
                show(done, total, f"{self._tally.subject}: {description}")

            def plan(judge: Judge) -> Plan:
                return Plan(judge, self._tasks, self._tally, self._options, on_case)

            with self._noting_size(small or judge):
                plan(small or judge).run(recompiles)
            if small:
                plan(judge).run_at_full_size()

    def _trial(
        self, discovery: Discovery, subject: Subject, builder: Builder | None = None
    ) -> Trial:
        options, executor = (
            self._options,
            Executor(subject, self._options.seed, self._tasks.heartbeat),
        )
        others = [
            *discovery.captured,
            *map(Key.argument, self._builder.parameters if self._builder else ()),
        ]
        domain = Domain(
            subject, _fixed_keys(subject, options.fixed, others), builder or self._builder
        )
        executor = executor.calling(options.adapt(executor.fn))
        trial = Trial(
            executor,
            domain,
            subject.example,
            reference=options.reference,
            waiver=options.waiver,
            precision=options.precision,
            laws=options.laws,
            is_waived=self._collector.is_waived,
        )
        adapted: Trial = options.adapt_trial(trial)
        return adapted

    def _first_call(self, example: Trial) -> Mapping[Check, Outcome]:
        """The checks' outcomes, if PyTorch stops the call over a fault. Raises ForwardRaised."""
        try:
            self._tasks.do(("forward",), running(example, "forward"), lambda: example.observation)
        except ForwardRaised as raised:
            judged = ((check, check.judge_refusal(example, raised)) for check in self._checks)
            if outcomes := {check: outcome for check, outcome in judged if outcome}:
                return outcomes
            raise
        return {}

    def _reason_not_to_run(self, check: Check) -> Outcome | None:
        if check not in self._active:
            return Outcome("skipped", "ignored")
        if reason := self._collector.reason_to_skip(check, ()):
            return Outcome("skipped", reason)
        if self._collector.crashes >= _MOST_CRASHES:
            return Outcome("inconclusive", "not run until crash is fixed")
        return None

    def _on_example(self, judge: Judge, check: Check, stopped: Mapping[Check, Outcome]) -> Outcome:
        if stopped and check in self._active:
            return stopped.get(check, Outcome("skipped", "forward does not return"))
        if outcome := self._reason_not_to_run(check):
            return outcome
        try:
            return judge.run(check, judge.example)
        except Crashed as crashed:
            judge.note_crash(judge.example.case, crashed.death)
            return Outcome("inconclusive", crashed.death.how)

    def _stop_at(self, death: Death, doubt: str | None) -> None:
        tally = self._tally
        steps = self._tasks.heartbeat.steps if tally.lost_context else ()
        finding = crash_finding(tally.subject, tally.location, death, not self._options.isolate)
        replay = self._options.replay(None, steps, len(steps) > 1)
        if (subject := self._subject) and not tally.lost_context:
            finding = with_crash_reproducer(
                finding, subject, subject.example, self._options, replay, death.hung
            )
        self._collector.add_crash(finding, steps, doubt, replay)
        tally.stopped = (
            "stopped, since the CUDA context is lost"
            if tally.lost_context
            else "stopped until the crash is fixed"
        )

    def _gaps(self, example: Trial) -> Iterator[str]:
        run, active = example.observation.run, {check.name for check in self._active}
        if not (run.returned or example.written) and active - {"mutation", "alias"}:
            yield "it returned no tensor and wrote to none, so no answer was checked"
        elif "gradient" in active and example.subject.identity.backward_location:
            floats = any(map(is_movable, example.case.tensors.values()))
            asked = example.case.differentiable or "grads" in self._options.variations
            if floats and not asked:
                yield "no input requires grad, so its backward was not checked"


def _fixed_keys(subject: Subject, fixed: Sequence[str | int], others: Sequence[Key]) -> set[Key]:
    """An argument can be named as a whole, or by one of its leaves, as in `state['h']`."""
    positional, keys = subject.identity.argument_names, [*subject.example.leaves, *others]
    keys += [Key.argument(parameter.name) for parameter in subject.identity.parameters]
    for entry in fixed:
        if isinstance(entry, int) and not -len(positional) <= entry < len(positional):
            raise UnknownArgument(
                f"{BAD_ARGUMENT}: fixed has position {entry}, and args only {len(positional)}"
            )
    names = [positional[entry] if isinstance(entry, int) else entry for entry in fixed]
    known = dict.fromkeys([*positional, *(str(key.path[0]) for key in keys), *map(str, keys)])
    for name in names:
        if name not in known:
            raise UnknownArgument(f"{BAD_ARGUMENT}: fixed: {unknown_name('argument', name, known)}")
    return {key for key in keys if key.path[0] in names or str(key) in names}
