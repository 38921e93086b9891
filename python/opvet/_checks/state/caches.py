"""Caches that go stale when a tensor is updated in place, as an optimiser updates a weight."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from opvet._checks.base import past_limit
from opvet._compare.comparator import Disagreement
from opvet._compare.trial import Trial
from opvet._core.case import Case
from opvet._core.copies import Copy, address_of, bytes_of, copy_all, overlaps_itself
from opvet._core.domain import other_values
from opvet._core.executor import Answer, Raised, Run
from opvet._core.key import Key
from opvet._core.observation import footprint_of
from opvet._model.finding import Finding, Severity
from opvet._model.prose import quoted

# A cache that is keyed by address can also go stale for a new tensor in recycled memory. Holding on
# to this many attempts forces other addresses.
_FRESH_ATTEMPTS = 6
# So many tensors are updated one at a time, and then all together.
_MOST_SINGLES = 6


def findings(trial: Trial, left_out: list[str]) -> Iterator[Finding]:
    others = _updates(trial)
    choices = [{key: others[key]} for key in list(others)[:_MOST_SINGLES]]
    left_out += past_limit("updates of {} alone, not with the others", list(others), _MOST_SINGLES)
    try:
        probe = _CacheProbe(trial)
    except Raised:
        return
    for changes in [*choices, others] if len(others) > _MOST_SINGLES else choices:
        try:
            finding = probe.recycled(changes) or probe.stale(changes)
        except Raised:  # Outside the domain.
            continue
        if finding:
            yield finding
            return
    with contextlib.suppress(Raised):
        yield from probe.after_inference()


def keyed_by_address(trial: Trial) -> Finding | None:
    for key, values in list(_updates(trial).items())[:_MOST_SINGLES]:
        with contextlib.suppress(Raised):
            if finding := _CacheProbe(trial).recycled({key: values}):
                return finding
    return None


def _updates(trial: Trial) -> dict[Key, Tensor]:
    free = trial.domain.tensors(trial.case).items()
    apart = {k: t for k, t in free if k not in trial.written and _is_apart(k, trial.case.tensors)}
    return other_values(apart, trial.rng("caches"))


def _is_apart(key: Key, tensors: Mapping[Key, Tensor]) -> bool:
    """Whether updating it changes nothing else."""
    tensor, others = tensors[key], (other for place, other in tensors.items() if place != key)
    if overlaps_itself(tensor):
        return False
    return not any(footprint_of(tensor).may_share_elements(footprint_of(o)) for o in others)


class _CacheProbe:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.comparator = trial, trial.comparator
        self._differs = trial.comparator.plain_difference
        self._held: list[object] = []  # So that no later call gets the same addresses.
        # A module's attributes carry over to the second call, unless any second call differs.
        self._carries = False
        if trial.subject.holders.modules:
            first, _ = self._call(trial.case)
            self._carries = not self._differs(self._call(trial.case, after=first)[1])

    def stale(self, changes: Mapping[Key, Tensor]) -> Finding | None:
        updated = self.trial.case.with_values(changes)
        before, after = self._updated_in_place(updated, changes)
        found = self._differs(after, self._fresh(updated, before))
        if not found:
            return None
        before, again = self._updated_in_place(updated, changes)
        if self._differs(again, after) or not self._differs(again, self._fresh(updated, before)):
            return None
        # If new tensors get the old answer too, the module may be meant to remember its first call.
        remembers = self._carries and not self._differs(
            self._call(updated, after=self._call(self.trial.case)[0])[1], after
        )
        message = f"{found.key} does not follow an in-place update of {quoted(changes)}"
        hint = "key the cache on the tensor's _version as well, and keep the tensor alive"
        return self._finding("warning" if remembers else "error", found, message, hint, changes)

    def recycled(self, changes: Mapping[Key, Tensor]) -> Finding | None:
        """A new tensor at the address of one that has been freed, as allocators arrange."""
        self._held.clear()
        updated = self.trial.case.with_values(changes)
        found = None
        for _ in range(2):
            before, after = self._in_the_same_memory(updated, changes)
            if not (found := after and self._differs(after, self._fresh(updated, before))):
                return None
            # Stale is what has not moved. Anything else is for the other checks to explain.
            if self._differs({found.key: after[found.key]}, before):
                return None
        assert found
        message = f"{found.key} is stale when a new {quoted(changes)} gets a freed one's address"
        hint = "a cache that is keyed by data_ptr() must keep the tensor alive"
        return self._finding("error", found, message, hint, changes)

    def after_inference(self) -> Iterator[Finding]:
        """What is cached during validation has no history, and training then reuses it."""
        trial = self.trial
        if trial.written or not self.comparator.has_gradients:
            return
        for mode in (torch.no_grad, torch.inference_mode):
            inputs = copy_all(trial.case.tensors)
            with mode():
                first = self.trial.executor.run(trial.case, inputs)
            when = f"after a call under {mode.__name__}"
            hint = "a tensor cached there is useless to autograd: cache only what needs no grad"
            try:
                run = self.trial.executor.run(
                    trial.case, inputs, after=first if self._carries else None
                )
            except Raised as raised:
                if mode is not torch.inference_mode or raised.deliberate:
                    raise
                message = f"{when}, a call that requires grad raises"
                yield trial.finding(
                    "stale-cache", "warning", message, raised=str(raised), hint=hint
                )
                return
            answer = self.comparator.answer_of(run)
            if found := self._differs(answer):
                # Two calls that both require grad tell a cache from state that moves on purpose.
                inputs = copy_all(trial.case.tensors)
                first = self._call(trial.case, inputs)[0]
                second = self._call(trial.case, inputs, first if self._carries else None)[1]
                if not self._differs(second):
                    message = f"{when}, {found.key} is another"
                    yield trial.finding(
                        "stale-cache", "warning", message, **found.evidence, hint=hint
                    )
                return

    def _finding(
        self,
        severity: Severity,
        found: Disagreement,
        message: str,
        hint: str,
        changes: Mapping[Key, Tensor],
    ) -> Finding:
        argument = next(iter(changes)) if len(changes) == 1 else None
        return self.trial.finding(
            "stale-cache",
            severity,
            message,
            argument=argument,
            at=found.key,
            **found.evidence,
            hint=hint,
        )

    def _in_the_same_memory(
        self, updated: Case, changes: Mapping[Key, Tensor]
    ) -> tuple[Answer, Answer]:
        """The second answer is empty if the operator has kept the first tensors alive."""
        old, new = ({n: _bytes(s.leaves[n]) for n in changes} for s in (self.trial.case, updated))
        if any(old[key].shape != new[key].shape for key in changes):
            return {}, {}
        memory = {key: contents.clone() for key, contents in old.items()}
        self._held.append(memory)

        def call(case: Case) -> tuple[Answer, list[weakref.ref[torch.UntypedStorage]]]:
            # A storage of its own over each, whose end shows that nothing refers to it any more.
            lent = {
                address_of(case.leaves[key]): _second_storage(contents)
                for key, contents in memory.items()
            }
            run = self.trial.executor.run(case, copy_all(case.tensors, lent))
            return self.comparator.answer_of(run), list(map(weakref.ref, lent.values()))

        before, storages = call(self.trial.case)
        if any(storage() is not None for storage in storages):
            return before, {}
        for key, contents in new.items():
            memory[key].copy_(contents)
        return before, call(updated)[0]

    def _updated_in_place(
        self, updated: Case, changes: Mapping[Key, Tensor]
    ) -> tuple[Answer, Answer]:
        inputs = copy_all(self.trial.case.tensors)
        first, before = self._call(self.trial.case, inputs)
        with torch.no_grad():
            for key, values in changes.items():
                inputs[key].tensor.copy_(values)
        if written := self.trial.written:
            inputs |= {k: copy for k, copy in copy_all(updated.tensors).items() if k in written}
        return before, self._call(updated, inputs, first if self._carries else None)[1]

    def _fresh(self, updated: Case, before: Answer) -> Answer:
        for _ in range(_FRESH_ATTEMPTS):
            answer = self._call(updated)[1]
            if self._differs(answer, before):
                break
        return answer

    def _call(
        self, case: Case, inputs: Mapping[Key, Copy] | None = None, after: Run | None = None
    ) -> tuple[Run, Answer]:
        run = self.trial.executor.run(case, inputs, after=after)
        self._held.append(run)
        return run, self.comparator.answer_of(run)


def _second_storage(contents: Tensor) -> torch.UntypedStorage:
    """DLPack exports only from the current device."""
    with torch.cuda.device_of(contents):
        return torch.from_dlpack(contents).untyped_storage()


def _bytes(tensor: Tensor) -> Tensor:
    return bytes_of(tensor.untyped_storage())
