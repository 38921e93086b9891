"""Which inputs require grad: each frozen, each alone, none, and those that did not."""

from collections.abc import Collection, Iterator
from functools import partial

from torch import nn

from opvet._numerics.nearby import is_movable
from opvet._subject.copies import as_like
from opvet._subject.sample import Sample
from opvet._vary.variation import MOST_SINGLES, Origin, Variation, listed, stated


def derive(origin: Origin) -> Iterator[Variation]:
    wanted = [name for name, tensor in origin.tensors.items() if tensor.requires_grad]
    singles = wanted[:MOST_SINGLES]
    subsets: list[tuple[str, ...]] = [(name,) for name in singles]
    subsets += [tuple(other for other in wanted if other != name) for name in singles]
    for frozen in filter(None, dict.fromkeys([*subsets, tuple(wanted)])):
        yield Variation(
            name="grads",
            description=stated(frozen, "frozen"),
            make=partial(_with_grads, origin, frozen, ()),
            checks=("mutation", "alias", "backward"),
            trusted=True,
            same_values=True,
        )
    # A module's buffers, and a tensor that forward fills, are not meant to have gradients.
    own = origin.subject.module_tensors
    buffers = [name for name, tensor in own.items() if not isinstance(tensor, nn.Parameter)]
    idle = [
        name
        for name, tensor in origin.tensors.items()
        if is_movable(tensor) and name not in (*wanted, *origin.writable, *buffers)
    ]
    for name in idle[:MOST_SINGLES]:
        yield Variation(
            name="grads",
            description=f"{name} requires grad" + (f", and not {listed(wanted)}" if wanted else ""),
            make=partial(_with_grads, origin, wanted, (name,)),
            checks=("backward", "gradient"),
            # It may be a constant by the operator's contract, as a mask or a table of angles is.
            trusted=False,
            may_refuse_late=True,
        )


def _with_grads(origin: Origin, frozen: Collection[str], thawed: Collection[str]) -> Sample:
    tensors = origin.tensors
    return origin.sample.replace(
        {name: as_like(tensors[name], tensors[name], name in thawed) for name in (*frozen, *thawed)}
    )
