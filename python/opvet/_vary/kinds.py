"""The kinds of variation, in the order of trial: a fault is reported at its simplest trigger."""

from collections.abc import Callable, Iterator, Mapping

from opvet._vary import flags
from opvet._vary.variation import Origin, Variation

KINDS: Mapping[str, Callable[[Origin], Iterator[Variation]]] = {
    "flags": flags.derive,
}
