"""Other values for a builder's parameters."""

import dataclasses
import enum
import typing
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from opvet._compare.trial import Trial
from opvet._core import subclasses
from opvet._core.builder import Parameter
from opvet._core.case import Case, Change
from opvet._core.domain import OutsideDomain, Rejected
from opvet._core.executor import ForwardRaised
from opvet._core.holders import Holders, Reach
from opvet._core.key import Key
from opvet._vary import scalars, size_targets
from opvet._vary.costs import CostModel
from opvet._vary.size_targets import Target
from opvet._vary.variation import Budget, Variation, past_limit, untried

_SEED = -1  # The parameter that stands for the seed. The others are numbered as they are declared.
_RESEEDS = 2
_MOST_LISTED = 16
_MOST_HUGE = 4
_CHANGES = {"sizes": Change.SIZE, "dtypes": Change.DTYPE, "values": Change.VALUES}
_SMALL = (1, 2, 3, 5)


class Parameters:
    """A `Space`. A parameter is a place in the signature, and one within a tuple of integers."""

    def __init__(self, trial: Trial, budget: Budget) -> None:
        assert trial.domain.builder is not None
        self._trial, self._budget, self._builder = trial, budget, trial.domain.builder
        self._declared: dict[Hashable, Parameter] = {}
        self._names = list(self._builder.parameters)
        for place, (name, declared) in enumerate(self._builder.parameters.items()):
            default = declared.default
            if Key.argument(name) in trial.domain.fixed:
                continue
            if (
                declared.allowed is None
                and isinstance(default, tuple | list)
                and {*map(type, default)} == {int}
            ):
                self._declared |= {
                    (place, i): Parameter(v, int, None) for i, v in enumerate(default)
                }
            else:
                self._declared[place, None] = declared

    def usual(self, parameter: Hashable) -> Any:
        return 0 if parameter == _SEED else self._declared[parameter].default

    def variation(self, values: Mapping[Hashable, Any]) -> Variation:
        change, named = Change(0), dict[str, Any]()
        for parameter, value in values.items():
            change |= _CHANGES.get(self._kind(parameter), Change.SETTING)
            if not isinstance(parameter, tuple):
                continue
            allowed, name = self._declared[parameter].allowed, self._names[parameter[0]]
            if allowed is not None and value not in allowed:
                raise OutsideDomain(f"{name} cannot be {value!r}")
            if parameter[1] is not None:
                whole = named.get(name, self._builder.parameters[name].default)
                value = type(whole)(
                    [value if i == parameter[1] else v for i, v in enumerate(whole)]
                )
            named[name] = value
        seed = (self._trial.executor.seed + values.get(_SEED, 0)) % 2**63
        description = self._builder.spelt(named)
        description += f" after torch.manual_seed({seed})" if _SEED in values else ""
        variation = Variation.of(
            change,
            description,
            lambda case: self._built(named, seed, case),
            kind=self._kind(next(iter(values))),
            number=repr(sorted(values.items(), key=repr)),
        )
        return dataclasses.replace(variation, space=self, values=values)

    def derive(self, kind: str) -> Iterator[Variation]:
        if kind == "values":
            yield from (
                self.variation({_SEED: n + 1}).setting(_SEED, False) for n in range(_RESEEDS)
            )
        least: dict[Hashable, int] = {}
        for parameter in filter(lambda parameter: self._kind(parameter) == kind, self._declared):
            declared = self._declared[parameter]
            if kind == "sizes" and not isinstance(declared.allowed, tuple):
                yield from self._sizes(parameter, least)
                continue
            others = [
                v for v in _others(declared) if v is not declared.default and v != declared.default
            ]
            yield from (
                self.variation({parameter: v}).setting(parameter) for v in others[:_MOST_LISTED]
            )
            yield from past_limit(
                Change.SETTING, f"{self._name(parameter)} at {{}}", others, _MOST_LISTED
            )
            if not others:
                why = "its default and its annotation suggest none"
                yield untried(Change.SETTING, f"other values of {self._name(parameter)}", why)
        # The longest sizes are the likeliest to be a sequence's or a batch's.
        free = [p for p in least if self._declared[p].allowed is None]
        free.sort(key=lambda parameter: -self.usual(parameter))
        for parameter in free[:_MOST_HUGE]:
            yield from size_targets.huge(
                self._budget, self, parameter, least, self._name(parameter)
            )
        yield from past_limit(Change.HUGE, "{} past 2^15", list(map(self._name, free)), _MOST_HUGE)

    def _sizes(self, parameter: Hashable, least: dict[Hashable, int]) -> Iterator[Variation]:
        usual, allowed = self.usual(parameter), self._declared[parameter].allowed
        costs = CostModel(self._budget, usual, lambda v: self.variation({parameter: v}))
        targets = [
            *size_targets.targets(max(usual, 1), self._trial.constants),
            *(Target((v,)) for v in _SMALL),
        ]
        if allowed is not None:  # The nearest that it allows, and its ends.
            targets = [
                dataclasses.replace(t, sizes=(_nearest(allowed, t.sizes[0]),)) for t in targets
            ]
            targets += [Target((allowed[0],), True), Target((allowed[-1],))] if allowed else []
        done, long_done = {usual}, False
        for target in filter(lambda target: not (target.most_bytes and long_done), targets):
            for size in target.sizes:
                if size in done:
                    break
                done.add(size)
                variation = self.variation({parameter: size})
                if not costs.reaches(size, target.allows(self._budget)):
                    why = (
                        "too costly for what it adds"
                        if target.most_bytes
                        else self._budget.exceeded
                    )
                    yield dataclasses.replace(variation, obstacle=why)
                elif not costs.accepts(size):
                    # The builder may accept it beside another change.
                    yield variation.setting(parameter, False)
                else:
                    least[parameter] = min(least.get(parameter, usual), size)
                    long_done |= bool(target.most_bytes)
                    yield (
                        variation.but(stress="long")
                        if target.most_bytes
                        else variation.setting(parameter, target.paired)
                    )
                    break

    def _built(self, named: Mapping[str, Any], seed: int, case: Case) -> Case:
        subject = self._trial.subject
        try:
            built = subject.with_arguments(case, *self._builder(named, seed))
        except ForwardRaised as raised:
            raise Rejected(f"{self._builder.name} raised {raised}") from raised
        passed = {key: leaf for key, leaf in built.leaves.items() if key not in subject.held}
        objects = [
            (k.path, leaf, Reach.PASSED)
            for k, leaf in passed.items()
            if not isinstance(leaf, Tensor)
        ]
        if Holders.of(objects, code=False).tensors:
            raise OutsideDomain("it returns an object that holds tensors, which cannot be replaced")
        if any(isinstance(form, subclasses.Jagged) for form in subject.forms.values()):
            raise OutsideDomain("it returns a jagged tensor, whose offsets cannot be replaced")
        forms = {
            key: built.leaves[key]
            for key in subject.forms
            if key in built.tensors and key in passed
        }
        return built.with_tensors({k: subclasses.take_apart(t)[0] for k, t in forms.items()})

    def _kind(self, parameter: Hashable) -> str:
        if parameter == _SEED:
            return "values"
        kinds = {bool: "flags", int: "sizes", torch.dtype: "dtypes"}
        return kinds.get(type(self.usual(parameter)), "scalars")

    def _name(self, parameter: Any) -> str:
        place, index = parameter
        return f"{self._names[place]}" + ("" if index is None else f"[{index}]")


def _others(declared: Parameter) -> list[Any]:
    default = declared.default
    if declared.allowed is not None:
        return list(declared.allowed)
    if isinstance(default, bool):
        return [not default]
    if isinstance(default, enum.Enum):
        return list(type(default))
    if default is None:
        samples: dict[type, list[Any]] = {
            int: [1, 3, 17],
            float: [0.75],
            bool: [False, True],
            torch.dtype: [torch.float32, torch.bfloat16],
        }
        kinds = typing.get_args(declared.annotation) or [declared.annotation]
        return [value for kind, values in samples.items() if kind in kinds for value in values]
    optional = [None] if type(None) in typing.get_args(declared.annotation) else []
    return [*scalars.alternatives(default), *optional]


def _nearest(allowed: Any, value: int) -> int:
    if not allowed:
        return value
    place = round((value - allowed.start) / allowed.step)
    nearest: int = allowed[min(max(place, 0), len(allowed) - 1)]
    return nearest
