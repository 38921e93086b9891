"""Optional arguments left out, spelled out, or passed as None."""

import itertools
from collections.abc import Iterator
from functools import partial

from opvet._subject.signature import REQUIRED
from opvet._vary.variation import EVERY_CHECK, MOST_SINGLES, Origin, Variation, stated

_variation = partial(Variation, name="defaults", checks=EVERY_CHECK)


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
