"""Do results share memory with inputs, each other or an earlier call's results only as declared?"""

from collections.abc import Iterator

from opvet._checks.trial import Outcome, Trial, counted
from opvet._hooks import tree
from opvet._hooks.records import Footprint, Snapshot
from opvet._hooks.violations import alias_finding
from opvet._model.finding import Finding
from opvet._numerics.nearby import nearby
from opvet._subject.differentiable import with_values
from opvet._subject.observation import footprint_of
from opvet._subject.subject import ForwardRaised


def run(trial: Trial) -> Outcome:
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
    findings = [*_undeclared(trial), *_reused(trial)]
    return Outcome.of(findings, covered, seen.blind_spots + unreadable)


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
