"""Notices when code that is no operator gets at a tensor's memory.

Python has to ask through a few methods, which are replaced for a while. C++ asks the storage, which
is marked copy-on-write between operators: taking a mutable pointer clears the mark. No other
storage shares the memory, so nothing is ever copied.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from opvet import _torch_private
from opvet._core.copies import bytes_of
from opvet._hooks.attributes import replaced

_ACCESSORS = ("data_ptr", "const_data_ptr", "numpy", "tolist", "__dlpack__")

# (the method's name, the tensor, a function that makes the call) -> what the call returns
OnAccess = Callable[[str, Tensor, Callable[[], Any]], Any]


@contextlib.contextmanager
def reporting_access(on_access: OnAccess) -> Iterator[None]:
    def replacement(name: str, original: Any) -> Any:
        @functools.wraps(original)
        def method(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
            return on_access(name, tensor, lambda: original(tensor, *args, **kwargs))

        return method

    methods = [(Tensor, name) for name in _ACCESSORS if hasattr(Tensor, name)]
    with contextlib.ExitStack() as undo:
        for cls, name in [(_torch_private.FakeTensor, "tolist"), *methods]:
            undo.enter_context(replaced(cls, **{name: replacement(name, getattr(cls, name))}))
        yield


def is_due_to_mark(error: Exception) -> bool:
    """Whether a kernel raised only because of the mark: at::parallel_for may not clear it."""
    return "Materializing a storage in the loop function" in str(error)


class Wire:
    """Watches one storage. No dispatch mode may be active while it is used."""

    def __init__(self, storage: torch.UntypedStorage, *, kept_alive: bool) -> None:
        """`kept_alive`: the memory is known to last as long as the storage, unlike from_blob's."""
        self._storage, self._kept_alive = storage, kept_alive
        self._handle = bytes_of(storage)[:0]
        self._armed = False
        self._snapshot: Tensor | None = None  # For memory that is not an allocator's, as NumPy's.

    def arm(self) -> None:
        if self._storage.nbytes() == 0:
            return
        try:
            _torch_private.lazy_clone(self._handle)
            self._armed = True
        except RuntimeError:
            self._snapshot = bytes_of(self._storage).clone() if self._kept_alive else None

    def disarm(self) -> bool:
        """Returns whether the memory was touched since `arm`."""
        if self._armed:
            self._armed = False
            touched = not _torch_private.is_cow_tensor(self._handle)
            self._storage.data_ptr()
            return touched
        snapshot, self._snapshot = self._snapshot, None
        return snapshot is not None and not torch.equal(snapshot, bytes_of(self._storage))
