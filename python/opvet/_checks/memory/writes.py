"""Confirms a write that missed its buffer, and puts it into words."""

from opvet._checks.memory.passes import Allocation, Bench, Breach
from opvet._checks.trial import counted
from opvet._model.finding import Finding
from opvet._subject.guard import Part, Poison


def confirmed(bench: Bench, poison: Poison) -> Finding | None:
    """None if a second pass, which also notes who allocates, shows no breach."""
    again = bench.run(poison, lambda _: Part.ALL)
    if not again.breaches:
        return None
    breach, subject = again.breaches[0], bench.trial.subject
    made = None if breach.serial is None else again.allocations.get(breach.serial)
    inside = 0 <= breach.begin < breach.size
    freed = inside and breach.serial is not None
    if freed:
        where, hint = "to", "keep the tensor alive for as long as its pointer is in use"
    elif inside:
        where, hint = "between the elements of", "the kernel ignores a stride: use it, or refuse"
    elif breach.begin < 0:
        where, hint = "before the start of", "look for a negative index, or a lost offset"
    else:
        where, hint = "past the end of", "mask the last block's stores, and check the sizes"
    target = _target(breach, made)
    notes = [("extent", _extent(breach, inside))]
    if made and made.site:
        notes.append(("buffer", f"allocated at {made.site}"))
    fallback = subject.backward_location if breach.phase == "backward" else None
    return Finding(
        code="use-after-free" if freed else "out-of-bounds-write",
        severity="error",
        message=f"{breach.phase} writes {where} {target}{' after it is freed' * freed}",
        subject=made.custom_operator if made and made.custom_operator else subject.name,
        argument=breach.name if breach.name in bench.trial.sample.values else None,
        location=(made and made.site) or fallback or subject.identity.location,
        notes=(*notes, ("hint", hint)),
    )


def quoted(name: str) -> str:
    """Marks the name in `x` and in `the gradient of x` alike."""
    head, of, tail = name.partition(" of ") if name.startswith("the ") else ("", "", name)
    return f"{head}{of}`{tail}`"


def _target(breach: Breach, made: Allocation | None) -> str:
    if breach.name:
        return quoted(breach.name)
    buffer = f"a buffer of {counted(breach.size, 'byte')}"
    return buffer if made or (breach.serial or 0) >= 0 else f"{buffer} from an earlier call"


def _extent(breach: Breach, inside: bool) -> str:
    width, unit = (breach.itemsize, "element") if breach.itemsize else (1, "byte")
    if inside:
        return f"from {counted(breach.begin // width, unit)} after its start"
    reach = -breach.begin if breach.begin < 0 else breach.end - breach.size
    return f"up to {counted(-(-reach // width), unit)} out"
