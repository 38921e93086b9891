"""Does it keep the declared laws, or on other cases those that it obeys on the example?"""

from collections.abc import Iterator

from opvet._checks.base import OTHER_BRANCHES, Check, Outcome
from opvet._checks.laws import masks
from opvet._checks.laws.declared import DeclaredLaw
from opvet._checks.laws.experiments import Departure, ExperimentRunner
from opvet._checks.laws.inferred import InferredLaws
from opvet._compare.trial import Trial
from opvet._core.case import Change, Step
from opvet._core.conventions import Convention
from opvet._core.domain import Domain
from opvet._core.key import Key
from opvet._model.finding import Finding, Severity, demoted
from opvet._model.laws import Causal, Independent, Law, Packed
from opvet._model.prose import percent

_SHAPES = Change.SIZE | Change.HUGE | Change.DTYPE | Change.VALUES
# A setting that changes this share of a slice has chosen another operator, and is no leak.
_ANOTHER_OPERATOR = 0.25
_MAY_LIFT = "the setting may lift the law; if so, name it in `fixed`"
_OUTSIDE = Outcome("skipped", "outside its domain a kernel owes no law")
_INFERRED_HINT = (
    "look at the last block, and at what is chosen by size; if this is by design, pass "
    'ignore=["laws"], or declare the laws that do hold'
)


class LawsCheck(Check):
    """Infers them. A large example and its smaller copy each have their own."""

    name = "laws"
    wanted = _SHAPES
    small_first = True

    def __init__(self) -> None:
        self._inferred: dict[Domain, InferredLaws | None] = {}
        self._has_warned = False

    def wants(self, trial: Trial, step: Step) -> bool:
        is_wanted = step.kind == "defaults" or (not step.doubt and super().wants(trial, step))
        return trial.reference is None and is_wanted

    def run(self, trial: Trial) -> Outcome:
        if trial.reference is not None:
            return Outcome("skipped", "none is declared, and a reference says more than any would")
        is_plain = all(step.kind == "defaults" for step in trial.case.steps)
        if is_plain and (ignored := list(masks.findings(trial))):
            return Outcome.of(ignored, "")
        if trial.domain.doubt(trial.case) or (trial.step and not trial.changes(_SHAPES)):
            return _OUTSIDE
        if trial.domain not in self._inferred:
            is_random = trial.executor.draws_random_numbers(trial.example.case)
            self._inferred[trial.domain] = None if is_random else InferredLaws(trial.example)
        if (inferred := self._inferred[trial.domain]) is None:
            return Outcome("skipped", "none is declared, and the operator is random")
        if not trial.step:
            forms = (form for form in inferred.forms if not form.is_range)
            if not (laws := "; ".join(map(str, [*inferred.axes, *forms]))):
                return Outcome("skipped", "none is declared, and the example shows none")
            return Outcome("skipped", f"inferred, and held to no other case: {laws}", basis=laws)
        found = not self._has_warned and inferred.broken(trial)
        if isinstance(found, bool):
            return Outcome("passed" if found else "skipped", "")
        self._has_warned, (law, departure) = True, found
        message = f"on the example {law}, and here that does not hold"
        return Outcome.of([_finding(trial, "warning", message, departure, _INFERRED_HINT)], "")


class DeclaredLawsCheck(Check):
    """It takes the place of the other once a law is declared."""

    name = "laws"
    wanted = _SHAPES | OTHER_BRANCHES

    def __init__(self) -> None:
        self._declared: dict[Domain, list[DeclaredLaw]] = {}

    def wants(self, trial: Trial, step: Step) -> bool:
        lifted = step.needs_reference and trial.reference is not None
        return (lifted or not step.doubt) and super().wants(trial, step)

    def run(self, trial: Trial) -> Outcome:
        if trial.domain.doubt(trial.case, reference_accepts=trial.reference is not None):
            return _OUTSIDE
        if trial.domain not in self._declared:
            example = ExperimentRunner(trial.example)
            self._declared[trial.domain] = [DeclaredLaw(law, example) for law in trial.laws]
        runner, findings, held, doubts = ExperimentRunner(trial), [], [], []
        settings = list(_changed_settings(trial))
        for declared in self._declared[trial.domain]:
            law = declared.law
            if any(_is_about(key, law) for key in settings):
                continue
            found = declared.departure(runner)
            if isinstance(found, str):
                doubts.append(f"{law!r}: {found}")
            elif found is None:
                held.append(repr(law))
            else:
                finding = _finding(trial, "error", f"{law!r} does not hold", found, _hint(law))
                is_lifted = settings and found.share > _ANOTHER_OPERATOR
                findings.append(demoted(finding, _MAY_LIFT) if is_lifted else finding)
        if trial.step and not (findings or held):
            return Outcome("skipped", "no law applies")
        return Outcome.of(findings[:1], ", ".join(held), [] if trial.step else doubts)


def _changed_settings(trial: Trial) -> Iterator[Key]:
    usual = {**trial.domain.omitted(trial.example.case), **trial.example.case.leaves}
    for key, value in trial.case.leaves.items():
        is_setting = type(value) in (bool, str) or (
            type(value) is int and Convention.AXIS.fits(key)
        )
        if is_setting and (type(usual.get(key)) is not type(value) or usual[key] != value):
            yield key


def _is_about(setting: Key, law: Law) -> bool:
    """Whether its name says that it moves the law's axis, or turns the law off."""
    moves = Convention.AXIS.fits(setting) or Convention.LAYOUT.fits(setting)
    return moves or (
        not isinstance(law, Independent | Packed) and Convention.DIRECTION.fits(setting)
    )


def _hint(law: Law) -> str:
    if isinstance(law, Independent) and law.bitwise:
        return "is a split, a tile or an algorithm chosen by the size of the batch?"
    if isinstance(law, Independent):
        return "look at the strides between slices, the last block, and any statistic of the whole"
    if isinstance(law, Causal):
        return "look at the mask on the diagonal and in the last block, and at the padding"
    if isinstance(law, Packed):
        return "is the state, the mask or the position reset at the start of each segment?"
    return "is the returned state that of the last step, and is the given one used throughout?"


def _finding(
    trial: Trial, severity: Severity, message: str, found: Departure, hint: str
) -> Finding:
    return trial.finding(
        "broken-law",
        severity,
        message,
        argument=None if found.key.role == "result" else found.key.input,
        at=found.key,
        cases=found.cases,
        error=f"{percent(found.share)} of a slice" if found.share != 1 else None,
        worst=found.worst,
        hint=hint,
    )
