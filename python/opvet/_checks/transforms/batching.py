"""vmap against a loop, alone and composed with vjp."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from opvet._checks.baseline import Answer, Baseline, gradient_key
from opvet._checks.transforms.pure import Inapplicable, Pure, Tensors
from opvet._model.finding import Finding
from opvet._numerics.dice import Dice
from opvet._numerics.difference import difference
from opvet._numerics.nearby import jiggled, nearby
from opvet._subject.copies import as_like, is_plain
from opvet._subject.subject import ForwardRaised, Raised, blaming

# Every choice of batched inputs is tried for up to three tensors.
_MOST_CHOICES = 7
# A batch is the example and twice a neighbour, so that it is not its own mirror image. Each
# member's cotangent is scaled by a power of two, which scales its gradient exactly.
_SCALES = (1, 1, 2)
# A scalar's rounding error takes few values, so a few neighbours often share one by chance.
_NEIGHBOURS = 16
_HINT = "look at the vmap rule: does it use in_dims, and return the right out_dims?"


@dataclass(frozen=True)
class _Batch:
    tensors: Tensors
    dims: dict[str, int | None]
    members: tuple[Baseline, ...]
    moved_cotangents: Tensors = dataclasses.field(default_factory=dict)
    moved_first: Answer = dataclasses.field(default_factory=dict)  # The first member's answer.

    def cotangents(self) -> Tensors:
        each = [member.cotangents() for member in self.members]
        return {
            name: torch.stack([v[name] * scale for v, scale in zip(each, _SCALES, strict=True)])
            for name in each[0]
        } | self.moved_cotangents

    def jiggled(self, dice: Dice) -> "_Batch":
        first = self.members[0]
        coarsest = first.coarsest
        return dataclasses.replace(
            self,
            tensors=self.tensors | jiggled(self.tensors, coarsest, dice),
            moved_cotangents=jiggled(self.cotangents(), coarsest, dice),
            moved_first=dice.scalars.choice(first.neighbours or [{}]),
        )

    def __str__(self) -> str:
        dims = {name: dim for name, dim in self.dims.items() if dim is not None}
        side = "last" if -1 in dims.values() else "first"
        return f"with {', '.join(dims)} batched along the {side} dimension"


def vmap(pure: Pure) -> Iterator[Finding]:
    def answer(batch: _Batch) -> Answer:
        results: Answer = torch.vmap(pure, in_dims=(batch.dims,))(batch.tensors)
        return results

    yield from _check(pure, "vmap", answer)


def vmap_of_vjp(pure: Pure) -> Iterator[Finding]:
    def answer(batch: _Batch) -> Answer:
        mapped = torch.vmap(pure.vjp, in_dims=(batch.dims, 0))
        results: Answer = mapped(batch.tensors, batch.cotangents())
        return results

    pure.require_gradients()
    yield from _check(pure, "vmap of vjp", answer)


def vjp_of_vmap(pure: Pure) -> Iterator[Finding]:
    def answer(batch: _Batch) -> Answer:
        mapped = torch.vmap(pure, in_dims=(batch.dims,))
        results = pure.vjp(batch.tensors, batch.cotangents(), mapped)
        firsts = batch.members[0].answer | batch.moved_first
        for name in pure.wrt:
            key, dim = gradient_key(name), batch.dims[name]
            if dim is not None:
                results[key] = results[key].movedim(dim, 0)
            elif (first := firsts[key]).isfinite().all():
                # A shared input gets the sum. What the example leaves of it is the neighbour's.
                unit = (results[key] - first) / sum(_SCALES[1:])
                results[key] = torch.stack([first, *(unit * scale for scale in _SCALES[1:])])
            else:
                del results[key]
        return results

    pure.require_gradients()
    yield from _check(pure, "vjp of vmap", answer)


def _check(pure: Pure, transform: str, answer: Callable[[_Batch], Answer]) -> Iterator[Finding]:
    """A refusal of some choices, as by a rule that needs all inputs batched, skips only those."""
    refusal: Exception | None = Inapplicable()
    for batch in pure.shared(_batches):
        try:
            with blaming(ForwardRaised):
                stacked = answer(batch)
        except Raised as raised:
            refusal = raised if isinstance(refusal, Inapplicable) else refusal
            continue
        refusal = None
        for name, tensor in stacked.items():
            if tensor.shape[:1] != (len(_SCALES),):
                evidence = f"{name} has shape {list(tensor.shape)} for a batch of {len(_SCALES)}"
                yield pure.finding(f"{transform} {batch}", evidence, _HINT)
                return
        for index, member in enumerate(batch.members):
            one = _slice(pure, stacked, index)
            one = {found.name: one[found.name] for found in member.disagreements(one)}
            if not one:
                continue
            # A batching rule may round where the plain kernel is exact, and so does a shared
            # input's sum. Only the batched runs show how much.
            around = [_slice(pure, other, index) for other in _around(pure, batch, answer)]
            for name in list(one):
                others = [other[name] for other in around if name in other]
                if not difference(member.answer[name], one[name], others, member.coarsest):
                    del one[name]
            yield from pure.compare(f"{transform} {batch}", one, _HINT, member)
    if refusal:
        raise refusal


def _slice(pure: Pure, stacked: Answer, index: int) -> Answer:
    gradients = set(map(gradient_key, pure.wrt))
    return {
        k: t[index] / _SCALES[index] if k in gradients else t[index] for k, t in stacked.items()
    }


def _around(pure: Pure, batch: _Batch, answer: Callable[[_Batch], Answer]) -> list[Answer]:
    """The batched answers when the inputs and cotangents move by a few roundings."""
    dice, answers = pure.trial.dice("vmap", "around"), []
    for _ in range(_NEIGHBOURS):
        with contextlib.suppress(Raised), blaming(ForwardRaised):  # Outside the domain.
            answers.append(answer(batch.jiggled(dice)))
    return answers


def _batches(pure: Pure) -> list[_Batch]:
    trial, batches = pure.trial, []
    tensors = {name: t for name, t in pure.inputs().items() if is_plain(t)}

    def member(values: Tensors) -> Baseline:
        """Compact copies, like the slices of a batch."""
        compact = {
            n: as_like(trial.sample.values[n], t.contiguous().clone()) for n, t in values.items()
        }
        sample = trial.sample.replace(compact)
        return Baseline(trial.subject, sample, pure.baseline.written, trial.dice("vmap"))

    moved = nearby(tensors, trial.dice("vmap", "neighbour"))
    # The members of a batch cannot all write to one tensor.
    written = tuple(name for name in tensors if name in pure.writable)
    choices = _choices([name for name in tensors if name not in written], pure)
    for choice in filter(None, (written + choice for choice in [(), *choices])):
        example = {name: tensors[name] for name in choice}
        neighbour = {name: moved.get(name, tensors[name]) for name in choice}
        try:
            first = member(example)
        except ForwardRaised:
            continue
        try:
            second = member(neighbour)
        except ForwardRaised:  # Outside the domain.
            second = first
        if second is first or second.backward_error or _shapes(second) != _shapes(first):
            second, neighbour = first, example
        # What is written stays batched first: PyTorch's own batch norm loses the update otherwise.
        movable = [name for name in choice if tensors[name].dim() and name not in written]
        for last in ([], movable) if movable else ([],):
            inputs = pure.inputs()
            dims = {name: -(name in last) if name in choice else None for name in inputs}
            for name in choice:
                members = [example[name], neighbour[name], neighbour[name]]
                inputs[name] = torch.stack(members, -(name in last))
            batches.append(_Batch(inputs, dims, (first, second, second)))
    return batches


def _choices(names: list[str], pure: Pure) -> list[tuple[str, ...]]:
    """Single inputs first, so that a finding has its simplest trigger."""
    if 2 ** len(names) - 1 <= _MOST_CHOICES:
        sizes = range(1, len(names) + 1)
        return [choice for size in sizes for choice in itertools.combinations(names, size)]
    draw = pure.trial.dice("vmap", "choices").scalars
    singles = [(name,) for name in [names[0], *draw.sample(names[1:], 3)]]
    mixed = [tuple(draw.sample(names, draw.randrange(2, len(names)))) for _ in range(2)]
    return [*singles, *mixed, tuple(names)]


def _shapes(baseline: Baseline) -> dict[str, torch.Size]:
    return {name: t.shape for name, t in baseline.answer.items() if not t.is_nested}
