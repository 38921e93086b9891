"""Caches that go stale when a tensor is updated in place, as an optimiser updates a weight."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from opvet._checks import comparing
from opvet._checks.baseline import Answer, Disagreement
from opvet._checks.trial import Trial
from opvet._model.finding import Finding
from opvet._subject.copies import Copy, copy_all
from opvet._subject.differentiable import with_values
from opvet._subject.observation import footprint_of
from opvet._subject.sample import Sample
from opvet._subject.subject import Raised, Run
from opvet._vary.variation import MOST_SINGLES, listed

# A cache that is keyed by address can also go stale for a new tensor in recycled memory. Holding on
# to this many attempts forces other addresses.
_FRESH_ATTEMPTS = 6


def findings(trial: Trial) -> Iterator[Finding]:
    tensors = trial.sample.tensors
    others = comparing.other_values(
        {k: v for k, v in tensors.items() if k not in trial.written and _is_apart(k, tensors)},
        trial.dice("caches"),
    )
    choices = [{name: others[name]} for name in list(others)[:MOST_SINGLES]]
    try:
        bench = _Bench(trial)
    except Raised:
        return
    for changes in choices + [others] * (len(others) > MOST_SINGLES):
        try:
            finding = bench.stale(changes)
        except Raised:  # Outside the domain.
            continue
        if finding:
            yield finding
            return


def _is_apart(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """Whether updating it changes nothing else."""
    tensor, others = tensors[name], (other for key, other in tensors.items() if key != name)
    if tensor.layout != torch.strided or tensor.is_nested or 0 in tensor.stride():
        return False
    return not any(footprint_of(tensor).may_share_elements(footprint_of(o)) for o in others)


class _Bench:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.subject, self.baseline = trial, trial.subject, trial.baseline
        self._alive: list[Run] = []
        # A module's attributes carry over to the second call, unless any second call differs.
        self._carries = False
        if self.subject.has_modules:
            first, _ = self._call(trial.sample)
            self._carries = not self._differs(
                self._call(trial.sample, after=first)[1], self.baseline.answer
            )

    def stale(self, changes: Mapping[str, Tensor]) -> Finding | None:
        self._alive.clear()
        updated = with_values(self.trial.sample, changes)
        before, after = self._updated_in_place(updated, changes)
        found = self._differs(after, self._fresh(updated, before))
        if not found:
            return None
        before, again = self._updated_in_place(updated, changes)
        if self._differs(again, after) or not self._differs(again, self._fresh(updated, before)):
            return None
        # If new tensors get the old answer too, the module may be meant to remember its first call.
        remembers = self._carries and not self._differs(
            self._call(updated, after=self._call(self.trial.sample)[0])[1], after
        )
        hint = "key the cache on the tensor's _version as well, and keep the tensor alive"
        return Finding(
            code="stale-cache",
            severity="warning" if remembers else "error",
            message=f"{found.name} does not follow an in-place update of "
            + listed(f"`{name}`" for name in changes),
            subject=self.subject.name,
            argument=next(iter(changes)) if len(changes) == 1 else None,
            location=comparing.place_of(self.trial, found.name),
            notes=(*comparing.evidence(found), ("hint", hint)),
        )

    def _updated_in_place(
        self, updated: Sample, changes: Mapping[str, Tensor]
    ) -> tuple[Answer, Answer]:
        inputs = copy_all(self.trial.sample.tensors)
        first, before = self._call(self.trial.sample, inputs)
        with torch.no_grad():
            for name, values in changes.items():
                inputs[name].tensor.copy_(values)
        if written := self.trial.written:
            inputs |= {k: copy for k, copy in copy_all(updated.tensors).items() if k in written}
        return before, self._call(updated, inputs, first if self._carries else None)[1]

    def _fresh(self, updated: Sample, before: Answer) -> Answer:
        for _ in range(_FRESH_ATTEMPTS):
            answer = self._call(updated)[1]
            if self._differs(answer, before):
                break
        return answer

    def _call(
        self, sample: Sample, inputs: Mapping[str, Copy] | None = None, after: Run | None = None
    ) -> tuple[Run, Answer]:
        run = self.subject.run(sample, inputs, after=after)
        self._alive.append(run)
        return run, {k: v.detach().clone() for k, v in self.baseline.answer_of(run).items()}

    def _differs(self, actual: Answer, expected: Answer) -> Disagreement | None:
        return comparing.plain_difference(actual, expected, self.baseline.coarsest)
