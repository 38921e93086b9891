"""Each boolean argument flipped, also one left at its default; then all; then a module's mode."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from opvet._vary.variation import EVERY_CHECK, Origin, Variation, listed

# Some flags promise something of the data, and some ask for a surrogate gradient. Flipping one of
# those is misuse, and only its name can tell.
_LOADED = re.compile(
    r"assume|sorted|unique|hermitian|symmetric|contig|coalesced|normali[sz]ed|log_|logit|upper"
    r"|lower|hard|detach|straight|(\b|_)ste(\b|_)|grad|approx|fast|unsafe|check|valid",
    re.IGNORECASE,
)


def derive(origin: Origin) -> Iterator[Variation]:
    yield from of_arguments(origin)
    yield from _other_mode(origin)


def of_arguments(origin: Origin) -> Iterator[Variation]:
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


def _other_mode(origin: Origin) -> Iterator[Variation]:
    subject, module = origin.subject, origin.subject.identity.module
    parts = list(module.modules()) if module is not None else []
    # A scripted module keeps its flag in C++, from where it would not be put back.
    if not parts or any(isinstance(part, torch.jit.ScriptModule) for part in parts):
        return
    training = not parts[0].training

    def in_other_mode(*args: Any, **kwargs: Any) -> Any:
        for part in parts:  # Not with train(), which a module may override to merge its weights.
            part.training = training
        return subject.identity.call(*args, **kwargs)

    yield Variation(
        name="flags",
        description=f"the module is in {'training' if training else 'eval'} mode",
        make=lambda: origin.sample,
        checks=tuple(check for check in EVERY_CHECK if check != "reference"),
        # A quantiser's surrogate gradient, for one, is used in only one of the modes.
        trusted=False,
        subject=subject.calling(in_other_mode),
    )
