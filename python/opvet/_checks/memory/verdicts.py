"""Judges an answer that depends on the poison, and puts it into words."""

import torch

from opvet._checks.memory.reads import RAISES, Dependence
from opvet._checks.memory.writes import quoted
from opvet._checks.trial import Trial, counted
from opvet._hooks import tree
from opvet._model.finding import Finding
from opvet._subject.copies import is_plain

_UNWRITTEN = ("unwritten", "unwritten by torch")


def is_pytorchs_own(trial: Trial) -> bool:
    """Whether the subject is one of PyTorch's functions, and calls no code of the user's."""
    identity = trial.subject.identity
    owner = getattr(identity.call, "__objclass__", identity.call)  # For a method of Tensor.
    in_torch = str(getattr(owner, "__module__", "")).partition(".")[0] == "torch"
    return in_torch and all(call.builtin for call in trial.observation.calls[:-1])


def dependence_finding(trial: Trial, found: Dependence) -> Finding | None:
    """None where PyTorch leaves memory unwritten on purpose."""
    results = list(tree.tensors_in(trial.observation.run.output, "result"))
    auxiliary = found.name in results[1:]
    made, own = found.culprit, is_pytorchs_own(trial)
    if found.cause == "unwritten by torch" and auxiliary:
        return None
    handed_out = found.name in results or found.name.endswith("(written)")
    if found.cause == "unwritten" and handed_out and own and not (made and made.site):
        return None  # torch.empty, resize_ and their kin.

    unwritten, total = _unwritten(found) if found.cause in _UNWRITTEN else (0, 0)
    code, message, hint = _wording(found, unwritten, total)
    notes = [("worst", f"with {found.poison.description} in that memory, {found.evidence}")]
    if made and made.site and not made.holds:
        notes.append(("buffer", f"{counted(made.size, 'byte')}, allocated at {made.site}"))
    caveat = None
    if own or found.cause == "unwritten by torch":
        caveat = "this happens inside PyTorch, which may mean it to"
    elif found.cause is None:
        caveat = "it could not be traced to one allocation"
    elif 0 < unwritten == total and found.name in results and (auxiliary or not trial.variation):
        caveat = "a result with no element written may be meant as a placeholder or a workspace"
    if caveat:
        notes.append(("note", f"a warning only: {caveat}"))

    subject, holds = trial.subject, made.holds if made else None
    in_backward = found.name.startswith("the gradient")
    fallback = subject.backward_location if in_backward else subject.identity.location
    argument = holds or found.name.removeprefix("the gradient of ")
    return Finding(
        code=code,
        severity="warning" if caveat else "error",
        message=message,
        subject=made.custom_operator if made and made.custom_operator else subject.name,
        argument=argument if argument in trial.sample.values else None,
        location=(made and made.site) or fallback,
        notes=(*notes, ("hint", hint)),
    )


def _wording(found: Dependence, unwritten: int, total: int) -> tuple[str, str, str]:
    what = "whether it raises" if found.name == RAISES else quoted(found.name)
    if found.cause in ("outside input", "outside buffer"):
        holds = found.culprit.holds if found.culprit else None
        source = quoted(holds) if holds else "a buffer"
        return (
            "out-of-bounds-read",
            f"{what} depends on memory outside {source}",
            "mask the load itself, since zero times NaN is NaN, and follow the strides",
        )
    if found.cause == "freed":
        return (
            "use-after-free",
            f"{what} depends on memory that has been freed",
            "keep the tensor alive: x.contiguous().data_ptr() outlives its temporary",
        )
    if unwritten:
        verb = "is" if unwritten == 1 else "are"
        return (
            "unwritten-memory",
            f"{unwritten} of the {counted(total, 'element')} of {what} {verb} never written",
            "write every element, also on early returns and masked rows, or start from zeros",
        )
    return (
        "unwritten-memory",
        f"{what} depends on memory that nothing has written",
        "a buffer that is accumulated into, or read beyond what was stored, must start from zeros",
    )


def _unwritten(found: Dependence) -> tuple[int, int]:
    """How many elements merely show what the memory held, and how many there are in all."""
    clean, poisoned = (p.answer.get(found.name) for p in (found.clean, found.poisoned))
    if clean is None or poisoned is None or clean.shape != poisoned.shape or not is_plain(clean):
        return 0, 0
    wide = torch.complex128 if clean.is_complex() else torch.float64
    clean, poisoned = clean.to("cpu", wide), poisoned.to("cpu", wide)
    changed = (clean != poisoned) & ~clean.isnan()
    return 0 if clean[changed].any() else int(changed.sum()), clean.numel()
