"""The kinds of variation, in the order of trial: a fault is reported at its simplest trigger."""

from collections.abc import Callable, Iterator, Mapping

from opvet._vary import (
    cotangents,
    defaults,
    dtypes,
    flags,
    grads,
    layouts,
    results,
    scalars,
    sizes,
    twice,
    values,
)
from opvet._vary.variation import Origin, Variation

KINDS: Mapping[str, Callable[[Origin], Iterator[Variation]]] = {
    "results": results.derive,
    "grads": grads.derive,
    "flags": flags.derive,
    "defaults": defaults.derive,
    "cotangents": cotangents.derive,
    "layouts": layouts.derive,
    "twice": twice.derive,
    "sizes": sizes.derive,
    "dtypes": dtypes.derive,
    "scalars": scalars.derive,
    "values": values.derive,
}
