"""Forward mode against reverse mode: <v, jvp(d)> must be <vjp(v), d>."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd import forward_ad

from opvet._checks import saturation
from opvet._checks.baseline import backward_answer, gradient_key
from opvet._checks.transforms.pure import Pure, Tensors, Undecidable
from opvet._checks.wording import percent
from opvet._model.finding import Finding
from opvet._numerics import precision, symmetry
from opvet._numerics.dice import Dice
from opvet._numerics.nearby import is_movable, jiggled
from opvet._subject.differentiable import with_values
from opvet._subject.sample import Sample
from opvet._subject.subject import ForwardRaised, Raised, blaming

# (pure, inputs, tangents of some) -> tangents of the differentiable results
Jvp = Callable[[Pure, Tensors, Tensors], Mapping[str, Tensor | None]]

_MOST_SINGLE_INPUTS = 4
# Both sides have a few roundings for each term, and no step that would magnify them.
_ALLOWANCES = 4
# A suspicion must hold at each of these multiples of the tangent and cotangent, at jiggled inputs,
# by more than `_SPREADS` times the range that either side shows. That is, in two of three draws.
_MULTIPLES = (1.0, 1.1, 1.3, 1.7)
_SPREADS = 4
_DRAWS, _DRAWS_NEEDED = 3, 2


@dataclass(frozen=True)
class _Sides:
    forward: float
    reverse: float
    size: float  # The norm of the terms, on the larger side.
    dropped: bool  # Forward mode gave nothing but zeros.


def dual_numbers(pure: Pure) -> Iterator[Finding]:
    yield from _check(pure, "forward mode", _through_duals)


def jvp(pure: Pure) -> Iterator[Finding]:
    yield from _check(pure, "torch.func.jvp", _through_func)


def _through_duals(pure: Pure, inputs: Tensors, tangents: Tensors) -> dict[str, Tensor | None]:
    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(inputs[name], d) for name, d in tangents.items()}
        results = pure.split(pure(inputs | duals))[0]
        return {name: forward_ad.unpack_dual(result).tangent for name, result in results.items()}


def _through_func(pure: Pure, inputs: Tensors, tangents: Tensors) -> Tensors:
    def function(moving: Tensors) -> Tensors:
        return pure.split(pure(inputs | moving))[0]

    moving = {name: inputs[name] for name in tangents}
    results: Tensors = torch.func.jvp(function, (moving,), (tangents,))[1]
    return results


def _check(pure: Pure, transform: str, how: Jvp) -> Iterator[Finding]:
    pure.require_gradients()
    sample, baseline, dice = pure.trial.sample, pure.baseline, pure.trial.dice(transform)
    names = [name for name in pure.wrt if is_movable(sample.values[name])]
    # One input at a time also tries the branches for a missing tangent.
    choices = [[name] for name in names[:_MOST_SINGLE_INPUTS]] + [names] * (len(names) > 1)
    allowance = _ALLOWANCES * precision.allowance(baseline.coarsest)
    judged = False
    for choice in choices:
        for _ in range(2):
            tangents = _tangents(pure, sample.tensors, choice, dice)
            with blaming(ForwardRaised):
                pushed = how(pure, pure.inputs(), {n: d.clone() for n, d in tangents.items()})
            sides = _sides(pushed, baseline.cotangents(), baseline.answer, tangents)
            judged |= math.isfinite(sides.size)
            if abs(sides.forward - sides.reverse) > allowance * sides.size:
                if found := _confirm(pure, how, choice, allowance, dice):
                    yield _finding(pure, transform, choice, found)
                break
    if not judged:
        raise Undecidable("the derivatives are not finite")


def _tangents(pure: Pure, tensors: Tensors, names: list[str], dice: Dice) -> Tensors:
    drawn = {name: dice.normal(tensors[name]) for name in names}
    for name in drawn.keys() & pure.trial.subject.constant_rows.keys():
        drawn[name][pure.trial.subject.constant_rows[name]] = 0
    return {
        n: symmetry.mirrored(d) if symmetry.is_hermitian(tensors[n]) else d
        for n, d in drawn.items()
    }


def _sides(
    pushed: Mapping[str, Tensor | None], cotangents: Tensors, answer: Tensors, tangents: Tensors
) -> _Sides:
    def terms(a: Tensor, b: Tensor) -> Tensor:
        dtype = torch.promote_types(a.dtype, b.dtype)
        return precision.widened(a.to(dtype)) * precision.widened(b.to(dtype))

    ahead = [terms(t, cotangents[name]) for name, t in pushed.items() if t is not None]
    back = [terms(answer[gradient_key(name)], d) for name, d in tangents.items()]
    sizes = [math.hypot(*map(precision.norm, side)) for side in (ahead, back)]
    forward, reverse = (sum(float(part.sum()) for part in side) for side in (ahead, back))
    size = max(sizes) if math.isfinite(sum(sizes)) else math.inf
    return _Sides(forward, reverse, size, dropped=sizes[0] == 0)


def _confirm(pure: Pure, how: Jvp, names: list[str], allowance: float, dice: Dice) -> list[_Sides]:
    """The draws that disagree, if enough do."""
    sample = pure.trial.sample
    draws = [_draw(pure, sample, how, names, dice) for _ in range(_DRAWS)]
    found = [draw[0] for draw in draws if draw and _apart(draw, allowance)]
    if len(found) < _DRAWS_NEEDED:
        return []
    there = _draw(pure, saturation.shrunk(sample), how, names, dice)
    steeper = there and there[0].size > saturation.STEEPER * min(sides.size for sides in found)
    if steeper and not _apart(there, allowance):
        raise Undecidable(saturation.REASON)
    return found


def _draw(pure: Pure, sample: Sample, how: Jvp, names: list[str], dice: Dice) -> list[_Sides]:
    """Off the sample, whose kinks and ties the two modes may settle differently."""
    trial, baseline = pure.trial, pure.baseline
    tangents = _tangents(pure, sample.tensors, names, dice)
    cotangents = {
        name: dice.normal(v) if is_movable(v) else v for name, v in baseline.cotangents().items()
    }
    found = []
    for multiple in _MULTIPLES:
        moved = with_values(sample, jiggled(sample.differentiable, baseline.coarsest, dice))
        d, v = ({n: t * multiple for n, t in given.items()} for given in (tangents, cotangents))
        try:
            run = trial.subject.run(moved)
            answer = backward_answer(run, {name: tensor.clone() for name, tensor in v.items()})
            with blaming(ForwardRaised):
                inputs = pure.inputs(moved)
                pushed = how(pure, inputs, {name: tensor.clone() for name, tensor in d.items()})
        except Raised:
            return []
        sides, square = _sides(pushed, v, answer, d), multiple**2
        found.append(
            _Sides(
                sides.forward / square, sides.reverse / square, sides.size / square, sides.dropped
            )
        )
    return found


def _apart(found: list[_Sides], allowance: float) -> bool:
    spread = sum(
        max(values) - min(values)
        for values in ([s.forward for s in found], [s.reverse for s in found])
    )
    return all(abs(s.forward - s.reverse) > allowance * s.size + _SPREADS * spread for s in found)


def _finding(pure: Pure, transform: str, names: list[str], found: list[_Sides]) -> Finding:
    along = ", ".join(f"`{name}`" for name in names)
    argument = names[0] if len(names) == 1 else None
    if all(sides.dropped for sides in found):
        evidence = f"the tangent along {along} is zero, and the gradient is not"
        hint = "a custom operator has no forward mode: wrap it in a Function, with a jvp or without"
        return pure.finding(transform, evidence, hint, argument, silent_zero=True)
    share = max(abs(sides.forward - sides.reverse) / sides.size for sides in found)
    evidence = f"the tangent along {along} differs from what backward implies, by {percent(share)}"
    return pure.finding(transform, evidence, "look at the jvp method", argument)
