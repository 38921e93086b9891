"""Chooses the cases within the budget: each variation alone, then pairs, then further draws."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

from opvet._checks.base import OTHER_BRANCHES
from opvet._core import compiled
from opvet._core.case import Change
from opvet._core.coverage import Coverage
from opvet._core.dimensions import Dimensions
from opvet._core.rehearsal import Rehearsal, rehearse
from opvet._engine.judge import Judge
from opvet._engine.options import Options
from opvet._engine.rehearsals import Untried, name_of
from opvet._engine.tally import Tally
from opvet._engine.tasks import Crashed, Tasks
from opvet._model.attempt import Attempt, Fate
from opvet._model.prose import counted
from opvet._vary import kinds
from opvet._vary.combining import Combination, Search, stages
from opvet._vary.parameters import Parameters
from opvet._vary.variation import Variation, untried

# Without max_cases: this many combined cases, while one pass of each adds up to this much work.
# Such a case takes some tens of passes, so that is some seconds.
_MOST_COMBINED, _MOST_WORK = 128, 6_000
_PAIRS_IN_A_CASE = 8  # For the progress bar.
# Without max_cases, single variations may add up to this much work, about ten seconds. One is
# reckoned at this many passes, half as many without gradients, and the last figure if it is only
# compared with another.
_MOST_SINGLE_WORK, _PASSES, _FEW_PASSES = 400_000, 30, 6
_MEASURED = OTHER_BRANCHES | Change.VALUES | Change.MAGNITUDE | Change.BROADCAST | Change.HUGE
# However costly the example is, each kind keeps this many.
_LEAST_OF_A_KIND, _LEAST_HUGE = 4, 2
# Without max_cases. A builder's every output is in the domain, so more draws pay there.
_DRAWS, _BUILDER_DRAWS = 8, 32
# So many variations of these kinds are tried on a large example too, and not only on its copy.
_AT_FULL_SIZE = {"results": 1, "grads": 1, "flags": 2, "cotangents": 1, "layouts": 1}
# One fork rehearses this many.
_BATCH = 128
_PAST_THE_BUDGET = "past the default budget: give max_cases to try more"


class Plan:
    """`on_case` is called after each, with the numbers of cases done and foreseen."""

    def __init__(
        self,
        judge: Judge,
        tasks: Tasks,
        tally: Tally,
        options: Options,
        on_case: Callable[[int, int, str], None],
    ) -> None:
        self._judge, self._example, self._tasks = judge, judge.example, tasks
        self._tally, self._options, self._on_case = tally, options, on_case
        self._derived: dict[str, list[Variation]] = {}
        self._foreseen, self._rehearsals = 0, judge.rehearsals

    def run(self, recompiles: Callable[[], bool]) -> None:
        """`recompiles` says whether the operator has been compiled anew for some case."""
        options, example, tasks = self._options, self._example, self._tasks
        if not options.variations or self._is_settled(options.variations):
            return
        self._usual = tasks.do(
            ("prepare",), f"opvet was running {example.subject.name}", self._prepare
        )
        if self._rehearsals.on_cpu:
            tasks.start_forking(self._usual, self._rehearse_example, self._rehearse_singles)
        try:
            self._singles()
            if not self._is_settled(()) and not self._tally.stopped:
                self._combinations(recompiles() and options.max_cases is None)
        finally:
            found = [r.coverage for r in tasks.memory.results.values() if isinstance(r, Rehearsal)]
            self._tally.unreached = functools.reduce(
                Coverage.__or__, found, self._usual.coverage
            ).unreached()

    def run_at_full_size(self) -> None:
        """After a run on a smaller copy: the plainest changes that may choose another kernel."""
        # The copy's draws have used up a limit on the cases.
        if self._tally.stopped or self._options.max_cases or self._is_settled(()):
            return
        chosen: list[Combination] = []
        for kind in (kind for kind in _AT_FULL_SIZE if kind in self._options.variations):
            plain = [v for v in self._wanted(kind) if v.paired and not (v.obstacle or v.step.doubt)]
            for variation in plain[: _AT_FULL_SIZE[kind]]:
                step = variation.step
                description = f"{step.description}, at the example's full size"
                chosen.append(
                    (variation.but(description=description, number=("full", step.number)),)
                )
        if chosen:
            self._tasks.ahead(lambda: list(map(self._rehearsals.accepted, chosen)))
        for combination in chosen:
            self._attempt(combination, within_budget=False)

    def _prepare(self) -> Rehearsal:
        """Runs all that variations ask of the example, so that their calls count the same."""
        example = self._example
        _ = example.comparator
        with compiled.suspended():
            _ = example.constants, self._rehearsals.budget
            if example.domain.builder is None and "sizes" in self._options.variations:
                self._tally.domain = [*Dimensions(example.domain, example.case).describe()]
            else:
                self._tally.domain = []
            self._tally.domain += example.domain.describe()
            if shrunk := self._judge.options.shrunk:
                self._tally.domain.append(
                    f"the variations start from a smaller copy of the example: {shrunk.description}"
                )
            return example.rehearse(example.case, self._rehearsals.tracer)

    def _rehearse_example(self) -> Rehearsal:
        with compiled.suspended():
            return rehearse(self._example.executor, self._example.case)

    @functools.cached_property
    def _parameters(self) -> Parameters | None:
        has_builder = self._example.domain.builder is not None
        return Parameters(self._example, self._rehearsals.budget) if has_builder else None

    def _variations(self, kind: str) -> list[Variation]:
        def derive() -> list[Variation]:
            with compiled.suspended():
                return kinds.derive(kind, self._example, self._rehearsals.budget, self._parameters)

        if kind not in self._derived:
            message = (
                f"opvet was running {self._example.subject.name} to derive the variation {kind}"
            )
            try:
                self._derived[kind] = self._tasks.do(
                    ("derive", kind, self._judge.options.shrunk is None),
                    message,
                    derive,
                    avoiding=True,
                )
            except Crashed as crashed:
                why = f"on many trial calls, {crashed.death.how}"
                self._derived[kind] = [untried(~Change(0), "all", why).but(kind=kind)]
        return self._derived[kind]

    def _wanted(self, kind: str) -> list[Variation]:
        return [one for one in self._variations(kind) if self._judge.wanted_by([one.step])]

    @functools.cached_property
    def _left_out(self) -> set[int]:
        """Under max_cases the kinds take turns, so that each has some."""
        if self._options.max_cases is None:
            return set()
        lists = [
            [v for v in self._wanted(kind) if not v.obstacle] for kind in self._options.variations
        ]
        in_turn = [one for rank in itertools.zip_longest(*lists) for one in rank if one]
        return set(map(id, in_turn[self._options.max_cases :]))

    @functools.cached_property
    def _too_costly(self) -> set[int]:
        """Each kind's first ones are its plainest. They take turns, and cheap ones come sooner."""
        if self._options.max_cases is not None or not self._tasks.is_contained:
            return set()
        costs, usual, huge = [], max(self._usual.cost.work, 1), 0
        for kind in self._options.variations:
            possible = [one for one in self._variations(kind) if not one.obstacle]
            for rank, one in enumerate(possible):
                work = self._work((one,)) if self._is_needed(one) else 0
                passes = self._passes(one.step.change)
                # The huge sizes come last of their kind, and nothing else stands in for them.
                huge += bool(one.step.change & Change.HUGE)
                is_kept = rank < _LEAST_OF_A_KIND or (
                    one.step.change & Change.HUGE and huge <= _LEAST_HUGE
                )
                turn = 0 if is_kept else rank / len(possible) * passes * max(work / usual, 1)
                costs.append(
                    (
                        turn,
                        0 if one.step.change & Change.HUGE and is_kept else passes * work,
                        id(one),
                    )
                )
        costs.sort(key=lambda cost: cost[:2])
        spent = itertools.accumulate(cost for _, cost, _ in costs)
        return {
            one
            for (turn, _, one), total in zip(costs, spent, strict=True)
            if turn and total > _MOST_SINGLE_WORK
        }

    def _passes(self, change: Change) -> int:
        if not change & _MEASURED:
            return _FEW_PASSES
        return _PASSES if self._example.case.differentiable else _PASSES // 2

    def _is_needed(self, variation: Variation) -> bool:
        return variation.factor is not None or bool(self._judge.wanted_by([variation.step]))

    def _rehearse_singles(self) -> None:
        for kind in self._options.variations:
            for variation in self._variations(kind):
                if (
                    self._is_needed(variation)
                    and not variation.obstacle
                    and id(variation) not in self._left_out
                ):
                    self._rehearsals.accepted((variation,))

    def _singles(self) -> None:
        if self._tasks.is_contained:  # Else an early fault must not keep the first from running.
            self._foreseen = sum(len(self._wanted(kind)) for kind in self._options.variations)
        for kind in self._options.variations:
            wanted = [] if self._is_settled((kind,)) else self._wanted(kind)
            if kind == "sizes":
                self._judge.size_variations = [v for v in wanted if id(v) not in self._left_out]
            for variation in wanted:
                if id(variation) in self._left_out:
                    self._stop_at_the_limit()
                self._attempt((variation,))

    def _combinations(self, too_slow: bool) -> None:
        levels = [
            (variation, None if variation.obstacle else self._rehearsals.accepted((variation,)))
            for kind in self._options.variations
            for variation in self._variations(kind)
            if variation.factor is not None and self._may_combine(variation)
        ]
        search = Search(levels, self._usual, self._rehearsals.accepted, self._example.rng("search"))
        options = self._options
        if options.max_cases is None:
            draws = _BUILDER_DRAWS if self._example.domain.builder else _DRAWS
            cases, room = search.cases(_MOST_WORK, draws), 0 if too_slow else _MOST_COMBINED
        else:
            cases, room = search.cases(math.inf, None), options.max_cases - self._tried
        self._foreseen += min(room, search.pairs // _PAIRS_IN_A_CASE)
        for combination in self._batched(cases, room):
            self._attempt(combination)
            if self._is_settled(()):
                return
        why = "each is compiled anew: give max_cases to try them" if too_slow else _PAST_THE_BUDGET
        if search.unmet and options.max_cases is not None:
            why = "past max_cases"
            self._stop_at_the_limit()
        for count, reason in ((len(search.unmet), why), (search.too_costly, "too costly")):
            if count:
                pairs = f"{count} of {counted(search.pairs, 'pair')} of changes"
                self._note(options.variations[-1], pairs, "skipped", reason)

    def _may_combine(self, variation: Variation) -> bool:
        """Not one whose doubt would make a warning of what the others show."""
        if variation.obstacle:
            return True
        try:
            found = self._rehearsals.of((variation,))
        except Untried as untried:  # A builder may accept it beside another change.
            return untried.fate == "refused"
        except Crashed:
            return False
        plain = found.finite or not self._usual.finite
        return (
            plain
            and not found.refusal
            and (not variation.step.doubt or variation.step.needs_reference)
        )

    def _batched(self, combinations: Iterator[Combination], most: int) -> Iterator[Combination]:
        """A child goes through the same ones first, and so rehearses them all in one fork."""
        for start in range(0, most, _BATCH):
            count = min(_BATCH, most - start)
            self._tasks.ahead(functools.partial(list, itertools.islice(combinations, count)))
            for _ in range(count):
                if (combination := next(combinations, None)) is None:
                    return
                yield combination

    def _work(self, combination: Combination) -> float:
        return (self._rehearsals.accepted(combination) or Rehearsal()).cost.work

    def _attempt(self, combination: Combination, within_budget: bool = True) -> None:
        steps = [variation.step for variation in stages(combination)[-1]]
        task, tally = ("attempt", *name_of(steps)), self._tally
        if task in tally.done:
            return
        description = "; ".join(step.description for step in steps)
        self._on_case(len(tally.attempts), self._foreseen, description)
        obstacle = combination[0].obstacle if len(combination) == 1 else None
        alone = len(combination) == 1 and within_budget
        if alone and id(combination[0]) in self._left_out:
            obstacle = "past max_cases"
        if alone and id(combination[0]) in self._too_costly:
            obstacle = _PAST_THE_BUDGET
        obstacle = obstacle or tally.collector.reason_to_stop(steps[0].kind)
        fate: tuple[Fate, str] = (
            ("skipped", obstacle) if obstacle else self._judge.attempt(combination)
        )
        tally.done.add(task)
        if fate != ("skipped", ""):  # No check wants it.
            self._note(steps[0].kind, description, *fate)

    def _note(self, kind: str, description: str, fate: Fate, detail: str) -> None:
        self._tally.attempts.append(Attempt(self._tally.subject, kind, description, fate, detail))

    @property
    def _tried(self) -> int:
        return sum(attempt.status != "skipped" for attempt in self._tally.attempts)

    def _stop_at_the_limit(self) -> None:
        self._tally.stopped = f"stopped at max_cases={self._options.max_cases}"

    def _is_settled(self, kinds_left: tuple[str, ...]) -> bool:
        """Whether the findings leave no check to run. The kinds are then listed as skipped."""
        reason = self._tally.collector.reason_to_skip_all()
        for kind in kinds_left if reason else ():
            if ("settled", kind) not in self._tally.done:
                self._tally.done.add(("settled", kind))
                self._note(kind, "all", "skipped", reason or "")
        return reason is not None
