"""Notices when RecordFunction is switched off, which hides operators from the observer."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch

from opvet import _native, _torch_private

_lock = threading.Lock()
_listeners: list[Callable[[], None]] = []


@contextlib.contextmanager
def noticed(listener: Callable[[], None]) -> Iterator[None]:
    """Calls `listener` if it is off at either end, or if Python switches it off in between."""

    def look() -> None:
        if not _native.load().observer_sees_this_thread():
            listener()

    switch = _torch_private.enable_record_function

    def noticing_switch(enable: bool) -> None:
        if not enable:
            for each in tuple(_listeners):
                each()
        switch(enable)

    look()
    with _lock:
        _listeners.append(listener)
        setattr(torch.autograd, switch.__name__, noticing_switch)
    try:
        yield
    finally:
        look()
        with _lock:
            _listeners.remove(listener)
            if not _listeners:
                setattr(torch.autograd, switch.__name__, switch)
