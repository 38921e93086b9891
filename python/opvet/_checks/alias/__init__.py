"""Do results share memory with inputs, each other or an earlier call's results only as declared?"""

from collections.abc import Iterator

from opvet._checks.alias import twice
from opvet._checks.trial import Outcome, Trial, counted
from opvet._hooks import tree
from opvet._hooks.records import Footprint, Snapshot
from opvet._hooks.violations import alias_finding
from opvet._model.finding import Finding
from opvet._numerics.nearby import nearby
from opvet._subject.differentiable import with_values
from opvet._subject.observation import footprint_of
from opvet._subject.subject import ForwardRaised

_TORCHS_VERDICT = "may not alias any inputs to this custom operator"


def run(trial: Trial) -> Outcome:
    if trial.variation and trial.variation.twice:
        return twice.run(trial, *trial.variation.twice)
    seen = trial.observation
    results = tree.tensors_in(seen.run.output, "result")
    unreadable = [
        f"the memory of `{name}` cannot be found"
        for name, result in results.items()
        if not footprint_of(result).known
    ]
    covered = f"{counted(len(results), 'result')} traced"
    if shared := [f"{a.result} with {a.source}" for a in seen.calls[-1].effects.aliases]:
        covered += f"; shared as declared: {', '.join(shared[:4])}{', ...' * (len(shared) > 4)}"
    # On a variation, the state check sees a buffer that is reused.
    findings = [*_undeclared(trial), *(() if trial.variation else _reused(trial))]
    return Outcome.of(findings, covered, seen.blind_spots + unreadable)


def stopped_by_torch(trial: Trial, raised: ForwardRaised) -> Outcome | None:
    """custom_op raises on an alias. That is PyTorch's verdict, not the operator's refusal."""
    if _TORCHS_VERDICT not in str(raised.error):
        return None
    finding = Finding(
        code="undeclared-alias",
        severity="error",
        message="a result shares memory with an argument or another result, so custom_op raises",
        subject=trial.subject.name,
        location=trial.subject.identity.location,
        notes=(
            (
                "hint",
                "return a clone, also from a shortcut that has nothing to do: contiguous(), "
                "reshape() and to() may return the input itself",
            ),
        ),
    )
    return Outcome.of([finding], "")


def _undeclared(trial: Trial) -> Iterator[Finding]:
    """Each alias is blamed on the innermost call that hides it."""
    seen = trial.observation
    blamed: list[Footprint] = []
    for call in seen.calls:
        found = [
            alias
            for alias in call.effects.aliases
            if not alias.declared
            # What PyTorch does with its own temporaries is not the user's to fix.
            and (not call.builtin or seen.input_at(alias.footprint))
        ]
        for alias in found:
            if not any(map(alias.footprint.shares_storage, blamed)):
                yield alias_finding(call, alias)
            blamed.append(alias.footprint)


def _reused(trial: Trial) -> Iterator[Finding]:
    """Two calls, with other values. The first one's results are alive, so no memory is free."""
    subject, identity = trial.subject, trial.subject.identity
    moved = nearby(trial.sample.tensors, trial.dice("alias"))
    try:
        first = subject.run(trial.sample)
        snapshot = Snapshot(tree.tensors_in(first.output, "result"))
        second = subject.run(with_values(trial.sample, moved))
    except ForwardRaised:
        return
    effects = snapshot.finish(tree.tensors_in(second.output, "result"))
    overwritten = {write.argument for write in effects.writes}
    for alias in effects.aliases:
        # Handing out one constant is harmless, unless a schema has promised fresh memory.
        promised = identity.operator is not None
        if alias.source_is_result or not (alias.source in overwritten or promised):
            continue
        harm = ", which that call overwrote" if alias.source in overwritten else ""
        yield Finding(
            code="reused-result",
            severity="error",
            message=f"`{alias.result}` is the same memory as an earlier call's result{harm}",
            subject=subject.name,
            location=identity.location,
            notes=(("hint", "allocate each result afresh, or return a clone of the buffer"),),
        )
        return
