"""Sends every `custom_op` through the C++ dispatcher, where the observer sees it.

From torch 2.14 on, one is dispatched in Python by default, and runs no RecordFunction callback.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from opvet import _torch_private

_SWITCH = "_enable_pyobj_dispatch"


@contextlib.contextmanager
def observably() -> Iterator[None]:
    """Also covers the operators that are defined meanwhile. It does not nest."""
    overload = _torch_private.OpOverload
    switch = getattr(overload, _SWITCH, None)
    if switch is None:
        yield
        return
    wanted: dict[Any, bool] = {}

    def postpone(operator: Any, enabled: bool = True) -> None:
        wanted[operator] = enabled

    for definition in list(_torch_private.CUSTOM_OPS.values()):
        operator = _torch_private.attribute(definition, "_opoverload")
        if _torch_private.attribute(operator, "_is_pyobj_dispatcher_enabled")():
            postpone(operator)
            switch(operator, False)
    setattr(overload, _SWITCH, postpone)
    try:
        yield
    finally:
        setattr(overload, _SWITCH, switch)
        # One that was redefined meanwhile has no entry in the dispatcher any more.
        alive = {id(definition._opoverload) for definition in _torch_private.CUSTOM_OPS.values()}
        for operator, enabled in wanted.items():
            if id(operator) in alive:
                switch(operator, enabled)
