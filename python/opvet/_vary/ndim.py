"""Another number of dimensions: one more leading dimension, or one fewer for a single argument."""

from collections.abc import Iterator
from functools import partial

import torch

from opvet._compare.difference import difference
from opvet._compare.trial import Trial
from opvet._core.case import Case, Change
from opvet._core.key import Key
from opvet._core.rehearsal import probe
from opvet._numerics import precision, structure
from opvet._numerics.nearby import nearby
from opvet._numerics.structure import is_movable
from opvet._vary.variation import MOST_SINGLES, Budget, Variation, provides_for, untried

_BATCH = 2
_DOUBT = "the example has another rank"


def derive(trial: Trial, budget: Budget) -> Iterator[Variation]:
    arrays = {k: t for k, t in trial.domain.resizable(trial.case).items() if t.dim() and t.numel()}
    if arrays and not budget.may_risk:
        yield untried(Change.BROADCAST, "other ranks")
    elif arrays and budget.affords(_BATCH):
        for variation in [*_batched(trial, arrays), *_shared(trial, arrays)]:
            yield variation.but(doubt=_DOUBT, needs_reference=True, risky=True)


def _batched(trial: Trial, arrays: dict[Key, torch.Tensor]) -> Iterator[Variation]:
    """Only where forward takes it for a batch. A kernel that checks no rank is left alone."""
    first, model = next(iter(arrays.items()))
    alike = tuple(key for key, tensor in arrays.items() if len(tensor) == len(model))
    for keys in dict.fromkeys([alike, (first,)]):
        stack = partial(_stacked, trial, keys)
        if _is_taken_for_a_batch(trial, stack(trial.case)):
            shapes = ", ".join(f"{key} is {[_BATCH, *arrays[key].shape]}" for key in keys)
            yield Variation.of(
                Change.BROADCAST, f"{shapes} (with one more dimension)", stack, _BATCH
            )
            return


def _shared(trial: Trial, arrays: dict[Key, torch.Tensor]) -> Iterator[Variation]:
    """A later argument as one for the whole batch, or for all steps, if its shape is checked."""
    floats = {k: t for k, t in arrays.items() if is_movable(t) and not structure.is_constrained(t)}
    for key, tensor in list(floats.items())[1 : MOST_SINGLES + 1]:
        lower = [other.shape for other in arrays.values() if other.dim() < tensor.dim()]
        shapes = [
            s
            for s in dict.fromkeys([*lower, tensor.shape[1:]])
            if len(s) > 0 and s.numel() <= tensor.numel()
        ]
        refused = _reshaped(key, (tensor.numel() + 1,), trial.case)
        if not shapes or probe(trial.executor, refused):
            continue
        for shape in shapes:
            case = _reshaped(key, tuple(shape), trial.case)
            if provides_for(trial, case) and _has_usual_shapes(trial, case):
                description = f"{key} is {list(shape)} (varied from {list(tensor.shape)})"
                yield Variation.of(
                    Change.BROADCAST, description, partial(_reshaped, key, tuple(shape))
                )
                break


def _reshaped(key: Key, shape: tuple[int, ...], case: Case) -> Case:
    """It keeps room for the old shape."""
    values = case.leaves[key].detach().flatten().repeat(2)
    return case.with_tensors({key: values[: torch.Size(shape).numel()].view(shape)})


def _has_usual_shapes(trial: Trial, case: Case) -> bool:
    run, usual = probe(trial.executor, case), trial.observation.run.returned
    return run is not None and all(
        r.is_same_size(run.returned.get(k, r)) for k, r in usual.items() if not r.is_nested
    )


def _stacked(trial: Trial, keys: tuple[Key, ...], case: Case) -> Case:
    tensors = {key: case.leaves[key].detach() for key in keys}
    free = {
        key: tensor
        for key, tensor in tensors.items()
        if is_movable(tensor)
        and not (structure.is_discrete(tensor) or structure.is_constrained(tensor))
    }
    others = tensors | nearby(free, trial.rng("ranks"))
    return case.with_tensors({key: torch.stack([t, others[key]]) for key, t in tensors.items()})


def _is_taken_for_a_batch(trial: Trial, case: Case) -> bool:
    for key, usual in list(trial.observation.run.results.items())[:1]:
        run = probe(trial.executor, case) if is_movable(usual) else None
        result = run.results.get(key) if run else None
        if result is not None and result.shape == (_BATCH, *usual.shape):
            return difference(result[0], usual, [], precision.coarsest([usual.dtype])) is None
    return False
