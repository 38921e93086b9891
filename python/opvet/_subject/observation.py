"""One forward under the hooks: what each call, and the whole, did to its arguments."""

import dataclasses
from dataclasses import dataclass

from torch import Tensor
from torch.library import CustomOpDef

from opvet import _native
from opvet._hooks import tree
from opvet._hooks.recording import recording
from opvet._hooks.records import Call, Footprint, Snapshot
from opvet._subject.copies import copy_all
from opvet._subject.sample import Sample
from opvet._subject.subject import Run, Subject


@dataclass(frozen=True)
class Observation:
    run: Run
    calls: list[Call]  # Inner ones first. The last is the subject, taken as a plain callable.
    blind_spots: list[str]  # Why a write or an alias could have gone unseen.

    def input_at(self, footprint: Footprint) -> str | None:
        """The subject's input that holds this memory."""
        for name, copy in self.run.inputs.items():
            if footprint.may_share_elements(footprint_of(copy.tensor)):
                return name
        return None


def footprint_of(tensor: Tensor) -> Footprint:
    return _native.load().Footprint(tensor)


def observe(subject: Subject, sample: Sample) -> Observation:
    inputs = copy_all(sample.tensors)
    snapshot = Snapshot({name: copy.tensor for name, copy in inputs.items()})
    with recording() as inner:
        run = subject.run(sample, inputs)

    # A callable has no schema. It may do what the operators and Functions that it calls declare.
    declared = [w.footprint for call in inner.calls for w in call.effects.writes if w.declared]
    writable = [
        any(write.may_share_elements(mine) or write.same_view(mine) for write in declared)
        for mine in map(footprint_of, snapshot.tensors.values())
    ]
    effects = snapshot.finish(tree.tensors_in(run.output, "result"), writable)
    untracked = [
        alias.footprint
        for call in inner.calls
        for alias in call.effects.aliases
        if alias.declared and not alias.tracked
    ]
    aliases = tuple(
        dataclasses.replace(
            a, declared=a.declared or any(map(a.footprint.shares_storage, untracked))
        )
        for a in effects.aliases
    )
    effects = dataclasses.replace(effects, aliases=aliases)
    whole = Call("callable", subject.name, False, subject.identity.location, effects)
    unreadable = [
        f"the memory of `{name}` cannot be read"
        for name, tensor in snapshot.tensors.items()
        if not footprint_of(tensor).known
    ]
    unseen = inner.blind_spots
    if isinstance(subject.identity.call, CustomOpDef) and not (inner.calls or unseen):
        unseen = ["the call went past torch's dispatcher, so it was not held to its schema"]
    return Observation(run, [*inner.calls, whole], unseen + unreadable)
