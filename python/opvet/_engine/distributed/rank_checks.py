"""How each check applies to a sharded function: on whole tensors, inside each rank, or both."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, ClassVar

from opvet._checks.base import Check, Outcome
from opvet._checks.ranks import audit, finding_of
from opvet._checks.registry import CHECKS
from opvet._checks.transforms import recomputation
from opvet._checks.transforms.pure import Inapplicable, Pure, Undecidable
from opvet._compare.trial import Trial
from opvet._core.case import Change
from opvet._core.executor import Raised
from opvet._engine.distributed import assumptions
from opvet._model.errors import ExampleRejected
from opvet._model.finding import Finding, demoted, fault_of, with_note
from opvet._ranks import operator
from opvet._ranks.call import Call
from opvet._ranks.matching import RankFault
from opvet._ranks.messages import Lead
from opvet._ranks.trial import RankTrial

_INFERRED = "that the world size changes no answer is inferred: pass a reference to state the truth"
_NO_TRANSFORMS = "torch.func, second order and checkpointing: they are not carried into the ranks"
_NO_VERSIONS = "the version check: a DTensor does not count the updates of its local tensor"

# What one call leaves for a call of another size shows at any size, and takes five passes to see.
_SIZES_FOR_STATE = 4
_EVERY_RANK = Change.SETTING | Change.MODE

_names = itertools.count()


def adapted(check: Check) -> Check:
    usual = CHECKS[check.name]
    both: type[Check] = type(usual.__name__, (_BY_NAME.get(check.name, _OnWholeTensors), usual), {})
    return both()


class _OnWholeTensors(Check):
    def run(self, trial: Trial) -> Outcome:
        if not isinstance(trial, RankTrial):
            return self.as_usual(trial)
        if code := audit(trial).stuck:
            return Outcome("skipped", f"not run until {code} is fixed")
        if excuse := assumptions.excuse(trial):
            return Outcome("skipped", excuse.reason)
        return self.on_ranks(trial)

    def on_ranks(self, trial: RankTrial) -> Outcome:
        return assumptions.with_other_placements(trial, self.as_usual(trial))

    def as_usual(self, trial: Trial) -> Outcome:
        return super().run(trial)  # type: ignore[safe-super]


class _Ranks(_OnWholeTensors):
    def run(self, trial: Trial) -> Outcome:
        if isinstance(trial, RankTrial) and (excuse := assumptions.excuse(trial)):
            return Outcome("skipped", excuse.reason, excuse.findings)
        return self.on_ranks(trial) if isinstance(trial, RankTrial) else self.as_usual(trial)


class _Reference(_OnWholeTensors):
    def on_ranks(self, trial: RankTrial) -> Outcome:
        if trial.reference is not None:
            return super().on_ranks(trial)
        if (obstacle := assumptions.obstacle_to_one_rank(trial.example)) or (
            trial.step and not assumptions.one_rank_agrees(trial.example)
        ):
            detail = f"no reference was given, and {obstacle or 'one rank disagrees'}"
            return dataclasses.replace(self.as_usual(trial), detail=detail)
        if all(len(call.cases) == 1 for call in audit(trial).calls):
            return self.as_usual(trial)
        against_one = copy.copy(trial)  # With all that has been measured.
        vars(against_one)["reference"] = trial.on_one_rank
        try:
            outcome = self.as_usual(against_one)
        except ExampleRejected:
            return Outcome("skipped", "no reference was given, and on one rank it raises")
        outcome = assumptions.with_other_placements(trial, outcome)
        return dataclasses.replace(
            outcome,
            detail=outcome.detail.replace("against the reference", "against one rank"),
            findings=tuple(map(_against_one_rank, outcome.findings)),
        )


def _against_one_rank(finding: Finding) -> Finding:
    if finding.code != "reference-mismatch":
        return finding
    message = finding.message.replace("the reference's", "what one rank alone gives")
    return demoted(dataclasses.replace(finding, message=message), _INFERRED)


class _Laws(_OnWholeTensors):
    def on_ranks(self, trial: RankTrial) -> Outcome:
        if getattr(trial, "laws", ()) or trial.reference is not None:
            return super().on_ranks(trial)
        # An inferred law would cut the inputs, and so move the bounds between the shards.
        return Outcome("skipped", "none is declared, and only that of one rank is inferred")


class _Transforms(_OnWholeTensors):
    def on_ranks(self, trial: RankTrial) -> Outcome:
        try:
            with trial.executor.restored_after("forward"):
                found = list(itertools.islice(recomputation.autocast(Pure(trial)), 1))
        except Inapplicable:
            return Outcome("skipped", _NO_TRANSFORMS)
        except (Undecidable, Raised) as why:
            return Outcome("skipped", f"autocast: {why}", skipped_parts=(_NO_TRANSFORMS,))
        return Outcome.of(found, "autocast", skipped_parts=[_NO_TRANSFORMS])


class _Streams(_OnWholeTensors):
    def on_ranks(self, trial: RankTrial) -> Outcome:
        return Outcome("skipped", "streams and graphs are not checked across ranks")


class _InEachRank(_OnWholeTensors):
    """What is written, shared or kept cannot be seen from outside a rank."""

    # Whether whole tensors show anything more, if the subject is the sharded function alone.
    also_whole: ClassVar[bool] = True
    # One rank's share cannot decide these: its inputs may matter only on another.
    needs_all_ranks: ClassVar[frozenset[str]] = frozenset()

    def __init__(self) -> None:
        super().__init__()
        self._waived: set[Hashable] = set()

    def on_ranks(self, trial: RankTrial) -> Outcome:
        inside = list(self._in_ranks(trial)) if self.goes_inside(trial) else []
        is_alone = operator.behind(trial.subject.identity.call) is not None
        if inside and is_alone and not self.also_whole:
            return _merged(inside, None)
        whole = super().on_ranks(trial)
        return _merged(inside, self.refined(whole, inside)) if inside else whole

    def goes_inside(self, trial: Trial) -> bool:
        return True

    def refined(self, whole: Outcome, inside: list[Outcome]) -> Outcome:
        return whole

    def _in_ranks(self, trial: RankTrial) -> Iterator[Outcome]:
        self.left_to_whole: set[str] = set()
        for number, call in enumerate(audit(trial).calls):
            # The first case under a name is taken for the example, so each world size has its own.
            subject, name = [
                (vars(t).setdefault("name", next(_names)), number) for t in (trial.example, trial)
            ]
            for rank in self._leaders(trial, call):
                lead = Lead(
                    CHECKS[self.name],
                    call.cases[rank],
                    trial.case.steps,
                    subject,
                    name,
                    trial.executor.seed,
                    trial.domain.fixed,
                    trial.waiver,
                    trial.precision,
                    frozenset(self._waived),
                )
                outcome = self._led(trial, call, rank, lead)
                yield outcome
                if any(f.severity == "error" and not trial.is_waived(f) for f in outcome.findings):
                    return

    def _leaders(self, trial: RankTrial, call: Call) -> Sequence[int]:
        """On other variations, a rank that is drawn stands for those with shards of its shapes."""
        ranks = list(range(len(call.cases)))
        if trial.step is None or (trial.changes(_EVERY_RANK) and not trial.is_combined):
            return ranks
        trial.rng("leaders").scalars.shuffle(ranks)
        return sorted({tuple(s[r] for s in call.shapes.values()): r for r in ranks}.values())

    def _led(self, trial: RankTrial, call: Call, rank: int, lead: Lead) -> Outcome:
        trial.executor.heartbeat.beat()
        try:
            outcome: Any = call.group.lead(rank, lead, call.cases, call.patience)
        except RankFault as lost:
            return Outcome.of([finding_of(trial, lost.fault)], "", [lost.fault.message])
        if not isinstance(outcome, Outcome):
            return Outcome("inconclusive", f"in rank {rank}, {outcome or 'the backend raised'}")
        of_dtensors = call.sharded.declared.infers_results
        void = [f for f in outcome.findings if of_dtensors and f.code == "unversioned-tensor"]
        # The rules stay here, so a rank learns what is waived only once it has stopped at it.
        passed_over = [*void, *filter(trial.is_waived, outcome.findings)]
        if waived := set(map(fault_of, passed_over)) - lead.waived:
            self._waived |= waived
            return self._led(trial, call, rank, lead._replace(waived=lead.waived | waived))
        self.left_to_whole |= {f.code for f in outcome.findings} & self.needs_all_ranks
        findings = [
            with_note(finding, "rank", f"{rank} of {len(call.cases)}")
            for finding in outcome.findings
            if finding.code not in self.needs_all_ranks and finding not in void
            # The check has changed this rank's arguments alone, which the others may not take.
            if "raised" not in dict(finding.notes) or self.name == "compile"
            if not (trial.step and finding.code == "overdeclared-mutation")
        ]
        parts = (*outcome.skipped_parts, *([_NO_VERSIONS] if void else []))
        return dataclasses.replace(outcome, findings=tuple(findings), skipped_parts=parts)


class _Alias(_InEachRank):
    def goes_inside(self, trial: Trial) -> bool:
        return not (trial.step and trial.step.shared)


class _Memory(_InEachRank):
    also_whole, singles_only = False, True


class _Compile(_InEachRank):
    also_whole = False

    def __init__(self) -> None:
        super().__init__()
        self._has_operators = True

    def goes_inside(self, trial: Trial) -> bool:
        return self._has_operators or trial.changes(Change.SETTING | Change.MODE)

    def on_ranks(self, trial: RankTrial) -> Outcome:
        outcome = super().on_ranks(trial)
        if trial.step is None or outcome.status != "skipped":
            self._has_operators = outcome.status != "skipped"
        return outcome


class _Backward(_InEachRank):
    needs_all_ranks = frozenset({"missing-gradient", "gradient-shape", "detached-result"})

    def goes_inside(self, trial: Trial) -> bool:
        return not (trial.changes(Change.RESULTS_USED) or trial.is_combined)

    def refined(self, whole: Outcome, inside: list[Outcome]) -> Outcome:
        """Only a rank sees whether a result was marked as not differentiable."""
        is_marked = "detached-result" not in self.left_to_whole
        kept = (f for f in whole.findings if not (is_marked and f.code == "detached-result"))
        return dataclasses.replace(whole, findings=tuple(kept))


class _State(_InEachRank):
    def __init__(self) -> None:
        super().__init__()
        self._sizes = 0

    def on_ranks(self, trial: RankTrial) -> Outcome:
        self._sizes += trial.changes(Change.SIZE)
        if trial.changes(Change.SIZE) and self._sizes > _SIZES_FOR_STATE:
            return Outcome("skipped", "other sizes have been interleaved with the example's")
        return super().on_ranks(trial)

    def goes_inside(self, trial: Trial) -> bool:
        return trial.step is None or trial.changes(Change.SETTING | Change.MODE)

    def refined(self, whole: Outcome, inside: list[Outcome]) -> Outcome:
        """The generators that count are those of the ranks."""
        kept = (finding for finding in whole.findings if finding.code != "repeated-randomness")
        return dataclasses.replace(whole, findings=tuple(kept))


def _merged(inside: list[Outcome], whole: Outcome | None) -> Outcome:
    every = [*inside, *filter(None, [whole])]
    first = min(every, key=lambda one: ("inconclusive", "passed", "skipped").index(one.status))
    is_inside = first is not whole and first.status == "passed"
    parts = functools.reduce(lambda a, b: a | b, (dict.fromkeys(o.skipped_parts) for o in every))
    return Outcome(
        first.status,
        f"in each rank: {first.detail}" if is_inside else first.detail,
        tuple(finding for outcome in every for finding in outcome.findings),
        tuple(parts),
    )


_BY_NAME: dict[str, type[_OnWholeTensors]] = {
    "ranks": _Ranks,
    "streams": _Streams,
    "triton": _InEachRank,
    "mutation": _InEachRank,
    "alias": _Alias,
    "memory": _Memory,
    "backward": _Backward,
    "state": _State,
    "reference": _Reference,
    "laws": _Laws,
    "transforms": _Transforms,
    "compile": _Compile,
}
