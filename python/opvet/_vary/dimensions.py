"""Works out which dimensions belong together.

Dimensions of one size are changed together, which is right whether or not they are related. To
find those that match by chance, the operator is asked which parts of a group it lets go alone.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from opvet._subject.copies import is_plain
from opvet._vary.structure import is_offsets
from opvet._vary.variation import Origin

Axis = tuple[str, int]  # A tensor's name, and one of its dimensions.

# Parts are tried by trial calls. Up to this many axes, every part is.
_EXHAUSTIVE = 5
_MOST_PARTS = 30
# Sizes that one kernel ties together: gate and value packed, q, k and v packed, bin edges.
_FACTORS = (2, 3)


@dataclass(frozen=True)
class Group:
    size: int
    axes: frozenset[Axis]
    whole: bool  # Nothing else that the operator can reach has this size.


class Dimensions:
    def __init__(self, origin: Origin) -> None:
        tensors = {
            name: tensor
            for name, tensor in origin.tensors.items()
            if name not in origin.subject.module_tensors and not _has_companions(tensor)
        }
        every = {size for tensor in tensors.values() for size in tensor.shape}
        self.tensors: Mapping[str, Tensor] = tensors
        self.offsets = {n for n, t in tensors.items() if is_offsets(t) and int(t[-1]) in every}
        others = [t for name, t in origin.sample.tensors.items() if name not in tensors]
        self._held = {
            size for t in (*others, *origin.subject.captured) if not t.is_nested for size in t.shape
        }
        self._forbidden = {0}
        for name, value in origin.sample.values.items():
            if isinstance(value, Tensor) and not value.is_nested:
                if name in origin.fixed or not is_plain(value):
                    self._forbidden.update(value.shape)
            elif name in origin.fixed and type(value) is int:
                self._forbidden.add(value)
        self.sizes: dict[Axis, int] = {
            # Offsets have one more element than there are segments.
            (name, dim): size - (name in self.offsets)
            for name, tensor in tensors.items()
            for dim, size in enumerate(tensor.shape)
            # A single element is a scalar, such as a scale, however many dimensions it has.
            if tensor.numel() != 1 or not tensor.is_floating_point()
        }

    def groups(self) -> Iterator[Group]:
        for size in dict.fromkeys(self.sizes.values()):
            if size not in self._forbidden:
                yield Group(size, self._axes_of(size), whole=size not in self._held)

    def parts(self, group: Group) -> list[frozenset[Axis]]:
        """The smallest first. Dimensions are most often matched by their place from either end."""
        axes = sorted(group.axes)
        if len(axes) <= _EXHAUSTIVE:
            counts = range(1, len(axes) + 1)
            found = [frozenset(c) for n in counts for c in itertools.combinations(axes, n)]
        else:
            places: dict[object, set[Axis]] = {}
            for name, dim in axes:
                for key in (name, dim, dim - self.tensors[name].dim(), (name, dim)):
                    places.setdefault(key, set()).add((name, dim))
            found = [frozenset(part) for part in places.values()]
            found += [group.axes - part for part in found]
        proper = [part for part in dict.fromkeys(found) if part and part != group.axes]
        return sorted(proper, key=len)[:_MOST_PARTS]

    def multiples(self, group: Group) -> dict[Axis, int]:
        """The axes whose size is a whole multiple of the group's, with the factor."""
        return {
            axis: size // group.size
            for axis, size in self.sizes.items()
            if size > group.size > 1 and size % group.size == 0 and size not in self._forbidden
        }

    def relatives(self, group: Group) -> list[int]:
        """The sizes that look derived from this one. Two sizes of one tensor are independent."""
        size, owners = group.size, {name for name, _ in group.axes}
        near = {size - 1, size + 1, *(size * f for f in _FACTORS), *(size / f for f in _FACTORS)}
        return [
            other
            for other in dict.fromkeys(self.sizes.values())
            if other in near and other > 1 and not owners & {n for n, _ in self._axes_of(other)}
        ]

    def _axes_of(self, size: int) -> frozenset[Axis]:
        return frozenset(axis for axis, other in self.sizes.items() if other == size)


def _has_companions(tensor: Tensor) -> bool:
    """Such as `weight.main_grad`, which would keep the old shape."""
    return any(isinstance(value, Tensor) for value in vars(tensor).values())
