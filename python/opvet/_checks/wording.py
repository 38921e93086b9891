"""Puts a wrong gradient, or a backward that raises, into words."""

import dataclasses
import math
import re
import statistics
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from opvet._checks.derivatives import Derivative
from opvet._checks.trial import Trial
from opvet._hooks.sources import shorten
from opvet._model.finding import Finding, Location
from opvet._numerics import region
from opvet._numerics.confirmation import Mismatch
from opvet._numerics.narrowing import Fault, narrow
from opvet._numerics.reading import Reading, is_flat, relative_error
from opvet._numerics.survey import screen
from opvet._subject import interpreter
from opvet._subject.sample import describe
from opvet._subject.subject import Raised

_WAIVER = 'if that is deliberate, waive it with ignore=["gradient-mismatch"]'
_GRADIENT_COUNT = re.compile(r"incorrect number of gradients \(expected (\d+), got (\d+)\)")
_NO_FORMULA = re.compile(
    r"no autograd formula|derivative for .* is not implemented|must implement either the backward"
)
_OWN_FOLDERS = (Path(torch.__file__).parent, Path(__file__).parents[1])


def percent(share: float, up: bool = False) -> str:
    """Two digits. A bound is rounded `up`, so that it still holds."""
    value = 100 * share
    if 0 < value < math.inf:
        unit = 10.0 ** (math.floor(math.log10(value)) - 1)
        value = (math.ceil if up else round)(value / unit) * unit
    return f"{value:.6g}%"


def raise_site(raised: Raised) -> Location | None:
    """The innermost line of the user's own code in the traceback."""
    for frame in reversed(traceback.extract_tb(raised.error.__traceback__)):
        path = Path(frame.filename)
        launcher = path.match("triton/runtime/*") or path.match("triton/compiler/*")
        if frame.lineno and not launcher and not any(map(path.is_relative_to, _OWN_FOLDERS)):
            return Location(shorten(frame.filename), frame.lineno, function=frame.name)
    return None


def backward_failure(trial: Trial, raised: Raised) -> Finding:
    count = _GRADIENT_COUNT.search(str(raised))
    if count and int(count[2]) < int(count[1]):
        code, message = "too-few-gradients", "backward returns fewer gradients than it must"
        hint = "return one for each argument passed to apply, and None for those that need none"
    elif _NO_FORMULA.search(str(raised)):
        code, message = "missing-autograd", "an input requires grad, and there is no backward"
        hint = "register one, or pass inputs that do not require grad"
    else:
        code, message = "backward-error", "forward accepts the arguments, and backward raises"
        hint = "handle the case in backward, or refuse it in forward"
    if unproved := interpreter.raised(raised.error):
        hint = "Triton's interpreter cannot run every sound kernel: try this one on a GPU"
    return Finding(
        code=code,
        severity="warning" if unproved else "error",
        message=message,
        subject=trial.subject.name,
        location=raise_site(raised) or trial.subject.backward_location,
        notes=(("raised", str(raised)), ("hint", hint)),
    )


def mismatch_finding(derivative: Derivative, mismatch: Mismatch) -> Finding:
    name, shapes = derivative.name, derivative.shapes
    fault = narrow(derivative.prober, mismatch, shapes)
    noise = statistics.median(min(reading.blur, 1) for reading in fault.readings)
    error = f"{percent(relative_error(fault.readings))} of the gradient"
    if fault.inputs:
        error += f" of {name}{region.subscript(fault.inputs, derivative.prober.shape)}"
    if fault.result and fault.outputs:
        error += f" through {fault.result}{region.subscript(fault.outputs, shapes[fault.result])}"
    elif fault.result and len(shapes) > 1:
        error += f" through {fault.result}"
    # A variation says for itself what it changed.
    notes = (
        []
        if derivative.trial.variation
        else [("when", f"{name} is {describe(derivative.example)}")]
    )
    notes.append(("error", f"{error}; measurement noise {percent(noise)}"))
    if worst := fault.worst:
        element = name + region.subscript(worst.index, derivative.prober.shape)
        values = f"backward gives {worst.backward:.4g}, forward implies {worst.forward:.4g}"
        notes.append(("worst", f"{element}, for a random cotangent: {values}"))
    if hint := next(_hints(derivative, mismatch, fault), None):
        notes.append(("hint", hint))
    return Finding(
        code="gradient-mismatch",
        severity="error",
        message=f"the gradient of `{name}` is wrong",
        subject=derivative.trial.subject.name,
        argument=name,
        location=derivative.trial.subject.backward_location,
        notes=tuple(notes),
        error_map=fault.error_map,
    )


