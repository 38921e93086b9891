"""Collects the calls to custom operators that a forward and a backward make."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opvet import _torch_private
from opvet._checks.baseline import backward_answer
from opvet._checks.trial import Trial
from opvet._hooks import tree
from opvet._hooks.recording import recording
from opvet._hooks.records import Call
from opvet._subject.copies import copy_all
from opvet._subject.sample import Sample
from opvet._subject.subject import BackwardRaised


@dataclass(frozen=True)
class OperatorCall:
    """A call as the kernel saw it: below autograd, and with trailing defaults left out."""

    operator: Any  # The OpOverload.
    sample: Sample  # Copies of its arguments, from before it ran.
    results: Mapping[str, Any]  # The leaves of what it returned.
    aliases: frozenset[tuple[str, str]]  # See `aliases_among`.
    grad_enabled: bool

    @property
    def name(self) -> str:
        return str(self.operator.name())

    def kernels(self) -> dict[str, str]:
        """The dispatcher's line on each of the operator's kernels, by dispatch key."""
        lines = _torch_private.dispatch_dump(self.name).splitlines()
        return {line.partition(":")[0].removesuffix("[alias]"): line for line in lines}


def custom_operators(calls: Sequence[Call]) -> set[str]:
    return {call.name for call in calls if call.kind == "operator" and not call.builtin}


def custom_operators_with_backward(trial: Trial) -> set[str]:
    """Found by the observer, which unlike a dispatch mode changes nothing."""
    with recording() as seen:
        _run(trial)
    return custom_operators(seen.calls)


def outermost_calls(trial: Trial, names: set[str]) -> list[OperatorCall]:
    """The calls to the operators `names` that a tracer would meet. Raises ForwardRaised."""
    calls: list[OperatorCall] = []

    class Collector(_torch_private.TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(
            self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            if operator.name() not in names:
                return operator(*args, **kwargs)
            schema = _torch_private.attribute(operator, "_schema")
            given = Sample.of([a.name for a in schema.arguments][: len(args)], args, kwargs, {})
            copies = copy_all({name: tensor.detach() for name, tensor in given.tensors.items()})
            kept = {
                name: copies[name].tensor.requires_grad_(tensor.requires_grad)
                for name, tensor in given.tensors.items()
            }
            results = leaves_of(output := operator(*args, **kwargs))
            aliases = aliases_among(given.tensors, results)
            results = {k: v.detach() if isinstance(v, Tensor) else v for k, v in results.items()}
            grad = torch.is_grad_enabled()
            calls.append(OperatorCall(operator, given.replace(kept), results, aliases, grad))
            return output

    with _uncompiled():
        _run(trial, Collector())
    return calls


def leaves_of(output: Any) -> dict[str, Any]:
    return dict(tree.flatten(output, "result")[0])


def aliases_among(
    arguments: Mapping[str, Tensor], results: Mapping[str, Any]
) -> frozenset[tuple[str, str]]:
    """Each result that has the storage of an argument or of an earlier result, with that one."""
    earlier = [(name, t.untyped_storage()) for name, t in arguments.items() if _has_elements(t)]
    pairs = set()
    for name, result in results.items():
        if isinstance(result, Tensor) and _has_elements(result):
            storage = result.untyped_storage()
            pairs |= {(name, other) for other, theirs in earlier if theirs is storage}
            earlier.append((name, storage))
    return frozenset(pairs)


def _has_elements(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested:
        return False
    return not any(type(size) is int and size == 0 for size in tensor.shape)


def _run(trial: Trial, mode: Any = None) -> None:
    baseline, inputs = trial.baseline, copy_all(trial.sample.tensors)
    cotangents = {} if baseline.backward_error else baseline.cotangents()
    if (variation := trial.variation) and (lay := variation.lay_cotangent):
        cotangents = {name: lay(cotangent) for name, cotangent in cotangents.items()}
    with mode or contextlib.nullcontext(), contextlib.suppress(BackwardRaised):
        run = trial.subject.run(trial.sample, inputs)
        backward_answer(run, {k: v for k, v in cotangents.items() if k in run.differentiable})


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """Under a dispatch mode, a function that is wrapped in torch.compile refuses or recompiles."""
    loaded = "torch._dynamo" in sys.modules
    with torch.compiler.set_stance("force_eager") if loaded else contextlib.nullcontext():
        yield
