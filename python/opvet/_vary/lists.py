"""A long list of tensors cut to its first few, as when an optimiser is given a smaller model."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from opvet._compare.trial import Trial
from opvet._core.case import Case, Change
from opvet._core.subject import Subject
from opvet._hooks import tree
from opvet._model.prose import listed
from opvet._numerics.structure import is_plain
from opvet._vary.variation import Variation

_LONG = 16
# An operator may take its arguments in twos, or in threes.
_SHORT = (4, 6)


def shortened(trial: Trial) -> Iterator[Variation]:
    """All lists of the longest one's length are cut alike. The shortest cut comes first."""
    subject, case, domain = trial.subject, trial.case, trial.domain
    args, kwargs = case.arguments()
    declared = sum(not parameter.keyword_only for parameter in subject.identity.parameters)
    named = dict(zip(case.argument_names, [*args, *kwargs.values()], strict=True))
    lists = {name: value for name, value in named.items() if type(value) in (list, tuple)}
    # Further positional arguments may be several lists in one, so they must all be alike.
    if len(args) - declared >= _LONG and _are_alike(args[declared:]):
        length, names = len(args) - declared, case.argument_names[declared : len(args)]
        least, described = 0, ["the further arguments"]
    else:
        declared = len(args)
        length = max((len(v) for v in lists.values() if tree.tensors_in(v, "")), default=0)
        names = [name for name, value in lists.items() if len(value) == length]
        least, described = _with_every_kind([lists[name] for name in names]), names
    if length < _LONG or domain.builder or any(key.path[0] in names for key in domain.fixed):
        return
    if domain.relations.integers or _may_restate(subject, set(names), length):
        return
    for size in dict.fromkeys(max(size, least) for size in _SHORT):
        description = f"the first {size} of {length} in {listed(described)}"
        cut = partial(_cut, subject, names, declared, size)
        yield Variation.of(Change.SIZE, description, cut, kind="sizes")


def _kind(value: Any) -> tuple[Any, ...]:
    if not isinstance(value, Tensor):
        return (type(value),)
    is_dense = is_plain(value) and value.is_contiguous()
    return value.dtype, value.device, value.requires_grad, value.dim(), is_dense


def _are_alike(values: Sequence[Any]) -> bool:
    plain = all(map(_is_plain_tensor, values))
    return plain and len({(_kind(value), value.shape) for value in values}) == 1


def _with_every_kind(lists: Sequence[Sequence[Any]]) -> int:
    """The length from which no later element has a new dtype, rank or layout."""
    rows = [
        tuple(_kind(leaf) for _, leaf in tree.flatten(row)[0]) for row in zip(*lists, strict=True)
    ]
    return max((rows.index(row) + 1 for row in set(rows)), default=0)


def _may_restate(subject: Subject, names: set[str], length: int) -> bool:
    """Whether an integer or another tensor may count the elements, index them or hold them all."""
    leaves = subject.example.leaves.items()
    shapes = {t.shape for k, t in leaves if k.path[0] in names and _is_plain_tensor(t)}
    others = [t for k, t in leaves if k.path[0] not in names and isinstance(t, Tensor)]
    return any(type(leaf) is int and abs(leaf) >= _SHORT[0] for _, leaf in leaves) or any(
        not _is_plain_tensor(tensor) or (tensor.numel() >= length and tensor.shape not in shapes)
        for tensor in [*others, *subject.state.values()]
    )


def _is_plain_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and is_plain(value)


def _cut(subject: Subject, names: Sequence[str], declared: int, size: int, case: Case) -> Case:
    args, kwargs = case.arguments()
    if declared < len(args):
        return subject.with_arguments(case, args[: declared + size], kwargs)
    named = zip(case.argument_names, [*args, *kwargs.values()], strict=True)
    every = {name: value[:size] if name in names else value for name, value in named}
    positional = [every[name] for name, _ in case.positional]
    return subject.with_arguments(case, positional, {name: every[name] for name in kwargs})
