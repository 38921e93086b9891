"""Each boolean argument, flipped."""

from collections.abc import Iterator
from functools import partial

from opvet._vary.variation import EVERY_CHECK, Origin, Variation


def derive(origin: Origin) -> Iterator[Variation]:
    for name, value in origin.scalars.items():
        if isinstance(value, bool):
            yield Variation(
                name="flags",
                description=f"{name} is {not value}",
                make=partial(origin.sample.replace, {name: not value}),
                checks=EVERY_CHECK,
                trusted=True,
            )
