"""Holds an operator to the laws that the user has declared."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from opvet._checks.laws import kinds, learning
from opvet._checks.laws.experiments import (
    Departure,
    Experiment,
    ExperimentRunner,
    Followers,
    Tolerance,
    options,
)
from opvet._checks.laws.slices import Member, Slices, numbers
from opvet._core.case import Case, describe
from opvet._core.dimensions import Dimensions
from opvet._core.key import Key
from opvet._model.errors import BAD_ARGUMENT, OpvetError
from opvet._model.laws import Causal, Independent, Law, Packed, Resumable
from opvet._model.names import unknown_name
from opvet._numerics import precision, structure

# A tensor lies along the axis if its slices act this much more on their own results than on others.
_CONCENTRATION = 16
_MOST_TENSORS = 12


class BadLaw(OpvetError, ValueError):
    """A law names what the call does not have."""

    @classmethod
    def of(cls, law: Law, problem: str) -> "BadLaw":
        return cls(f"{BAD_ARGUMENT}: laws: {law!r}: {problem}")


@dataclass(frozen=True)
class _Layout:
    """Where a law's axis lies in the arguments and in the results."""

    slices: Slices
    followers: Followers


class DeclaredLaw:
    """Raises BadLaw if the example has nothing that it could be about."""

    def __init__(self, law: Law, example: ExperimentRunner) -> None:
        self.law, self._domain = law, example.trial.domain
        case, relations = example.trial.case, self._domain.relations
        self._layout: _Layout | None = None
        if isinstance(law, Packed):
            key = self._argument(law.offsets, case)
            if key not in relations.partitions:
                problem = f"`{key}` holds no offsets or lengths that add up to a size of a tensor"
                raise BadLaw.of(law, problem)
            self._key, self._dim = key, 0
            return
        if isinstance(law, Resumable):
            self._state = self._argument(law.state, case)
        tensors = ((k, t) for k, t in case.tensors.items() if k not in self._domain.subject.held)
        self._key, first = next(((k, t) for k, t in tensors if t.dim()), (Key.argument(""), None))
        if first is None or not -first.dim() <= law.dim < first.dim():
            what = "there is none" if first is None else f"`{self._key}` is {describe(first)}"
            raise BadLaw.of(law, f"dim is a dimension of the first tensor argument, and {what}")
        self._dim = law.dim % first.dim()

    def _argument(self, given: str | int, case: Case) -> Key:
        identity = self._domain.subject.identity
        names = [
            *identity.argument_names,
            *(p.name for p in identity.parameters[len(identity.argument_names) :]),
        ]
        names = list(dict.fromkeys([*names, *case.argument_names]))
        if isinstance(given, int) and not -len(names) <= given < len(names):
            raise BadLaw.of(self.law, f"there are only {len(names)} arguments")
        if isinstance(given, str) and given not in names:
            raise BadLaw.of(self.law, unknown_name("argument", given, names))
        return Key.argument(names[given] if isinstance(given, int) else given)

    def departure(self, runner: ExperimentRunner) -> Departure | str | None:
        """A text says why it could not be tested."""
        layout = self._layout or self._find_layout(runner)
        if isinstance(layout, str):
            return layout
        self._layout, case = layout, runner.trial.case
        if layout.slices.count(case) < 2:
            return "there are fewer than two slices"
        tested = False
        for alternatives, followers, tolerance in self._experiments(runner, layout):
            found = _mildest(runner, alternatives, followers, tolerance)
            if isinstance(found, Departure):
                return found
            tested |= found
        return (
            None
            if tested
            else "the operator refuses, or is not finite on, the cases that would tell"
        )

    def _experiments(
        self, runner: ExperimentRunner, layout: _Layout
    ) -> Iterator[tuple[Iterable[tuple[Slices, Experiment]], Followers, Tolerance]]:
        """Where it is unsure which arguments have the axis, an experiment has alternatives."""
        law, trial, slices, followers = self.law, runner.trial, layout.slices, layout.followers
        case, rng, count = trial.case, trial.rng("laws"), slices.count(trial.case)
        tolerance: Tolerance = (
            "bitwise" if isinstance(law, Independent) and law.bitwise else "noise"
        )

        def each_way(make: Callable[[Slices], Experiment]) -> Iterator[tuple[Slices, Experiment]]:
            return ((way, make(way)) for way in self._ways(slices, case))

        if isinstance(law, Resumable):
            case, states = self._states(runner, layout)
            followers = {**followers, **dict.fromkeys(states.values(), ())}
            resumed = partial(
                kinds.resumption, trial, case=case, followers=followers, states=states
            )
            for head in dict.fromkeys([count // 2, count - 1, 1]):
                yield each_way(partial(resumed, sizes=[head, count - head])), followers, tolerance
            return
        dependence = kinds.causality if isinstance(law, Causal) else kinds.independence
        for experiment in dependence(slices, case, rng, large=True):
            yield [(slices, experiment)], followers, tolerance
        if trial.executor.draws_random_numbers(
            case
        ):  # It need not draw the same for another shape.
            return
        if isinstance(law, Packed):
            if count > 2 and learning.may_move(slices, case):
                yield [(slices, kinds.displacement(slices, case))], followers, tolerance
            return
        for size in dict.fromkeys([1, count // 2, count - 1]):
            yield each_way(partial(kinds.cut, case=case, size=size)), followers, tolerance
        if tolerance == "bitwise":
            yield each_way(lambda way: kinds.cut(way, case, 1, spread=True)), followers, tolerance
            if all(learning.may_move(way, case) for way in self._ways(slices, case)):
                yield each_way(lambda way: kinds.order(way, case, rng)), followers, tolerance

    def _ways(self, slices: Slices, case: Case) -> list[Slices]:
        """Indices, masks and integers of that size may belong to the axis, or match by chance."""
        count, arguments = slices.count(case), self._domain.resizable(case)
        every = [
            (k, d) for k, t in arguments.items() for d, size in enumerate(t.shape) if size == count
        ]
        ours = [(member.key, member.dim) for member in slices.members]
        others = [
            a
            for a in every
            if a not in ours and a[0] not in Slices.along(self._domain, every).data(case)
        ]
        leading = [(key, dim) for key, dim in others if dim == self._dim]
        integers = tuple(k for k, v in case.leaves.items() if type(v) is int and v == count)
        ways = (
            Slices.along(self._domain, axes, followers)
            for axes in (
                [*ours, *others],
                [*ours, *leading],
                ours,
                [*ours, *(a for a in every if a not in ours)],
            )
            for followers in (integers, ())
        )
        return list(dict.fromkeys(ways))

    def _states(self, runner: ExperimentRunner, layout: _Layout) -> tuple[Case, dict[Key, Key]]:
        """The case with the state passed, if only as None, and what each part is resumed from."""
        trial, name = runner.trial, self._state.path[0]
        case = trial.case
        if name not in case.argument_names:
            case = trial.subject.passing(
                case, {self._state: trial.domain.omitted(case).get(self._state)}
            )
        answer = runner.answer(case)
        rest = [key for key in answer if key not in layout.followers and key.role == "result"]
        states = {}
        for key in reversed([key for key in case.leaves if key.path[0] == name]):
            given = case.leaves[key]
            fitting = [
                k for k in rest if not isinstance(given, Tensor) or answer[k].shape == given.shape
            ]
            if key.written in answer:
                states[key] = key.written
            elif fitting:
                rest.remove(fitting[-1])
                states[key] = fitting[-1]
        if not states and not trial.step:
            raise BadLaw.of(self.law, f"the operator neither writes `{name}` nor returns its like")
        return case, states

    def _find_layout(self, runner: ExperimentRunner) -> _Layout | str:
        case, domain = runner.trial.case, self._domain
        if isinstance(self.law, Packed):
            slices = learning.segments(
                domain, case, Dimensions(domain, domain.subject.example), self._key
            )
        elif self._key in domain.resizable(case) and case.leaves[self._key].dim() > self._dim:
            slices = Slices.along(domain, [(self._key, self._dim)])
        else:
            slices = None
        if slices is None:
            return f"`{self._key}` is fixed, or is no plain tensor"
        if slices.count(case) < 2:
            return "there are fewer than two slices"
        first = Slices(domain, slices.members[:1])
        answer, followers = runner.answer(case), dict[Key, tuple[Member, ...]]()
        for key, result in answer.items():
            ways = list(options(slices, case, key, result))
            aligned = [way for way in ways if self._is_aligned(case, result, way[0])]
            found = [w for w in ways if _is_concentrated(runner, first, {key: w})]
            # The first result that has the size is taken to be what the law is about.
            for way in (found or aligned or ([] if followers else ways))[:1]:
                followers[key] = way
        if not followers:
            return "no result has that dimension"
        if isinstance(self.law, Packed):
            others = [m for m in slices.members[1:] if m.partition]
            kept = [m for m in others if self._belongs(runner, m, followers)]
            kept += [member for member in slices.members if not member.partition]
            return _Layout(Slices(domain, (slices.members[0], *kept)), followers)
        count, arguments = slices.count(case), domain.resizable(case).items()
        axes = [
            (k, d)
            for k, t in arguments
            for d, size in enumerate(t.shape)
            if size == count and k != self._key
        ]
        data = Slices.along(domain, [(self._key, self._dim), *axes]).data(case)
        members = [Member(*axis) for axis in axes if axis[0] in data][:_MOST_TENSORS]
        kept = [m for m in members if self._belongs(runner, m, followers)]
        once = {member.key: member for member in sorted(kept, key=lambda m: m.dim == self._dim)}
        return _Layout(Slices(domain, (*slices.members, *once.values())), followers)

    def _is_aligned(self, case: Case, tensor: Tensor, member: Member) -> bool:
        """Whether it has the first argument's rank, and its sizes up to the axis."""
        dim = member.dim
        if isinstance(self.law, Packed):
            return member.partition is not None and tensor.shape[:dim].numel() == 1
        model = case.leaves[self._key]
        same = tensor.dim() == model.dim() and tensor.shape[: dim + 1] == model.shape[: dim + 1]
        return dim == self._dim and same

    def _belongs(self, runner: ExperimentRunner, member: Member, followers: Followers) -> bool:
        """A weight may have the axis's size by chance, and then acts on all slices alike."""
        case = runner.trial.case
        tensor, size = case.leaves[member.key], case.leaves[member.key].shape[member.dim]
        shapes = [t.shape for t in (*case.tensors.values(), *runner.answer(case).values())]
        elsewhere = any(size in shape[member.dim + 1 :] for shape in shapes)
        # So do the keys of an attention that has lost its mask, which must not be taken for one.
        sure = tensor.dim() > 2 or not (elsewhere or isinstance(self.law, Independent))
        if (sure and self._is_aligned(case, tensor, member)) or not structure.is_movable(tensor):
            return True
        alone = Slices(self._domain, (member,))
        return any(_is_concentrated(runner, alone, {k: v}) for k, v in followers.items())


def _is_concentrated(runner: ExperimentRunner, slices: Slices, follower: Followers) -> bool:
    """Whether each half of the slices changes its own half of a result more than the other."""
    case, ((key, members),) = runner.trial.case, follower.items()
    count, usual = slices.count(case), runner.answer(case)[key]
    halves = numbers(count // 2), numbers(count // 2, count)
    others = slices.other_values(case, runner.trial.rng("laws", "layout"))
    effects = {}
    for i, changed in enumerate(halves):
        result = runner.answer(slices.edited(case, changed, others)).get(key)
        if result is None or result.shape != usual.shape:
            return False
        change = (precision.widened(result) - precision.widened(usual)).nan_to_num(0, 0, 0)
        for j, half in enumerate(halves):
            effects[i, j] = precision.norm(slices.take(case, change, members, half))
    return effects[0, 0] * effects[1, 1] > _CONCENTRATION * effects[0, 1] * effects[1, 0]


def _mildest(
    runner: ExperimentRunner,
    alternatives: Iterable[tuple[Slices, Experiment]],
    followers: Followers,
    tolerance: Tolerance,
) -> Departure | bool:
    """True if the law holds in any of them, and False if none can be run."""
    departures: list[Departure] = []
    for slices, experiment in alternatives:
        if not runner.trial.domain.relations.hold_in(experiment.second):
            return False
        outcome = runner.outcome(experiment, slices, followers, tolerance, gradients=True)
        if outcome and not any(outcome.values()):
            return True
        departures += itertools.islice(filter(None, outcome.values()), 1)
    return min(departures, key=lambda one: one.share, default=False)
