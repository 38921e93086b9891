"""Tells a fault of PyTorch's, met inside a user's function, from the user's own.

The calls that the function makes are checked one at a time, on the arguments that they got. A fault
is PyTorch's if one of its own functions shows it alone, and no Function or operator of the user's.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from opvet import _torch_private
from opvet._checks.base import Check, Outcome
from opvet._compare.trial import Trial
from opvet._core import compiled
from opvet._core.case import Case, Change, describe
from opvet._core.copies import as_like, copy_all, dense
from opvet._core.domain import Domain
from opvet._core.executor import Executor, Raised
from opvet._core.subject import Subject
from opvet._hooks import functions
from opvet._hooks.frames import callback, forwarding, invoke
from opvet._model.finding import Finding, demoted
from opvet._numerics.structure import is_plain

# The faults that a correct use of PyTorch can have.
_CODES = frozenset(
    {"backward-error", "gradient-mismatch", "layout-mismatch", "missing-autograd"}
    | {"missing-gradient", "second-backward", "transform-mismatch"}
)


class _Call(NamedTuple):
    fn: Any
    case: Case
    builtin: bool


def attributed(check: Check, trial: Trial, outcome: Outcome) -> Outcome:
    """With the errors that are PyTorch's made warnings that say so."""
    suspects = [f for f in outcome.findings if f.severity == "error" and f.code in _CODES]
    identity = trial.subject.identity
    # Where the subject is itself PyTorch's, or the user's kernel, there is no one else to blame.
    if not suspects or trial.is_pytorchs or identity.operator or identity.backward_location:
        return outcome
    codes = {finding.code for finding in suspects}
    culprit = _torchscript(check, trial, codes) or _builtin(check, trial, codes)
    if culprit is None:
        return outcome
    findings = [_blamed(f, culprit) if f in suspects else f for f in outcome.findings]
    return dataclasses.replace(outcome, findings=tuple(findings))


def _blamed(finding: Finding, culprit: str) -> Finding:
    notes = [note for note in finding.notes if note[0] != "hint"]
    finding = dataclasses.replace(
        finding,
        message=f"{finding.message}, by a fault in PyTorch",
        notes=(*notes, ("hint", "avoid that call on such arguments, and check again")),
    )
    return demoted(finding, culprit)


def _errors(check: Check, trial: Trial) -> set[str]:
    with contextlib.suppress(Raised):
        return {f.code for f in type(check)().run(trial).findings if f.severity == "error"}
    return set()


def _builtin(check: Check, trial: Trial, codes: set[str]) -> str | None:
    culprit, calls = None, _calls(trial)
    if not any(call.builtin for call in calls):
        return None
    # The user's calls come first: if one of them fails alone, the fault stays the user's.
    for call in sorted(calls, key=lambda call: call.builtin):
        alone = _alone(trial, call)
        if alone and (errors := _errors(check, alone)):
            if not call.builtin:
                return None
            if errors & codes and alone.is_pytorchs:
                arguments = ", ".join(map(describe, call.case.tensors.values()))
                culprit = f"PyTorch's own {alone.subject.name} does the same alone, on {arguments}"
                break
    return culprit


def _alone(trial: Trial, call: _Call) -> Trial | None:
    """The call as a subject, under the same layouts if those are what the trial varies."""
    subject = Subject.of(call.fn, *call.case.arguments())
    alone = Trial(
        Executor(subject, trial.executor.seed, trial.executor.heartbeat),
        Domain(subject),
        subject.example,
    )
    if not alone.executor.attempt(alone.case) or (subject.identity.takes_strides and trial.step):
        return None
    if trial.step is None or not trial.changes(Change.LAYOUT | Change.COTANGENT_LAYOUT):
        return alone
    gapped = {k: dense(t) for k, t in alone.case.tensors.items() if not _is_dense(t)}
    parent = dataclasses.replace(alone, case=alone.case.with_tensors(gapped))
    lay, step = trial.case.cotangent_layout, dataclasses.replace(trial.step, same_values=False)
    return parent.varied(dataclasses.replace(alone.case, cotangent_layout=lay, steps=(step,)))


def _is_dense(tensor: torch.Tensor) -> bool:
    return not is_plain(tensor) or (tensor.is_contiguous() and not tensor.storage_offset())


def _calls(trial: Trial) -> list[_Call]:
    """The outermost ones of forward, with copies of their arguments."""
    calls: list[_Call] = []

    def note(fn: Any, builtin: bool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        with _torch_private.DisableTorchFunction():
            case = Case.of([str(i) for i in range(len(args))], args, kwargs)
            tensors, leaves = case.tensors, case.leaves.values()
            if tensors and all(map(is_plain, tensors.values())) and not any(map(callable, leaves)):
                copies = copy_all({key: tensor.detach() for key, tensor in tensors.items()})
                kept = {key: as_like(tensors[key], copy.tensor) for key, copy in copies.items()}
                calls.append(_Call(fn, case.replace(kept), builtin))

    class Collector(TorchFunctionMode):
        @callback
        def __torch_function__(
            self, fn: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
        ) -> Any:
            if torch.is_grad_enabled():  # Inside a Function it is off, and the Function answers.
                namespace = getattr(fn, "namespace", None) or getattr(
                    fn, "_qualified_op_name", "aten"
                )
                note(fn, namespace.partition("::")[0] == "aten", args, kwargs or {})
            return invoke(fn, *args, **(kwargs or {}))

    def watched(*args: Any, **kwargs: Any) -> Any:
        with Collector(), functions.listening(lambda _: None, before_forward=note):
            return invoke(trial.executor.fn, *args, **kwargs)

    with compiled.suspended():
        trial.executor.calling(watched).attempt(trial.case)
    return calls


def _torchscript(check: Check, trial: Trial, codes: set[str]) -> str | None:
    """After a few calls TorchScript runs an optimised graph, with derivatives of its own."""
    with _scripts_unoptimised() as names:
        trial.executor.attempt(trial.case)
        parent = trial.parent and dataclasses.replace(trial.parent)
        if not names or codes & _errors(check, dataclasses.replace(trial, parent=parent)):
            return None
    return f"it is gone when PyTorch's TorchScript does not optimise `{names[0]}`"


@contextlib.contextmanager
def _scripts_unoptimised() -> Iterator[list[str]]:
    names: list[str] = []

    def unoptimised(original: Callable[..., Any]) -> Callable[..., Any]:
        @forwarding
        def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
            names.append(script.name)
            flush = _torch_private.attribute(script, "_debug_flush_compilation_cache")
            try:
                flush()
                with torch.jit.optimized_execution(False):
                    return original(script, *args, **kwargs)
            finally:
                flush()

        return call

    with contextlib.ExitStack() as undo:
        for kind in (torch.jit.ScriptFunction, torch.ScriptMethod):
            undo.callback(setattr, kind, "__call__", vars(kind)["__call__"])
            kind.__call__ = unoptimised(kind.__call__)  # type: ignore[method-assign]
        yield names
