"""Finds a smaller copy of a large example, for the cases that do not need its size."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple, TypeVar

from opvet._compare.trial import Trial
from opvet._core import compiled
from opvet._core.case import Case, Step
from opvet._core.coverage import Tracer
from opvet._core.domain import OutsideDomain
from opvet._core.key import Key
from opvet._core.rehearsal import Rehearsal
from opvet._engine.rehearsals import Rehearsals, running
from opvet._engine.tasks import Crashed, Tasks
from opvet._numerics.structure import is_plain
from opvet._vary import lists, shapes
from opvet._vary.parameters import Parameters
from opvet._vary.variation import Budget, Space, Variation

_T = TypeVar("_T")
# From this size of inputs and results, a pass takes far longer than opvet's own work around it.
_LARGE_BYTES = 1 << 20
# A size up to this is often a constant of the kernel's, such as a head's width, and is kept.
_KEPT = 128
# Each size gets another of these, lest two seem related. The second list is for stricter kernels.
_TARGETS = ((64, 16, 48, 80, 112), (256, 128, 384, 512, 640))
# A size keeps its remainder by this, so that a ragged one stays ragged.
_ALIGNMENT = 16
# A copy that saves less than this factor is not worth a second example.
_LEAST_SAVING = 4


class Miniature(NamedTuple):
    case: Case  # Without steps, since it stands for the example.
    step: Step  # How it was made.
    defaults: Mapping[str, int]  # The builder's parameters that make it.


def with_shorter_lists(example: Trial, tasks: Tasks, rehearsals: Rehearsals) -> Miniature | None:
    if not (variations := list(lists.shortened(example))):
        return None
    comparison = _Comparison(example, tasks, rehearsals)

    def will_do(variation: Variation) -> bool:
        return comparison.pays(comparison.work(variation.step.description, lambda: variation))

    found = comparison.searched(lambda: next(filter(will_do, variations), None))
    return Miniature(found.apply(example.case), found.step, {}) if found else None


def with_smaller_sizes(example: Trial, tasks: Tasks, rehearsals: Rehearsals) -> Miniature | None:
    tensors = [*example.case.tensors.values(), *example.observation.run.results.values()]
    if sum(tensor.nbytes for tensor in tensors if is_plain(tensor)) < _LARGE_BYTES:
        return None
    comparison = _Comparison(example, tasks, rehearsals)
    search = _SizeSearch(example, rehearsals.budget, comparison)
    if not (values := comparison.searched(search.values)):
        return None
    variation = search.space.variation(values)
    defaults = {search.names[p]: size for p, size in values.items() if p in search.names}
    return Miniature(variation.apply(example.case), variation.step, defaults)


class _Comparison:
    """Whether a copy keeps every relation, is accepted, and runs the example's lines."""

    def __init__(self, example: Trial, tasks: Tasks, rehearsals: Rehearsals) -> None:
        self._example, self._tasks, self._on_cpu = example, tasks, rehearsals.on_cpu
        self._usual = tasks.do(
            ("miniature",), running(example, "forward and backward"), self._rehearse_example
        )

    def searched(self, search: Callable[[], _T]) -> _T:
        """Its rehearsals are made in a fork where that can be."""
        with compiled.suspended():
            if self._on_cpu:
                self._tasks.start_forking(self._usual, self._rehearse_example, search)
            return search()

    def work(self, name: Hashable, make: Callable[[], Variation]) -> float | None:
        """That of one pass. None if the copy will not do."""
        message = f"opvet was running {self._example.subject.name} on a smaller copy of the example"
        with contextlib.suppress(Crashed):  # The variations of size will report it.
            return self._tasks.once(("miniature", name), message, lambda: self._rehearse(make))
        return None

    def pays(self, work: float | None) -> bool:
        return work is not None and _LEAST_SAVING * work <= self._usual.cost.work

    def _rehearse_example(self) -> Rehearsal:
        return self._example.rehearse(self._example.case, Tracer())

    def _rehearse(self, make: Callable[[], Variation]) -> float | None:
        try:
            if (variation := make()).step.doubt:
                return None
            found = self._example.rehearse(variation(self._example.case), Tracer())
        except OutsideDomain:
            return None
        return found.cost.work if _outcome(found) == _outcome(self._usual) else None


class _SizeSearch:
    def __init__(self, example: Trial, budget: Budget, comparison: _Comparison) -> None:
        self._comparison = comparison
        self.names: dict[Hashable, str] = {}
        self.space: Space
        if builder := example.domain.builder:
            self.space = Parameters(example, budget)
            self.names = {
                (place, None): name
                for place, (name, declared) in enumerate(builder.parameters.items())
                if type(declared.default) is int and Key.argument(name) not in example.domain.fixed
            }
            self._parameters = list(self.names)
            self._taken = set(map(self.space.usual, self.names))
        else:
            self.space = space = shapes.Shapes(example)
            self._parameters = [space.parameter(plan) for plan in _plans(space)]
            self._taken = set(space.dimensions.sizes.values())

    def values(self) -> dict[Hashable, int]:
        """All the large sizes at once, or else as many as can be added one by one."""
        large = [p for p in self._parameters if self.space.usual(p) > _KEPT]
        values: dict[Hashable, int] = {}
        work = None
        for targets in _TARGETS:
            sizes = dict(self._sizes([p for p in large if p not in values], targets))
            for more in [sizes, *({p: size} for p, size in sizes.items())]:
                if more.keys() - values.keys() and (less := self._work(values | more)) is not None:
                    values, work = values | more, less
        return values if self._comparison.pays(work) else {}

    def _sizes(
        self, parameters: list[Hashable], targets: tuple[int, ...]
    ) -> Iterator[tuple[Hashable, int]]:
        free = iter(targets)
        for parameter in parameters:
            usual = self.space.usual(parameter)
            sizes = (target + usual % _ALIGNMENT for target in free)
            size = next((size for size in sizes if size not in self._taken), usual)
            if size < usual:
                yield parameter, size

    def _work(self, values: Mapping[Hashable, int]) -> float | None:
        make = functools.partial(self.space.variation, values)
        return self._comparison.work(tuple(values.items()), make)


def _outcome(rehearsal: Rehearsal) -> tuple[object, ...]:
    """With the lines and not the branches, since a loop may no longer repeat."""
    r, lines = rehearsal, {line for line, _ in rehearsal.coverage.branches}
    return r.refusal, r.backward_raised, r.finite, r.reference_accepts, lines


def _plans(space: shapes.Shapes) -> Iterator[shapes.Plan]:
    """One for each set of sizes that look related, which follow the smallest of them."""
    dimensions = space.dimensions
    groups = {group.size: group for group in dimensions.groups() if group.whole}
    for size, group in groups.items():
        relatives = dimensions.relatives(group)
        if all(other in groups and other % size == 0 for other in relatives):
            related = tuple(
                (axis, Fraction(other, size), 0)
                for axis, other in dimensions.sizes.items()
                if other in relatives
            )
            yield shapes.Plan(group, related)
