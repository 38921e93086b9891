"""Which formats coarser than its dtypes a kernel may compute in, and whether it is right in one."""

from collections.abc import Iterator

import torch

from opvet._checks.reference.runs import Answers, Reference
from opvet._compare.accuracy import Measurement
from opvet._compare.rounding import free_floats
from opvet._compare.trial import Trial
from opvet._compare.unbiased import Residue, residue
from opvet._core.case import Change
from opvet._core.executor import Raised
from opvet._core.key import Key
from opvet._model.prose import times
from opvet._numerics import formats, nearby, precision
from opvet._numerics.formats import Format

_DRAWS = 7
# An error this many times a format's noise, or this share of it, is not worth measuring as its.
_REACH = (1 / 8, 64)
_MOST_ERROR = 0.5  # No format that is of any use rounds by this share.


class CoarseComparison:
    def __init__(self, trial: Trial, reference: Reference, answers: Answers) -> None:
        self._trial, self._reference, self._answers = trial, reference, answers
        self._draws: dict[int, list[Answers]] = {}

    def declared(self, key: Key) -> Format | None:
        """A quantised one that `precision` or the tensor's own dtype names."""
        named = [self._trial.precision, formats.parse(self._answers.kernel[key].dtype)]
        quantised = (one for one in named if one and one.is_quantised)
        return max(quantised, key=lambda one: one.noise, default=None)

    def judge(self, key: Key, format: Format, declared: bool = True) -> Residue | float:
        """As `unbiased.residue`."""
        here = self._answers.measurement(key)
        if declared and isinstance(found := residue([here], format, declared), float):
            return found
        return residue([here, *self._around(key, format)], format, declared)

    def explanation(self, key: Key, error: float) -> Format | None:
        """The finest format whose rounding is all of the `error`."""
        if not error < _MOST_ERROR:
            return None
        own = formats.of_dtype(self._trial.comparator.coarsest)
        likely = (f for f in formats.BY_NOISE if _REACH[0] < error / f.noise < _REACH[1])
        coarser = (format for format in likely if format.noise > own.noise)
        return next((f for f in coarser if isinstance(self.judge(key, f, False), float)), None)

    def permits(self, format: Format) -> bool:
        """A wider dtype than the example's is owed no more, and a setting may trade precision."""
        trial = self._trial
        usual = trial.example.comparator.coarsest
        allowed = [formats.of_dtype(usual)]
        if trial.precision or usual != torch.float64:
            allowed.append(trial.precision or formats.TF32)
        is_setting = any(step.change & Change.SETTING for step in trial.case.steps)
        return is_setting or format.noise <= max(one.noise for one in allowed)

    def _around(self, key: Key, format: Format) -> Iterator[Measurement]:
        if format.log2_step not in self._draws:
            self._draws[format.log2_step] = list(self._moved(format.log2_step))
        shape = self._answers.truth[key].shape
        for answers in self._draws[format.log2_step]:
            if (
                key in answers.truth
                and answers.kernel[key].shape == answers.truth[key].shape == shape
            ):
                yield answers.measurement(key)

    def _moved(self, log2_step: int) -> Iterator[Answers]:
        trial, rng = self._trial, self._trial.rng("coarse", log2_step)
        tensors = free_floats(trial.domain, trial.case)
        for _ in range(_DRAWS):
            case = trial.case.with_values(nearby.nearby(tensors, rng, log2_step))
            cotangents = trial.comparator.cotangents()
            cotangents |= nearby.nearby(cotangents, rng, log2_step)
            try:
                copies = {key: cotangent.clone() for key, cotangent in cotangents.items()}
                kernel = trial.comparator.answer_of(trial.run(case), copies)
                yield self._reference.answers(case, kernel, cotangents)
            except Raised:  # Outside the domain.
                continue


def hint(key: Key, found: Residue, format: Format, measured: Measurement) -> str:
    if not precision.widened(measured.kernel).isfinite().all():
        return "it is not finite: is a value cast without being clamped, or a scale zero?"
    if found.kind == "scale":
        cause = "is a scale forgotten, swapped or stale, or a block of the sum lost?"
        return f"it is {times(found.factor)} the truth on average: {cause}"
    if found.kind == "slice":
        dim, index = found.where
        place = f"{key}[{':, ' * dim}{index}]"
        cause = "is a block left out, or given another one's scale?"
        return f"{place} is {times(round(found.factor, 2))} the truth: {cause}"
    if found.kind == "size":
        return f"that is more than rounding to {format} explains: is some step coarser?"
    return f"the error does not average out, as rounding to {format} would: compare the formulas"
