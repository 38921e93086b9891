"""Runs the user's reference in the kernel's dtype and in a wider one, and lines up the answers."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from opvet._checks.baseline import Answer, gradient_key
from opvet._checks.trial import Trial
from opvet._hooks import tree
from opvet._hooks.records import Snapshot
from opvet._subject import modules
from opvet._subject.copies import copy_all
from opvet._subject.precision import widen, wider
from opvet._subject.sample import Sample
from opvet._subject.subject import BackwardRaised, Raised, Run, Subject


@dataclass(frozen=True)
class Answers:
    """Under the kernel's names. `peer` and `truth` have the same ones, and `kernel` those too."""

    kernel: Answer
    peer: Answer  # The reference in the kernel's dtype.
    truth: Answer
    miscount: str | None  # Set if the two return different numbers of tensors.


class Reference:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.baseline = trial, trial.baseline
        self.results = list(tree.tensors_in(trial.observation.run.output, "result"))
        self.truth_name = "the reference"
        self._miscount: str | None = None

    def answers(self, sample: Sample, kernel: Answer) -> Answers:
        """Raises what the reference raises, if it takes the sample in no dtype."""
        truth = None
        coarsest = self.baseline.coarsest
        for narrowest in dict.fromkeys([torch.float32, coarsest]):
            with contextlib.suppress(Raised):
                truth = self._answer(widen(sample, narrowest), wider(narrowest))
                self.truth_name = f"the reference in {str(wider(narrowest)).removeprefix('torch.')}"
                break
        try:
            peer = self._answer(sample, None)
        except Raised:
            if truth is None:
                raise
            peer = {name: t.to(kernel[name].dtype) for name, t in truth.items() if name in kernel}
        truth = peer if truth is None else truth
        # An argument that only the reference writes is compared with what it was.
        kernel = {f"{name} (written)": t for name, t in sample.tensors.items()} | kernel
        names = [name for name in truth if name in peer and name in kernel]
        return Answers(
            kernel, {n: peer[n] for n in names}, {n: truth[n] for n in names}, self._miscount
        )

    def _answer(self, sample: Sample, dtype: torch.dtype | None) -> Answer:
        inputs = copy_all(sample.tensors)
        snapshot = Snapshot({name: copy.tensor for name, copy in inputs.items()})
        run = self._subject(dtype).run(sample, inputs)
        theirs = list(tree.tensors_in(run.output, "result"))
        # A reference may return what an in-place kernel only writes, and the reverse.
        if theirs and self.results and len(theirs) != len(self.results):
            self._miscount = f"it returns {len(self.results)} tensors, the reference {len(theirs)}"
        names = dict(zip(self.results, theirs, strict=False))
        tensors = {ours: run.results[name] for ours, name in names.items()}
        for write in snapshot.finish({}).writes:
            tensors[f"{write.argument} (written)"] = inputs[write.argument].tensor
        answer = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        with contextlib.suppress(BackwardRaised):  # A reference for the forward alone.
            answer.update(self._gradients(run, names))
        return answer

    def _gradients(self, run: Run, names: Mapping[str, str]) -> Answer:
        cotangents = {}
        for ours, cotangent in self.baseline.cotangents().items():
            result = run.differentiable.get(names.get(ours, ours))
            if result is None or result.shape != cotangent.shape:
                return {}
            cotangents[names.get(ours, ours)] = cotangent.to(result.dtype)
        wanted = [k for k, c in run.inputs.items() if c.leaf.requires_grad and c.leaf.is_leaf]
        if not cotangents or not wanted:
            return {}
        arguments = {
            name for name, _ in (*self.trial.sample.positional, *self.trial.sample.keywords)
        }
        return {
            gradient_key(name): torch.zeros_like(run.inputs[name].leaf) if found is None else found
            for name, found in run.backward(cotangents, wanted).items()
            # A reference need not use the module's parameters: it may have its own.
            if found is not None or self.trial.sample.owners[name] in arguments
        }

    def _subject(self, dtype: torch.dtype | None) -> Subject:
        subject, reference = self.trial.subject, self.trial.reference
        assert reference is not None
        if not isinstance(reference, nn.Module):
            return subject.calling(reference)

        def with_lent_tensors(*args: Any, **kwargs: Any) -> Any:
            """A module gets the checked module's tensors where the names and shapes match."""
            module = subject.identity.module
            ours = modules.own_tensors(module) if module is not None else {}
            tensors = {
                name: ours[name]
                if name in ours and ours[name].shape == t.shape
                else _copy(t, dtype)
                for name, t in modules.own_tensors(reference).items()
            }
            return torch.func.functional_call(reference, tensors, args, kwargs)

        return subject.calling(with_lent_tensors)


def _copy(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    wanted = dtype if dtype and tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(wanted, copy=True)
