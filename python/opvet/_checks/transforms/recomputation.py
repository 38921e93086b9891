"""Autocast and activation checkpointing, under which forward and backward run in other settings."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from opvet._checks.baseline import Answer, Baseline, gradient_key
from opvet._checks.chance import depends_on_seed
from opvet._checks.transforms.pure import Inapplicable, Pure, Undecidable
from opvet._checks.wording import backward_failure
from opvet._model.finding import Finding
from opvet._subject.autograd_graph import nodes_behind
from opvet._subject.randomness import RandomState
from opvet._subject.subject import BackwardRaised, ForwardRaised, blaming

# It has float32's range, so nothing overflows that did not before.
_AUTOCAST_DTYPE = torch.bfloat16
_AUTOCAST_HINT = "decorate forward with torch.amp.custom_fwd, and backward with custom_bwd"
_CHECKPOINT_HINT = (
    "forward runs twice here: draw random numbers from torch's own generator, keep no state "
    "between calls, and read ctx.saved_tensors once"
)


def autocast(pure: Pure) -> Iterator[Finding]:
    """Forward inside the region and backward outside it, as in training."""
    trial, baseline = pure.trial, pure.baseline
    devices = {t.device.type for t in trial.sample.tensors.values() if t.dtype == torch.float32}
    device = max(devices, key=lambda kind: kind != "cpu", default=None)
    if device is None or not torch.amp.is_autocast_available(device):
        raise Inapplicable
    plain = baseline.cotangents()

    def in_region(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device, _AUTOCAST_DTYPE):
            return trial.subject.identity.call(*args, **kwargs)

    def alike(name: str, cotangent: Tensor) -> Tensor:
        if name not in plain or not plain[name].is_same_size(cotangent):
            raise Undecidable("the results are of another shape")
        return plain[name].to(cotangent.dtype)

    subject = trial.subject.calling(in_region)
    cast = Baseline(subject, trial.sample, baseline.written, trial.dice("autocast"), alike)
    if cast.backward_error and not baseline.backward_error:
        yield _failure(pure, cast.backward_error, "forward ran under autocast", _AUTOCAST_HINT)
        return
    coarse = baseline.as_coarse_as(_AUTOCAST_DTYPE)
    if not any(coarse.disagreements(cast.answer)):
        return
    # A gradient that cancels to zero, as a bias's before a norm does, is all rounding. Only runs
    # under autocast show how much of that there is.
    beyond_rounding = cast.as_coarse_as(_AUTOCAST_DTYPE).disagreements(baseline.answer)
    answer = {found.name: cast.answer[found.name] for found in beyond_rounding}
    for finding in pure.compare("autocast", answer, _AUTOCAST_HINT, coarse):
        if depends_on_seed(baseline, trial.seed):
            raise Undecidable("the operator is random, and may draw otherwise in another dtype")
        yield finding


def checkpoint(pure: Pure) -> Iterator[Finding]:
    yield from _checkpointed(pure, "checkpointing", reentrant=False)


def reentrant_checkpoint(pure: Pure) -> Iterator[Finding]:
    # It works only with backward(), which would add to the .grad of a captured parameter.
    run = pure.trial.subject.run(pure.trial.sample)
    ours = {id(copy.leaf) for copy in run.inputs.values()}
    leaves = [n.variable for n in nodes_behind(run.results.values()) if hasattr(n, "variable")]
    if any(id(leaf) not in ours for leaf in leaves):
        raise Undecidable("it would change the .grad of tensors that are not among the inputs")
    yield from _checkpointed(pure, "reentrant checkpointing", reentrant=True)


def _checkpointed(pure: Pure, transform: str, reentrant: bool) -> Iterator[Finding]:
    pure.require_gradients()
    subject, sample = pure.trial.subject, pure.trial.sample
    if any(isinstance(value, torch.Generator) for value in sample.values.values()):
        raise Undecidable("checkpointing does not rewind a generator that is an argument")
    inputs = pure.inputs()
    leaves = [inputs[name].requires_grad_() for name in pure.wrt]

    def segment(*tensors: Tensor) -> tuple[Tensor, ...]:
        # Every call of the subject is seeded. The recomputation must get only what checkpointing
        # itself restores.
        ambient = RandomState(sample.values.values())

        def unseeded(*args: Any, **kwargs: Any) -> Any:
            ambient.restore()
            return subject.identity.call(*args, **kwargs)

        results = pure(dict(zip(inputs, tensors, strict=True)), unseeded)
        return tuple(results[name] for name in pure.differentiable)

    def seeded(*_args: Any, **_kwargs: Any) -> Any:
        return torch.utils.checkpoint.checkpoint(segment, *inputs.values(), use_reentrant=reentrant)

    with blaming(ForwardRaised):
        results, _ = subject.call(sample, seeded)
    answer: Answer = {
        n: r.detach().clone() for n, r in zip(pure.differentiable, results, strict=True)
    }
    cotangents = list(pure.baseline.cotangents().values())
    try:
        with blaming(BackwardRaised):
            torch.autograd.backward(results, cotangents, inputs=None if reentrant else leaves)
    except BackwardRaised as raised:
        if "checkpoint" in str(raised) and "use_reentrant=True" in str(raised.error):
            raise  # Checkpointing's own refusal, of a nested autograd.grad.
        yield _failure(pure, raised, f"under {transform}", _CHECKPOINT_HINT)
        return
    for name, leaf in zip(pure.wrt, leaves, strict=True):
        answer[gradient_key(name)] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
    yield from pure.compare(transform, answer, _CHECKPOINT_HINT)


def _failure(pure: Pure, raised: BackwardRaised, when: str, hint: str) -> Finding:
    if isinstance(raised.error, NotImplementedError):
        raise raised
    finding = backward_failure(pure.trial, raised)
    return dataclasses.replace(
        finding, notes=(("when", when), ("raised", str(raised)), ("hint", hint))
    )
