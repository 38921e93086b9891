"""Results that autograd does not link to the inputs, and operators that have no formula."""

import contextlib
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from opvet import _torch_private
from opvet._checks.trial import Trial
from opvet._hooks import tree
from opvet._model.finding import Finding
from opvet._numerics import precision
from opvet._numerics.nearby import is_movable
from opvet._numerics.terrain import Terrain
from opvet._subject.autograd_graph import nodes_behind
from opvet._subject.differentiable import with_values
from opvet._subject.subject import ForwardRaised, Run

# Steps, as powers of two of an input's scale: far above its rounding, and far below the steps of
# any quantiser that its dtype can hold.
_RUNG = {torch.bfloat16: -4, torch.float16: -6, torch.float32: -12, torch.float64: -20}
# Two equal steps along a slope change a result alike. Across jumps, they change other elements.
_ALIKE = 0.3
_LINES = 2
# The node that PyTorch puts behind an operator with nothing registered for autograd.
_FALLBACK = "WarnNotImplemented"


def sloped_results(trial: Trial, name: str, among: Collection[str]) -> list[str]:
    """The results that move smoothly with an input. Those of a quantiser or an argmax do not."""
    tensor, baseline = trial.sample.values[name], trial.baseline
    results = [result for result in among if is_movable(trial.observation.run.results[result])]
    if not is_movable(tensor) or not results:
        return []
    terrain, dice, rung = Terrain(tensor), trial.dice("slope", name), _RUNG[baseline.coarsest]
    for _ in range(_LINES):
        line = terrain.line(rung, dice.normal(terrain.like).sign(), None, rung, dice)
        samples = [with_values(trial.sample, {name: line.point(i)}) for i in range(3)]
        try:
            runs = [trial.subject.run(sample) for sample in samples]
        except ForwardRaised:
            return []
        results = [r for r in results if _is_straight([run.results.get(r) for run in runs])]
        if not results:
            break
    return results


def _is_straight(points: list[Tensor | None]) -> bool:
    values = [precision.widened(p).nan_to_num(0, 0, 0) for p in points if p is not None]
    if len(values) < len(points) or len({value.shape for value in values}) > 1:
        return False
    a, b, c = values
    return precision.norm(a - 2 * b + c) < _ALIKE * precision.norm(c - a)


def cut_results(trial: Trial) -> Iterator[Finding]:
    seen, example = trial.observation, trial.origin
    results = tree.tensors_in(seen.run.output, "result")
    floats = [name for name, result in results.items() if is_movable(result)]
    # detach() returns its input, and an optimiser's step what it has written.
    aliases = {alias.result for alias in seen.calls[-1].effects.aliases}
    cut = [name for name in floats if not results[name].requires_grad and name not in aliases]
    if example and example.sample.differentiable.keys() >= trial.sample.differentiable.keys():
        cut = [name for name in cut if name in example.observation.run.differentiable]
    # A Function or an operator may have marked it non-differentiable, as is usual for a statistic.
    declarable = trial.subject.identity.operator is not None or any(
        call.kind == "forward" or (call.kind == "operator" and not call.builtin)
        for call in seen.calls
    )
    if cut and seen.run.differentiable and (declarable or trial.subject.identity.location is None):
        expected = {floats[0], *_differentiable_in_reference(trial, list(results))}
        if example:
            expected.update(example.observation.run.differentiable)
        cut = [name for name in cut if name in expected or name.count("[") > 1]
    for name in trial.sample.differentiable if cut else ():
        if sloped := sloped_results(trial, name, cut):
            in_a_container = declarable and isinstance(seen.run.output, list | dict)
            proved = not seen.run.differentiable and (in_a_container or not declarable)
            yield Finding(
                code="detached-result",
                severity="error" if proved else "warning",
                message=f"`{sloped[0]}` depends on `{name}`, and does not require grad",
                subject=trial.subject.name,
                argument=name,
                location=trial.subject.identity.location,
                notes=(
                    (
                        "hint",
                        "a Function tracks only the tensors that it returns alone or in a tuple"
                        if in_a_container
                        else "look for detach, .data, no_grad, mark_non_differentiable, or a "
                        "kernel that is launched outside a Function",
                    ),
                ),
            )
            return


def _differentiable_in_reference(trial: Trial, names: list[str]) -> list[str]:
    with contextlib.suppress(ForwardRaised):
        if trial.reference is not None and not isinstance(trial.reference, torch.nn.Module):
            output = trial.subject.calling(trial.reference).run(trial.sample).output
            theirs = tree.tensors_in(output, "result").values()
            return [name for name, t in zip(names, theirs, strict=False) if t.requires_grad]
    return []


def without_formula(
    trial: Trial, run: Run, gradients: Mapping[str, Tensor | None]
) -> Iterator[Finding]:
    """PyTorch only warns of such an operator, once, and passes on what its kernel recorded."""
    if not any(_FALLBACK in node.name() for node in nodes_behind(run.differentiable.values())):
        return
    lost = [name for name, gradient in gradients.items() if gradient is None]
    lost = [name for name in lost if sloped_results(trial, name, run.differentiable)]
    yield Finding(
        code="missing-autograd",
        severity="error" if lost else "warning",
        message=f"an operator has no autograd formula, so `{lost[0]}` gets no gradient"
        if lost
        else "an operator has no autograd formula, and relies on a fallback that is deprecated",
        subject=trial.subject.name,
        argument=lost[0] if lost else None,
        location=trial.subject.identity.location,
        notes=(("hint", "call register_autograd, or register it as CompositeImplicitAutograd"),),
    )


def has_custom_node(run: Run) -> bool:
    """Whether a backward behind the results was written by hand, in Python or in C++."""
    ours = nodes_behind(copy.tensor for copy in run.inputs.values() if copy.tensor.grad_fn)
    ours = {node for node in ours if node.name().startswith("_Attach")}
    return any(
        isinstance(node, _torch_private.BackwardCFunction) or "CppNode" in node.name()
        for node in nodes_behind(run.differentiable.values()) - ours
    )
