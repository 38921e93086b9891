"""Laws of a result's own form, and of a buffer that is overwritten."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from opvet._checks.laws.experiments import Departure, ExperimentRunner
from opvet._checks.laws.slices import has_both_signs
from opvet._core.case import Case
from opvet._core.domain import other_values
from opvet._core.indices import Column
from opvet._core.key import Key
from opvet._numerics import precision, structure

# Along a dimension: what is one if the form holds.
_ROWS: Mapping[str, Callable[[Tensor, int], Tensor]] = {
    "sum to one": lambda t, dim: t.sum(dim),
    "are log-probabilities": lambda t, dim: t.exp().sum(dim),
    "have a norm of one": lambda t, dim: t.norm(dim=dim),
    "have a mean square of one": lambda t, dim: t.square().mean(dim),
}
_RANGES = {"lies from 0 to 1": (0, 1), "lies from -1 to 1": (-1, 1)}
_NOT_ZERO, _OVERWRITTEN = "is not all zeros", "does not depend on what it held before"
# A form is learnt within the first share, which 16 bits keep to, and is broken beyond the second.
_CLOSE, _FAR = 0.02, 0.1
# In a shorter row an epsilon may outweigh the values. Fewer elements may be zeros by chance.
_SHORTEST_ROW, _FEWEST = 4, 16
_SCALES = (64, -64)
_MOST_RESULTS = 4


@dataclass(frozen=True)
class Form:
    key: Key
    name: str
    dim: int | None = None

    def departure(
        self, runner: ExperimentRunner, case: Case, close: bool = False
    ) -> Departure | bool:
        """True if it holds, and False if that cannot be told."""
        result = runner.answer(case).get(self.key)
        if result is None or not structure.is_movable(result) or result.is_complex():
            return False
        if self.name == _OVERWRITTEN:
            return self._overwritten(runner, case, result)
        values, margin = precision.widened(result), _CLOSE if close else _FAR
        if self.name == _NOT_ZERO:
            if values.numel() < _FEWEST:
                return False
            holds = values.count_nonzero() > (0.9 * values.numel() if close else 0)
            return bool(holds) or self._departure(1, "every element is 0")
        if self.dim is None:
            low, high = _RANGES[self.name]
            excess = (values - values.clamp(low, high)).abs().nan_to_num(0, 0, 0)
            worst = float(values.flatten()[excess.argmax()])
            return bool(excess.max() <= margin) or self._departure(1, f"it holds {worst:.4g}")
        if self.dim >= values.dim() or values.shape[self.dim] < _SHORTEST_ROW:
            return False
        # A row that is masked throughout may be left as zeros.
        sums = _ROWS[self.name](values, self.dim)[
            values.any(self.dim) & ~values.isnan().any(self.dim)
        ]
        if not sums.numel():
            return False
        worst = float(sums[(sums - 1).abs().argmax()])
        share = abs(worst - 1)
        return share <= margin or self._departure(share, f"for one row that figure is {worst:.4g}")

    def _overwritten(
        self, runner: ExperimentRunner, case: Case, result: Tensor
    ) -> Departure | bool:
        old = case.leaves[self.key.input].detach()
        marked = case.with_values({self.key.input: old.nan_to_num(0, 0, 0).abs() + 1})
        again = runner.answer(marked).get(self.key)
        if again is None or again.shape != result.shape:
            return False
        kept = (again == marked.leaves[self.key.input]) & (again != result)
        if kept.any():
            index = kept.nonzero()[0].tolist()
            return self._departure(1, f"{self.key.input}{index or ''} keeps its old value")
        return not runner.trial.comparator.plain_difference({self.key: again}, {self.key: result})

    def _departure(self, share: float, worst: str) -> Departure:
        return Departure(self.key, share, "the example, and this one", worst)

    @property
    def is_range(self) -> bool:
        return self.name in _RANGES

    @property
    def is_of_a_buffer(self) -> bool:
        return self.name == _OVERWRITTEN

    def __str__(self) -> str:
        if self.dim is not None:
            return f"the rows of {self.key.quoted} along dimension {self.dim} {self.name}"
        return f"{self.key.quoted} {self.name}"


def learn(runner: ExperimentRunner, case: Case, large: bool = False) -> list[Form]:
    """Those that also hold for other values, and so are the operator's doing.

    A range is told from small inputs only by `large` ones. Without them it is a guess.
    """
    answer, domain = runner.answer(case), runner.trial.domain
    forms = [form for key in list(answer)[:_MOST_RESULTS] for form in _possible(key, answer[key])]
    # Indices may leave out in another case what they happen to cover in this one.
    if domain.relations.indices.keys() - map(Column, domain.relations.derivations):
        forms = [form for form in forms if not form.is_of_a_buffer]

    def holding(some: list[Form], values: Mapping[Key, Tensor]) -> list[Form]:
        other = case.with_values(values) if values else case
        return [form for form in some if form.departure(runner, other, close=True) is True]

    forms, rng = holding(forms, {}), runner.trial.rng("laws", "forms")
    floats = {k: t for k, t in domain.arguments(case).items() if structure.is_movable(t)}
    floats = {key: t.detach() for key, t in floats.items() if not structure.is_discrete(t)}
    forms = holding(forms, other_values(floats, rng)) if floats else []
    signed = {
        key: t for key, t in floats.items() if has_both_signs(t) and not structure.is_constrained(t)
    }
    ranges = [form for form in forms if form.is_range and signed]
    for scale in _SCALES if large else ():
        ranges = holding(ranges, {key: tensor.abs() * scale for key, tensor in signed.items()})
    return [form for form in forms if not form.is_range or form in ranges]


def _possible(key: Key, result: Tensor) -> Iterator[Form]:
    for dim in (
        range(result.dim()) if structure.is_movable(result) and not result.is_complex() else ()
    ):
        row = precision.widened(
            result[tuple(slice(None) if d == dim else -1 for d in range(result.dim()))]
        )
        names = (name for name, figure in _ROWS.items() if abs(figure(row, 0) - 1) <= _CLOSE)
        yield from (Form(key, name, dim) for name in names)
    yield from (Form(key, name) for name in (*_RANGES, _NOT_ZERO))
    yield from [Form(key, _OVERWRITTEN)] if key.role == "written" else []
