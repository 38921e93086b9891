"""How an operator treats the random generators."""

from collections.abc import Iterator

from opvet._checks import comparing
from opvet._checks.baseline import Answer, backward_answer
from opvet._checks.chance import depends_on_seed
from opvet._checks.trial import Trial
from opvet._model.finding import Finding
from opvet._subject.randomness import RandomState
from opvet._subject.subject import Raised


def findings(trial: Trial) -> Iterator[Finding]:
    subject, baseline = trial.subject, trial.baseline
    has_backward = not baseline.backward_error and bool(baseline.cotangents())
    seeds = [subject.random_state(trial.seed + offset) for offset in (1, 2)]

    def backward_from(state: RandomState) -> Answer:
        run = subject.run(trial.sample)
        state.restore()
        return backward_answer(run, baseline.cotangents())

    def left_by(phase: str, state: RandomState) -> RandomState:
        backward_from(state) if phase == "backward" else subject.run(trial.sample, random=state)
        return subject.random_state()

    try:
        is_random = depends_on_seed(baseline, trial.seed)
        # Where forward is not random, what backward draws is its own, as in stochastic rounding.
        redrawn = is_random and has_backward
        if found := redrawn and comparing.confirmed(baseline, lambda: backward_from(seeds[0])):
            hint = "save the mask, or the generator's state, in forward, and use it in backward"
            yield Finding(
                code="unreplayed-randomness",
                severity="error",
                message=f"{found.name} depends on random numbers that forward did not use",
                subject=subject.name,
                argument=comparing.input_behind(trial, found.name),
                location=subject.backward_location,
                notes=(*comparing.evidence(found), ("hint", hint)),
            )
            return
        apart = [not same for same in seeds[0].agreement(seeds[1])]
        for phase in ("forward", "backward")[: 1 + has_backward]:
            together = left_by(phase, seeds[0]).agreement(left_by(phase, seeds[1]))
            if any(map(all, zip(apart, together, strict=False))):
                yield _repeated(trial, phase, "sets a global generator, and does not put it back")
                return
        if is_random and not subject.draws_random_numbers(trial.sample):
            yield _repeated(trial, "forward", "draws random numbers, and advances no generator")
    except Raised:  # Other random numbers have led outside the domain.
        return


def _repeated(trial: Trial, phase: str, what: str) -> Finding:
    subject = trial.subject
    return Finding(
        code="repeated-randomness",
        severity="warning",
        message=f"{phase} {what}, so later calls draw the same numbers again",
        subject=subject.name,
        location=subject.backward_location if phase == "backward" else subject.identity.location,
        notes=(("hint", "draw a seed from the global generator, and replay it in a private one"),),
    )