def _hints(derivative: Derivative, mismatch: Mismatch, fault: Fault) -> Iterator[str]:
    """The most telling first."""
    readings, shape = fault.readings, derivative.prober.shape
    lost = all(reading.backward_zero for reading in readings)
    if is_flat(readings):
        yield (
            "forward is flat where backward has a slope: a mask that backward forgets, or a "
            f"straight-through estimator; {_WAIVER}"
        )
    if fault.inputs:
        yield _place_hint(fault.inputs, shape, lost, "is zero in", "is wrong only in")
    if fault.outputs and fault.result:
        sizes = derivative.shapes[fault.result]
        yield _place_hint(fault.outputs, sizes, lost, "ignores the cotangent in", "goes wrong for")
    if lost:
        several = fault.result and len(derivative.shapes) > 1
        yield (
            f"backward ignores the cotangent of {fault.result}: use it, or call "
            "ctx.mark_non_differentiable"
            if several
            else f"backward gives zero or None, although forward depends on it; {_WAIVER}"
        )
    if other := _swapped_with(derivative):
        yield f"backward's answer for `{other}` is the right one here: are the two swapped?"
    if (factor := _common_factor(readings)) is not None:
        yield _factor_hint(factor, shape)
    if mismatch.family.direction in ("shift", "radial"):
        yield "the error lies along one direction: is the term for a mean or a norm missing?"
    yield f"backward is the derivative of some other function; {_WAIVER}"


def _place_hint(
    box: region.Box, shape: Sequence[int], lost: bool, if_lost: str, if_wrong: str
) -> str:
    verb = f"backward {if_lost if lost else if_wrong}"
    dims = [dim for dim, size in enumerate(shape) if box[dim] != (0, size)]
    if all(box[dim] == (0, 1) for dim in dims):
        return f"{verb} the first {_part(dims, box)}: does a loop start one step late?"
    if all(box[dim][1] == shape[dim] for dim in dims):
        return f"{verb} the last {_part(dims, box)}: is a last, partial block left out?"
    return f"{verb} one region: look at the index arithmetic and the masks"


def _part(dims: Sequence[int], box: region.Box) -> str:
    if all(stop - start == 1 for start, stop in box):
        return "element"
    return " and ".join(f"{box[dim][1] - box[dim][0]} along dimension {dim}" for dim in dims)


def _swapped_with(derivative: Derivative) -> str | None:
    sample = derivative.trial.sample
    for other, tensor in sample.differentiable.items():
        if other != derivative.name and tensor.shape == derivative.example.shape:
            if tensor.is_complex() != derivative.example.is_complex():
                continue
            prober = derivative.prober_for(derivative.function(sample, gradient_of=other))
            if screen(prober, derivative.shapes) == "clean":
                return other
    return None


def _common_factor(readings: Sequence[Reading]) -> float | None:
    """The factor by which backward is off, if that explains every reading."""
    true = sum(reading.measured**2 for reading in readings)
    if true == 0:
        return None
    factor = sum(reading.claimed * reading.measured for reading in readings) / true
    corrected = [dataclasses.replace(r, measured=r.measured * factor) for r in readings]
    left = math.hypot(*(reading.residual for reading in corrected))
    return factor if left < math.hypot(*(r.residual for r in readings)) / 4 else None


def _factor_hint(factor: float, shape: Sequence[int]) -> str:
    if factor < 0:
        return f"backward is {factor:.3g} times the truth: a lost sign, or a reversal; {_WAIVER}"
    hint = f"backward is {factor:.4g} times the truth everywhere"
    for count in {*shape, math.prod(shape)} - {1}:
        if math.isclose(max(factor, 1 / factor), count, rel_tol=0.02):
            return f"{hint}, and {count} is one of the sizes: a sum for a mean, or the reverse?"
    return f"{hint}: look at its constants"
