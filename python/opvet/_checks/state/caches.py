"""Caches that go stale when a tensor is updated in place, as an optimiser updates a weight."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from opvet._checks import comparing
from opvet._checks.baseline import Answer, Disagreement
from opvet._checks.trial import Trial
from opvet._model.finding import Finding, Severity
from opvet._subject.copies import Copy, bytes_of, copy_all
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
            finding = bench.recycled(changes) or bench.stale(changes)
        except Raised:  # Outside the domain.
            continue
        if finding:
            yield finding
            return
    with contextlib.suppress(Raised):
        yield from bench.after_inference()


def _is_apart(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """Whether updating it changes nothing else."""
    tensor, others = tensors[name], (other for key, other in tensors.items() if key != name)
    if tensor.layout != torch.strided or tensor.is_nested or 0 in tensor.stride():
        return False
    return not any(footprint_of(tensor).may_share_elements(footprint_of(o)) for o in others)


class _Bench:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.subject, self.baseline = trial, trial.subject, trial.baseline
        self._held: list[object] = []  # So that no later call gets the same addresses.
        # A module's attributes carry over to the second call, unless any second call differs.
        self._carries = False
        if self.subject.has_modules:
            first, _ = self._call(trial.sample)
            self._carries = not self._differs(
                self._call(trial.sample, after=first)[1], self.baseline.answer
            )

    def stale(self, changes: Mapping[str, Tensor]) -> Finding | None:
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
        message = f"{found.name} does not follow an in-place update of {_quoted(changes)}"
        hint = "key the cache on the tensor's _version as well, and keep the tensor alive"
        return self._finding("warning" if remembers else "error", found, message, hint, changes)

    def recycled(self, changes: Mapping[str, Tensor]) -> Finding | None:
        """A new tensor at the address of one that has been freed, as allocators arrange."""
        self._held.clear()
        updated = with_values(self.trial.sample, changes)
        found = None
        for _ in range(2):
            before, after = self._in_the_same_memory(updated, changes)
            if not (found := after and self._differs(after, self._fresh(updated, before))):
                return None
            # Stale is what has not moved. Anything else is for the other checks to explain.
            if self._differs({found.name: after[found.name]}, before):
                return None
        assert found
        message = f"{found.name} is stale when a new {_quoted(changes)} gets a freed one's address"
        hint = "a cache that is keyed by data_ptr() must keep the tensor alive"
        return self._finding("error", found, message, hint, changes)

    def after_inference(self) -> Iterator[Finding]:
        """What is cached during validation has no history, and training then reuses it."""
        trial = self.trial
        if trial.written or self.baseline.backward_error or not self.baseline.cotangents():
            return
        for mode in (torch.no_grad, torch.inference_mode):
            inputs = copy_all(trial.sample.tensors)
            with mode():
                first = self.subject.run(trial.sample, inputs)
            when = f"after a call under {mode.__name__}"
            hint = "a tensor cached there is useless to autograd: cache only what needs no grad"
            try:
                run = self.subject.run(trial.sample, inputs, after=first if self._carries else None)
            except Raised as raised:
                if "nference tensor" not in str(raised):
                    raise
                message = f"{when}, a call that requires grad raises"
                yield self._warning(message, (("raised", str(raised)), ("hint", hint)))
                return
            answer = self.baseline.answer_of(run)
            if found := self._differs(answer, self.baseline.answer):
                # Two calls that both require grad tell a cache from state that moves on purpose.
                inputs = copy_all(trial.sample.tensors)
                first = self._call(trial.sample, inputs)[0]
                second = self._call(trial.sample, inputs, first if self._carries else None)[1]
                if not self._differs(second, self.baseline.answer):
                    notes = (*comparing.evidence(found), ("hint", hint))
                    yield self._warning(f"{when}, {found.name} is another", notes)
                return

    def _warning(self, message: str, notes: tuple[tuple[str, str], ...]) -> Finding:
        return Finding(
            code="stale-cache",
            severity="warning",
            message=message,
            subject=self.subject.name,
            location=self.subject.identity.location,
            notes=notes,
        )

    def _finding(
        self,
        severity: Severity,
        found: Disagreement,
        message: str,
        hint: str,
        changes: Mapping[str, Tensor],
    ) -> Finding:
        return Finding(
            code="stale-cache",
            severity=severity,
            message=message,
            subject=self.subject.name,
            argument=next(iter(changes)) if len(changes) == 1 else None,
            location=comparing.place_of(self.trial, found.name),
            notes=(*comparing.evidence(found), ("hint", hint)),
        )

    def _in_the_same_memory(
        self, updated: Sample, changes: Mapping[str, Tensor]
    ) -> tuple[Answer, Answer]:
        """The second answer is empty if the operator has kept the first tensors alive."""
        old, new = ({n: _bytes(s.values[n]) for n in changes} for s in (self.trial.sample, updated))
        if any(old[name].shape != new[name].shape for name in changes):
            return {}, {}
        memory = {name: contents.clone() for name, contents in old.items()}
        self._held.append(memory)

        def call(sample: Sample) -> tuple[Answer, list[weakref.ref[torch.UntypedStorage]]]:
            # A storage of its own over each, whose end shows that nothing refers to it any more.
            lent = {
                sample.values[name].untyped_storage().data_ptr(): torch.from_dlpack(
                    contents
                ).untyped_storage()
                for name, contents in memory.items()
            }
            run = self.subject.run(sample, copy_all(sample.tensors, lent))
            return _cloned(self.baseline.answer_of(run)), list(map(weakref.ref, lent.values()))

        before, storages = call(self.trial.sample)
        if any(storage() is not None for storage in storages):
            return before, {}
        for name, contents in new.items():
            memory[name].copy_(contents)
        return before, call(updated)[0]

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
        self._held.append(run)
        return run, _cloned(self.baseline.answer_of(run))

    def _differs(self, actual: Answer, expected: Answer) -> Disagreement | None:
        return comparing.plain_difference(actual, expected, self.baseline.coarsest)


def _bytes(tensor: Tensor) -> Tensor:
    return bytes_of(tensor.untyped_storage())


def _cloned(answer: Answer) -> Answer:
    return {name: tensor.detach().clone() for name, tensor in answer.items()}


def _quoted(names: Iterable[str]) -> str:
    return listed(f"`{name}`" for name in names)
