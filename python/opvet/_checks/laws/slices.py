"""The slices of a call along one axis, and the cases that are made by rearranging them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from opvet._core.case import Case
from opvet._core.domain import Domain, other_values
from opvet._core.extents import Axis
from opvet._core.key import Key
from opvet._core.partitions import ENCODINGS
from opvet._numerics import structure
from opvet._numerics.rng import Rng
from opvet._vary.integers import with_integers

# Enough for a faint leak to rise above rounding, and for a limit on a norm to be reached.
_AMPLIFICATION = 256
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_CPU = torch.device("cpu")


class Member(NamedTuple):
    """A dimension of a tensor. If it is packed, each segment of `partition` is one slice."""

    key: Key
    dim: int
    partition: Key | None = None


@dataclass(frozen=True)
class Slices:
    """
    Attributes:
        followers: The integer arguments that restate their number.
    """

    domain: Domain
    members: tuple[Member, ...]
    followers: tuple[Key, ...] = ()

    @classmethod
    def along(cls, domain: Domain, axes: Iterable[Axis], followers: Iterable[Key] = ()) -> "Slices":
        return cls(domain, tuple(Member(*axis) for axis in axes), tuple(followers))

    @property
    def axes(self) -> frozenset[Axis]:
        return frozenset((member.key, member.dim) for member in self.members)

    @property
    def partitions(self) -> list[Key]:
        return list(dict.fromkeys(m.partition for m in self.members if m.partition))

    def count(self, case: Case) -> int:
        """0 if the members disagree, or `case` lacks one."""
        counts = set()
        for key, dim, partition in self.members:
            tensor = case.leaves.get(key)
            if not isinstance(tensor, Tensor) or tensor.dim() <= dim:
                return 0
            lengths = self.lengths(case, partition) if partition else None
            if lengths is not None and (lengths.sum() != tensor.shape[dim] or lengths.min() < 0):
                return 0
            counts.add(tensor.shape[dim] if lengths is None else len(lengths))
        return counts.pop() if len(counts) == 1 else 0

    def lengths(self, case: Case, partition: Key) -> Tensor:
        relations = self.domain.relations
        return relations.lengths(partition, relations.integers_in(case)[partition])

    def extent(self, case: Case, partition: Key | None) -> int:
        """The size of a member's dimension."""
        return int(self.lengths(case, partition).sum()) if partition else self.count(case)

    def places(self, case: Case, partition: Key | None, numbers: Tensor) -> Tensor:
        """Where these slices lie in a member's dimension."""
        if partition is None:
            return numbers
        lengths = self.lengths(case, partition)
        starts, chosen = ENCODINGS["starts"](lengths)[numbers], lengths[numbers]
        return starts.repeat_interleave(chosen) + ENCODINGS["positions"](chosen)

    def take(
        self, case: Case, tensor: Tensor, members: Iterable[Member], numbers: Tensor
    ) -> Tensor:
        for _, dim, partition in members:
            places = self.places(case, partition, numbers).to(tensor.device, non_blocking=True)
            tensor = _bits(tensor).index_select(dim, places).view(tensor.dtype)
        return tensor

    def mask(self, case: Case, like: Tensor, members: Iterable[Member], numbers: Tensor) -> Tensor:
        """True in these slices. It broadcasts to `like`."""
        found = torch.zeros([1] * like.dim(), dtype=torch.bool, device=_CPU)
        for _, dim, partition in members:
            along = torch.zeros(like.shape[dim], dtype=torch.bool, device=_CPU)
            along[self.places(case, partition, numbers)] = True
            found = found | along.view(-1, *[1] * (like.dim() - dim - 1))
        return found.to(like.device, non_blocking=True)

    def of(self, key: Key) -> tuple[Member, ...]:
        return tuple(member for member in self.members if member.key == key)

    def selected(self, case: Case, numbers: Tensor) -> Case:
        """With these slices, in this order."""
        tensors = {}
        for key in dict.fromkeys(member.key for member in self.members):
            old = case.leaves[key].detach()
            tensors[key] = _in_place_of(old, self.take(case, old, self.of(key), numbers))
        changed = case.with_tensors(tensors)
        changed = changed.replace(dict.fromkeys(self.followers, len(numbers)))
        if not self.partitions:
            return changed
        relations = self.domain.relations
        values = relations.integers_in(changed)
        for key in self.partitions:
            values[key] = ENCODINGS[relations.partitions[key].encoding](
                self.lengths(case, key)[numbers]
            )
        for key, derivation in relations.derivations.items():
            source, shape = derivation.source, values[key].shape
            derived = derivation.of(values[source], relations.partitions.get(source), shape)
            values[key] = values[key] if derived is None else derived
        return with_integers(self.domain, changed, values)

    def edited(self, case: Case, numbers: Tensor, values: Mapping[Key, Tensor]) -> Case:
        """With these slices taken from `values`."""
        tensors = {}
        for key, new in values.items():
            old = case.leaves[key].detach()
            chosen = self.mask(case, old, self.of(key), numbers)
            tensors[key] = _bits(new).where(chosen, _bits(old)).view(old.dtype)
        return case.with_values(tensors)

    def data(self, case: Case) -> dict[Key, Tensor]:
        """The members whose slices may get any other values: floats, or failing those, codes."""
        keys = dict.fromkeys(member.key for member in self.members)
        tensors = {key: case.leaves[key].detach() for key in keys}
        floats = {key: t for key, t in tensors.items() if _is_data(t)}
        return floats or {k: t for k, t in tensors.items() if not is_bound(self.domain, k, t)}

    def other_values(self, case: Case, rng: Rng, amplified: bool = False) -> dict[Key, Tensor]:
        data = self.data(case)
        others = other_values({key: _bits(tensor) for key, tensor in data.items()}, rng)
        for key, tensor in others.items():
            if amplified and has_both_signs(tensor):
                tensor = tensor * _AMPLIFICATION
            others[key] = tensor.view(data[key].dtype)
        return others

    def mapped(self, case: Case, change: Callable[[Tensor], Tensor]) -> dict[Key, Tensor]:
        return {k: change(t) for k, t in self.data(case).items() if structure.is_movable(t)}

    def __str__(self) -> str:
        key, dim, partition = self.members[0]
        return (
            f"the segments of `{partition}`"
            if partition
            else f"the slices of `{key}` along dimension {dim}"
        )


