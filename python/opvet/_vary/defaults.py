"""Optional arguments left out, spelled out, passed as None, or given where the example has None."""

import itertools
import re
from collections.abc import Iterator
from functools import partial

import torch

from opvet._numerics.nearby import is_movable
from opvet._subject.sample import Sample, describe
from opvet._subject.signature import REQUIRED
from opvet._vary.variation import EVERY_CHECK, MOST_SINGLES, Origin, Variation, stated

_variation = partial(Variation, name="defaults", checks=EVERY_CHECK)
# The optional tensors whose shape can be guessed: that of a row, or of the whole.
_GUESSABLE = re.compile(r"bias|weight|residual|gamma|beta")


def derive(origin: Origin) -> Iterator[Variation]:
    yield from _left_out(origin)
    if origin.omitted:
        yield _variation(
            description=stated(origin.omitted, "passed, at the default"),
            make=partial(origin.passing, origin.omitted),
            checks=("backward", "compile"),
            trusted=True,
        )
    yield from _none_for_a_tensor(origin)
    yield from _tensor_for_none(origin)


def _left_out(origin: Origin) -> Iterator[Variation]:
    sample, parameters = origin.sample, origin.subject.identity.parameters
    pinned = {sample.owners.get(leaf) for leaf in origin.fixed}
    optional = {p.name for p in parameters if p.default is not REQUIRED} - pinned
    args, kwargs = sample.arguments()
    names = [name for name, _ in sample.positional]
    trailing = list(itertools.takewhile(optional.__contains__, reversed(names)))
    keywords = [name for name in kwargs if name in optional]
    choices = [[name] for name in keywords] + [trailing[: n + 1] for n in range(len(trailing))]
    if keywords and len(keywords + trailing) > 1:
        choices.append(keywords + trailing)
    for dropped in choices:
        yield _variation(
            description=stated(dropped, "left out"),
            make=partial(
                origin.subject.sample_of,
                [value for name, value in zip(names, args, strict=True) if name not in dropped],
                {name: value for name, value in kwargs.items() if name not in dropped},
            ),
            trusted=True,
        )


def _none_for_a_tensor(origin: Origin) -> Iterator[Variation]:
    """A Function rarely says that its bias is optional, so each later tensor is tried."""
    declared = {p.name for p in origin.subject.identity.parameters if p.takes_none}
    arguments = [name for name, _ in (*origin.sample.positional, *origin.sample.keywords)]
    candidates = [name for name in arguments[1:] if name in origin.tensors]
    if origin.subject.identity.operator is not None:
        candidates = [name for name in candidates if name in declared]
    for name in candidates[-MOST_SINGLES:]:
        sample = origin.sample.replace({name: None})
        if name in declared or origin.attempt(sample):
            yield _variation(
                description=f"{name} is None",
                make=partial(origin.sample.replace, {name: None}),
                trusted=name in declared,
            )


def _tensor_for_none(origin: Origin) -> Iterator[Variation]:
    """Only for an operator that checks the shape, and so means to take the one that it accepts."""
    models = [*origin.results.values()][:1] + [*origin.sample.tensors.values()][:1]
    models = [model for model in models if is_movable(model) and model.dim()]
    names = [k for k, value in origin.settings.items() if value is None and _GUESSABLE.search(k)]
    if not models or not origin.on_cpu:
        return
    shapes = dict.fromkeys([*(m.shape[-1:] for m in models), *(m.shape for m in models)])
    for name in names[:MOST_SINGLES]:

        def given(shape: tuple[int, ...], grad: bool = False, name: str = name) -> Sample:
            like = torch.empty(shape, dtype=models[-1].dtype)
            values = origin.dice("defaults", name).uniform(like, 0.5, 1.5)
            return origin.passing({name: values.requires_grad_(grad)})

        # Longer than any guess, so that a kernel that checks nothing reads within it.
        if origin.attempt(given((max(model.numel() for model in models) + 1,))):
            continue
        grads = dict.fromkeys([bool(origin.sample.differentiable), False])
        guesses = (given(shape, grad) for shape in shapes for grad in grads)
        if sample := next(filter(origin.provides_for, guesses), None):
            yield _variation(
                description=f"{name} is given, as {describe(sample.values[name])}",
                make=partial(sample.replace, {}),
                trusted=False,
                may_refuse_late=True,
            )
