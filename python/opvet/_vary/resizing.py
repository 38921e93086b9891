"""Gives the example other sizes, and keeps its values in the operator's domain.

A shorter dimension keeps its leading slices. A longer one repeats slices in order, the same ones in
every tensor, so that rows still match their labels and bounds; the copies are then moved a little.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from opvet._compare.trial import Trial
from opvet._core.conventions import Convention
from opvet._core.dimensions import Dimensions
from opvet._core.domain import OutsideDomain
from opvet._core.extents import VALUE, Axis
from opvet._core.indices import Column
from opvet._core.key import Key
from opvet._core.partitions import ENCODINGS
from opvet._numerics import precision, structure
from opvet._numerics.rng import Rng
from opvet._numerics.structure import Patterns, index_columns
from opvet._vary.integers import Repair, with_integers

# Copies differ plainly, and stay among the example's values.
_STEP = 0.25
_SHOWN = 8  # The most integers, or tensors, that a description spells out.
_CPU = torch.device("cpu")


class Resizing:
    """Raises OutsideDomain if a relation cannot be kept.

    Attributes:
        case: The example at the new sizes.
        doubt: What it has that the example does not show.
        disorder: The same, for what may well be an accident of the example.
    """

    def __init__(
        self, trial: Trial, dimensions: Dimensions, targets: Mapping[Axis, int], ints_follow: bool
    ) -> None:
        targets = {axis: targets[axis] for axis in dimensions.sizes if axis in targets}  # In order.
        self._trial, self._dimensions, self._targets = trial, dimensions, targets
        self._targets_by_key: dict[Key, dict[int, int]] = {}
        for (key, dim), size in targets.items():
            self._targets_by_key.setdefault(key, {})[dim] = size
        self._sources = functools.cache(functools.partial(_sources, trial))
        self._relations = relations = trial.domain.relations
        self._rng = trial.rng("sizes", *targets.values())
        self._renamed = {dimensions.sizes[axis]: new for axis, new in targets.items()}
        self.doubt: str | None = None
        # The integers come first, since they are cheap and may rule the sizes out.
        integers = {key: self._integers(key, old) for key, old in relations.integers.items()}
        followers = self._followers()
        self._scalars = followers if ints_follow else {}
        if 0 in self._scalars.values():
            self.doubt = "an integer argument is 0 with the size"
        sizes = relations.sizes_in(dimensions.case) | targets
        sizes |= {(key, VALUE): value for key, value in self._scalars.items()}
        sizes |= {(k, dim): size for k, t in integers.items() for dim, size in enumerate(t.shape)}
        self._repair = repair = Repair(relations, integers, sizes, self._rng)
        self._scalars |= repair.scalars
        others = {k: t for k, t in dimensions.tensors.items() if k not in relations.integers}
        tensors = {key: self._tensor(key, tensor) for key, tensor in others.items()}
        case = dimensions.case.with_tensors(
            {k: t for k, t in tensors.items() if t is not others[k]}
        )
        self.case = with_integers(trial.domain, case, repair.values | self._scalars)
        self.doubt, self.disorder = self.doubt or repair.doubt, repair.disorder
        self.disorder = self.disorder or self._lost_divisor()
        for key, old in relations.integers.items():
            self._note_hidden_rows(key, old, repair.values[key])

    def changes(self) -> Iterator[str]:
        """All that differs from the example, each completing "when ..."."""
        dimensions, relations, first = self._dimensions, self._relations, True
        resized = dict.fromkeys(key for key, _ in self._targets)
        tensors = [key for key in resized if key not in relations.lists]
        for key in tensors[:_SHOWN]:
            was, now = dimensions.tensors[key].shape, self.case.leaves[key].shape
            yield f"{key} is {list(now)}" + (f" (varied from {list(was)})" if first else "")
            first = False
        if len(tensors) > _SHOWN:
            yield f"{len(tensors) - _SHOWN} more follow"
        matched = [
            key for (key, _), size in dimensions.sizes.items() if size in self._renamed and size > 1
        ]
        for key in [key for key in matched if key not in resized][:1]:
            yield f"{key} is still {list(dimensions.tensors[key].shape)}"
        for key, value in self._scalars.items():
            if value != relations.sizes.get((key, VALUE)):
                yield f"{key} is {value}"
        for key, values in self._repair.values.items():
            old = relations.integers[key]
            if not values.equal(old if key in relations.partitions else self._integers(key, old)):
                yield _held_by(key, values)

    def _followers(self) -> dict[Key, Any]:
        """The integer arguments that restate a size, or a number of elements."""
        dimensions, restated, trailing = self._dimensions, {}, set()
        for key, old in dimensions.tensors.items():
            sizes = self._sizes_of(key)
            if old.dim() > 1 and sizes:
                restated[old.numel()] = math.prod(
                    sizes.get(d, size) for d, size in enumerate(old.shape)
                )
                trailing |= {old.shape[-1]} if old.dim() - 1 in sizes else set()
        restated |= self._renamed
        longest = {key for p in self._relations.partitions.values() for key in p.longest}
        return {
            key: restated[value]
            for key, value in self._trial.domain.scalars(dimensions.case).items()
            if type(value) is int and value > 1 and restated.get(value, value) != value
            if not Convention.AXIS.fits(key) and key not in longest
            # A choice such as top_k is the length of rows, if of anything, and never of a batch.
            if value in trailing or not Convention.CHOICE.fits(key)
        }

    def _lost_divisor(self) -> str | None:
        """A number of groups may equal a size by chance, and must go on dividing the channels."""
        given = self._trial.domain.scalars(self._dimensions.case)
        old = {key: value for key, value in given.items() if type(value) is int and value > 1}
        new = old | {key: value for key, value in self._scalars.items() if key in old}
        for part, whole in itertools.permutations(old, 2):
            if old[whole] % old[part] == 0 and new[part] and new[whole] % new[part]:
                return f"`{part}` no longer divides `{whole}`"
        return None

    def _sizes_of(self, key: Key) -> dict[int, int]:
        return self._targets_by_key.get(key, {})

    def _integers(self, key: Key, old: Tensor) -> Tensor:
        """In their new shape, and yet to be repaired."""
        sizes, partition = self._sizes_of(key), self._relations.partitions.get(key)
        if partition and sizes:
            lengths = self._sliced(partition.lengths(old), sizes)
            return ENCODINGS[partition.encoding](lengths)
        indices = self._relations.indices.get(Column(key))
        is_range = old.dim() and indices and indices.order and (old.diff() == 1).all()
        new = self._sliced(old, sizes)
        if is_range and new.numel() and new.shape[-1] > old.shape[-1]:
            return new[..., :1] + torch.arange(new.shape[-1], device=_CPU)
        return new

    def _tensor(self, key: Key, tensor: Tensor) -> Tensor:
        sizes, patterns = self._sizes_of(key), self._dimensions.patterns[key]
        values = self._resized(key, patterns, sizes) if sizes else tensor
        for column in index_columns(tensor) if values.numel() else ():
            values = self._clamped(key, tensor, values, column)
        if values is not tensor and (
            not tensor.is_floating_point() or patterns.has_masked_elements
        ):
            self._note_hidden_rows(key, tensor, values)
        return values

    def _note_hidden_rows(self, key: Key, old: Tensor, new: Tensor) -> None:
        if not structure.uniform_rows(new) <= structure.uniform_rows(old):
            self.doubt = f"the example has no row of `{key}` that is masked throughout, or nowhere"

    def _sliced(self, tensor: Tensor, sizes: Mapping[int, int]) -> Tensor:
        # What shrinks comes first, or the rest would grow at its old size.
        for dim, size in sorted(sizes.items(), key=lambda item: item[1] > tensor.shape[item[0]]):
            sources = self._sources(tensor.shape[dim], size)
            tensor = tensor.index_select(dim, sources.to(tensor.device, non_blocking=True))
        return tensor

    def _resized(self, key: Key, patterns: Patterns, sizes: Mapping[int, int]) -> Tensor:
        old = patterns.tensor
        longer = [dim for dim, size in sizes.items() if size > old.shape[dim]]
        last = old.dim() - 1
        square = structure.is_square(old) and (last in longer or last - 1 in longer)
        square = square and (sizes.get(last) == sizes.get(last - 1) or not old.is_floating_point())
        new = self._sliced(old, {d: s for d, s in sizes.items() if not (square and d >= last - 1)})
        if square:
            new = self._by_triangle(new, *(sizes.get(d, old.shape[d]) for d in (last - 1, last)))
        matrix = patterns.is_matrix
        # A leading block of a definite or triangular matrix is one too.
        if (
            matrix
            and (last in sizes or last - 1 in sizes)
            and (square or sizes.get(last) != sizes.get(last - 1))
        ):
            self.doubt = f"`{key}` may have to be definite, or square"
        if structure.is_movable(new) and not patterns.is_discrete and not matrix:
            if longer:
                new = _moved(patterns, new, self._rng)
                for dim, falls in patterns.monotone_dims.items():
                    new = new.sort(dim, descending=falls).values
            new = structure.normalised(new, patterns.norms)
        if square and patterns.is_symmetric:
            new = new.tril() + new.tril(-1).mH
        normalised = {dim for dim in patterns.norms if new.shape[dim] > 1}
        if normalised and new.numel() and not normalised <= structure.norms(new).keys():
            self.doubt = f"`{key}` is no longer normalised"
        order = sorted(range(old.dim()), key=lambda dim: -old.stride()[dim])
        if old.is_contiguous() or 0 in old.stride():
            order.sort()
        like = torch.empty_permuted(new.shape, order, dtype=new.dtype, device=new.device)
        return like.copy_(new)

    def _by_triangle(self, old: Tensor, rows: int, columns: int) -> Tensor:
        """Draws the diagonal and each triangle from its own: a causal mask stays causal."""
        n, generator = old.shape[-1], self._rng.generator(_CPU)
        a = torch.randint(n, (rows, columns), generator=generator, device=_CPU)
        b = (a + torch.randint(1, n, (rows, columns), generator=generator, device=_CPU)) % n
        low, high = torch.minimum(a, b), torch.maximum(a, b)
        side = torch.arange(rows, device=_CPU)[:, None] - torch.arange(columns, device=_CPU)
        row = torch.where(side > 0, high, low)
        column = torch.where(side < 0, high, low)
        return old[..., row.to(old.device), column.to(old.device)]

    def _clamped(self, key: Key, old: Tensor, new: Tensor, column: int) -> Tensor:
        """Kernels seldom check an index that comes as a float, and one past the end is a crash."""
        highest = int(old[:, column].max())
        room = min((size for was, size in self._renamed.items() if highest < was), default=None)
        if room is None or column >= new.shape[1] or new[:, column].max() < room:
            return new
        if room == 0:
            raise OutsideDomain(f"`{key}[:, {column}]` would have nothing to index")
        self.doubt = f"`{key}[:, {column}]` is taken for indices"
        new = new.clone()
        new[:, column].clamp_(max=room - 1)
        return new


def _sources(trial: Trial, old: int, new: int) -> Tensor:
    """The slice that each new one is taken from. Uneven runs leave no period to hide behind."""
    if new <= old:
        return torch.arange(new, device=_CPU)
    generator = trial.rng("sources", old, new).generator(_CPU)
    extra = torch.randint(old, (new - old,), generator=generator, device=_CPU)
    return torch.repeat_interleave(extra.bincount(minlength=old) + 1)


def _held_by(key: Key, values: Tensor) -> str:
    if not values.numel():
        return f"{key} is empty"
    if values.numel() <= _SHOWN:
        return f"{key} holds {values.tolist()}"
    return f"{key} holds other values, from {int(values.min())} to {int(values.max())}"


def _moved(old: Patterns, new: Tensor, rng: Rng) -> Tensor:
    """By up to a quarter of the example's spread. Signs, zeros, masks and indices are kept."""
    if old.spread is None:
        return new
    values, (deviation, largest) = precision.widened(new), old.spread
    steps = values.abs().clamp_max(deviation or largest)
    moved = values + rng.uniform(values, -_STEP, _STEP) * steps
    if largest <= 1:  # Probabilities and cosines are reflected, which makes no ties.
        moved = moved.where(moved.abs() <= 1, 2 * moved.sign() - moved)
    moved = moved.where(values.isfinite() & (values > -structure.MASKED), values)
    if columns := [column for column in index_columns(old.tensor) if column < new.shape[1]]:
        moved[:, columns] = values[:, columns]
    return precision.from_real(moved, new.dtype)