def numbers(*bounds: int) -> Tensor:
    """As `range`."""
    return torch.arange(*bounds, device=_CPU)


def has_both_signs(tensor: Tensor) -> bool:
    """Such a tensor is taken to have no bounds."""
    real = structure.is_movable(tensor) and not tensor.is_complex()
    return real and bool(tensor.min() < 0 < tensor.max()) and structure.masked(tensor) is None


def is_bound(domain: Domain, key: Key, tensor: Tensor) -> bool:
    """Whether it holds integers that lose their meaning in another order."""
    relations = domain.relations
    related = {*relations.partitions, *relations.derivations}
    related |= {derivation.source for derivation in relations.derivations.values()}
    ordered = any(c.key == key and indices.order for c, indices in relations.indices.items())
    return key in related or ordered or bool(structure.index_columns(tensor))


def _is_data(tensor: Tensor) -> bool:
    if not structure.is_movable(tensor):
        return tensor.is_floating_point() and tensor.numel() > 0
    return not (structure.index_columns(tensor) or structure.masked(tensor) is not None)


def _bits(tensor: Tensor) -> Tensor:
    """Few operators take the floats of one byte, or the wide unsigned integers."""
    if tensor.is_floating_point() and tensor.itemsize == 1:
        return tensor.view(torch.uint8)
    return tensor.view(_SIGNED[tensor.dtype]) if tensor.dtype in _SIGNED else tensor


def _in_place_of(old: Tensor, new: Tensor) -> Tensor:
    """In the same order of dimensions, and in no less memory, lest a kernel read past its end."""
    order = sorted(range(old.dim()), key=lambda dim: -old.stride()[dim])
    if old.is_contiguous() or 0 in old.stride():
        if new.numel() >= old.numel():
            return new.contiguous()
        order.sort()
    strides = torch.empty_permuted(new.shape, order, device="meta").stride()
    room = torch.zeros(max(old.numel(), new.numel()), dtype=_bits(new).dtype, device=new.device)
    return room.as_strided(new.shape, strides).copy_(_bits(new)).view(new.dtype)
