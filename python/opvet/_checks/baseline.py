"""The plain answer for a sample, against which other ways of computing it are compared."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from opvet._hooks import tree
from opvet._numerics import precision
from opvet._numerics.dice import Dice
from opvet._numerics.difference import Difference, difference
from opvet._numerics.nearby import jiggled
from opvet._subject.differentiable import with_values
from opvet._subject.sample import Sample
from opvet._subject.subject import BackwardRaised, Raised, Run, Subject

# Each neighbour's backward gets another multiple of the cotangent, so that it rounds differently
# even where a large intermediate absorbs a move of a few roundings.
_NEIGHBOURS = (8 / 8, 9 / 8, 10 / 8, 11 / 8)
# The rounding error of so few elements takes few values, and four neighbours can share one.
_FEW_ELEMENTS, _FURTHER_ROUNDS = 8, 3

# Tensors by name: "result[0]", "x (written)" and "the gradient of x".
Answer = dict[str, Tensor]


def gradient_key(name: str) -> str:
    return f"the gradient of {name}"


def cotangents_for(run: Run, dice: Dice) -> dict[str, Tensor]:
    """A random, contiguous one for each differentiable result."""
    cotangents = {}
    for name, result in run.differentiable.items():
        if result.is_nested or result.is_meta or result.is_mkldnn:
            cotangents[name] = torch.ones_like(result)
        elif result.layout != torch.strided:
            cotangents[name] = dice.normal(result).sparse_mask(result.detach())
        else:
            cotangents[name] = dice.normal(result)
    return cotangents


def forward_answer(run: Run, written: tuple[str, ...]) -> Answer:
    """Copies of the results, and of the inputs in `written`, safe from what backward does."""
    tensors = tree.tensors_in(run.output, "result")
    tensors.update((f"{name} (written)", run.inputs[name].tensor) for name in written)
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def backward_answer(run: Run, cotangents: Mapping[str, Tensor]) -> Answer:
    """Zeros stand for no gradient. Backward gets `cotangents` uncopied. Raises BackwardRaised."""
    # A frozen input that forward overwrites comes to require grad too, and is then no leaf.
    wanted = [k for k, copy in run.inputs.items() if copy.leaf.requires_grad and copy.leaf.is_leaf]
    if not wanted or not cotangents:
        return {}
    return {
        gradient_key(name): torch.zeros_like(run.inputs[name].leaf) if found is None else found
        for name, found in run.backward(cotangents, wanted).items()
    }


@dataclass(frozen=True)
class Disagreement:
    name: str
    difference: Difference

    def __str__(self) -> str:
        return f"{self.name}{self.difference.description}"


class Baseline:
    """Raises ForwardRaised. If backward raises, the answer has no gradients.

    `adjust(name, cotangent)` gives other values to a result's random cotangent.
    """

    def __init__(
        self,
        subject: Subject,
        sample: Sample,
        written: tuple[str, ...],
        dice: Dice,
        adjust: Callable[[str, Tensor], Tensor] | None = None,
    ) -> None:
        self.subject, self.sample, self.written, self._dice = subject, sample, written, dice
        run = subject.run(sample)
        self._cotangents = cotangents_for(run, dice)
        if adjust:
            self._cotangents = {k: adjust(k, v) for k, v in self._cotangents.items()}
        self.answer = forward_answer(run, written)
        self.backward_error: BackwardRaised | None = None
        try:
            gradients = backward_answer(run, self.cotangents())
            # Cloned, since a faulty backward hands out a buffer that its next call overwrites.
            self.answer.update((name, g.detach().clone()) for name, g in gradients.items())
        except BackwardRaised as raised:
            self.backward_error = raised
        tensors = [*sample.tensors.values(), *self.answer.values()]
        self.coarsest = precision.coarsest(tensor.dtype for tensor in tensors)

    def as_coarse_as(self, dtype: torch.dtype) -> "Baseline":
        """The same answer, to compare with one that was computed in `dtype`."""
        coarse = copy.copy(self)
        coarse.coarsest = precision.coarsest([self.coarsest, dtype])
        for cached in ("neighbours", "_further_neighbours"):
            vars(coarse).pop(cached, None)
        return coarse

    def cotangents(self) -> dict[str, Tensor]:
        """Fresh copies of those that the answer was computed with."""
        return {name: cotangent.clone() for name, cotangent in self._cotangents.items()}

    def answer_of(self, run: Run, cotangents: Mapping[str, Tensor] | None = None) -> Answer:
        """Another run's answer, by default for the same cotangents. Raises BackwardRaised."""
        answer = forward_answer(run, self.written)
        if self.backward_error is None:
            given = self.cotangents() if cotangents is None else cotangents
            fitting = {
                name: cotangent
                for name, cotangent in given.items()
                if name in run.differentiable and _same_shape(run.results[name], cotangent)
            }
            if len(fitting) == len(given):
                answer.update(backward_answer(run, fitting))
        return answer

    def disagreements(self, other: Mapping[str, Tensor]) -> Iterator[Disagreement]:
        """Over the names that both have. The noise is measured only if some bits differ."""
        for name, expected in self.answer.items():
            actual = other.get(name)
            if actual is None or not _comparable(expected):
                continue
            if difference(actual, expected, [], self.coarsest) is None:
                continue
            neighbours = [answer[name] for answer in self.neighbours if name in answer]
            found = difference(actual, expected, neighbours, self.coarsest)
            if found and expected.numel() <= _FEW_ELEMENTS:
                neighbours += [
                    answer[name] for answer in self._further_neighbours if name in answer
                ]
                found = difference(actual, expected, neighbours, self.coarsest)
            if found:
                yield Disagreement(name, found)

    @functools.cached_property
    def neighbours(self) -> list[Answer]:
        """The answers when the inputs and cotangents move by a few roundings."""
        return self._draw_neighbours()

    @functools.cached_property
    def _further_neighbours(self) -> list[Answer]:
        return [answer for _ in range(_FURTHER_ROUNDS) for answer in self._draw_neighbours()]

    def _draw_neighbours(self) -> list[Answer]:
        answers = []
        gradients = set(map(gradient_key, self.sample.tensors))
        for multiple in _NEIGHBOURS:
            inputs = jiggled(self.sample.tensors, self.coarsest, self._dice)
            moved = jiggled(self._cotangents, self.coarsest, self._dice)
            multiple = multiple if len(moved) == len(self._cotangents) else 1
            cotangents = self.cotangents() | {name: v * multiple for name, v in moved.items()}
            for sample in (with_values(self.sample, inputs), self.sample):
                try:
                    answer = self.answer_of(self.subject.run(sample), cotangents)
                except Raised:  # Outside the domain. The unmoved inputs still show some noise.
                    continue
                scaled = gradients.intersection(answer) if multiple != 1 else ()
                answers.append(answer | {key: _divided(answer[key], multiple) for key in scaled})
                break
        return answers


def _divided(gradient: Tensor, divisor: float) -> Tensor:
    """8-bit floats have no division, and too few digits for one to matter."""
    return gradient / divisor if precision.is_measurable(gradient.dtype) else gradient


def _comparable(tensor: Tensor) -> bool:
    return not (tensor.is_meta or tensor.is_nested) and tensor.numel() > 0


def _same_shape(a: Tensor, b: Tensor) -> bool:
    return a.is_nested or a.shape == b.shape
