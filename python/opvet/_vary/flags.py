"""Each boolean argument flipped, also one that the example leaves at its default; then all."""

import re
from collections.abc import Iterator
from functools import partial

from opvet._vary.variation import EVERY_CHECK, Origin, Variation, listed

# Some flags promise something of the data, and some ask for a surrogate gradient. Flipping one of
# those is misuse, and only its name can tell.
_LOADED = re.compile(
    r"assume|sorted|unique|hermitian|symmetric|contig|coalesced|normali[sz]ed|log_|logit|upper"
    r"|lower|hard|detach|straight|(\b|_)ste(\b|_)|grad|approx|fast|unsafe|check|valid",
    re.IGNORECASE,
)


def derive(origin: Origin) -> Iterator[Variation]:
    flipped = {name: not value for name, value in origin.settings.items() if type(value) is bool}
    choices = [{name: value} for name, value in flipped.items()]
    for changes in choices + [flipped] * (len(flipped) > 1):
        yield Variation(
            name="flags",
            description=listed(f"{name} is {value}" for name, value in changes.items()),
            make=partial(origin.passing, changes),
            checks=EVERY_CHECK,
            trusted=not any(map(_LOADED.search, changes)),
        )
