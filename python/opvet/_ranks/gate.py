"""In a rank: holds each collective back until it is waited for, and all its ranks have called it.

A backend hangs on a skipped collective, aborts on unequal sizes, and is silent on unequal dtypes.
Here none of these reaches it. And an asynchronous collective has never finished by luck.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from opvet import _torch_private
from opvet._core.observation import footprint_of
from opvet._hooks import frames
from opvet._hooks.attributes import replaced
from opvet._model.finding import Location
from opvet._numerics.structure import is_plain
from opvet._ranks import collectives
from opvet._ranks.collectives import POINT_TO_POINT, Collective, Posted
from opvet._ranks.matching import Fault

# Given the calls that are pending here, the numbers of those to make. None if the ranks are stuck.
Exchange = Callable[[list[Posted]], Sequence[int] | None]
_BaseWork: Any = dist.Work if dist.is_available() else object
# These take a tensor for its shape, or only for its address.
_NO_ACCESS = ("detach", "alias", "record_stream", "is_same_size", "is_pinned")
# A backend's thread lets go of its tensors some time after the wait. So that a measure of memory
# does not depend on when, this many finished calls are held here.
_HELD = 8
_WAIT_HINT = "call wait() on the handle first, or wait_tensor on a functional collective's result"


class Aborted(BaseException):
    """The ranks are stuck, or another has raised. It passes through `except Exception`."""


@dataclass(eq=False)
class _Call:
    posted: Posted
    collective: Collective | None
    backends_work: Any = None
    # Whether a later one of its group has been waited for, which under NCCL covers it.
    overtaken: bool = False


class _Work(_BaseWork):  # type: ignore[misc]
    """Stands for the backend's own, in Python and in C++."""

    def __init__(self, gate: "Gate", calls: list[_Call]) -> None:
        super().__init__()
        self._gate, self._calls = gate, calls

    @frames.forwarding
    def wait(self, timeout: Any = None) -> bool:
        for call in self._calls:
            self._gate.wait(call)
        return True

    is_completed = is_success = synchronize = wait

    def result(self) -> Any:
        self.wait()
        return self._calls[-1].backends_work.result()

    def get_future(self) -> Any:
        self.wait()
        return self._calls[-1].backends_work.get_future()

    def _source_rank(self) -> Any:
        return _torch_private.attribute(self._calls[-1].backends_work, "_source_rank")()


class Gate:
    """
    Attributes:
        misuse: The first use of a buffer before its collective was waited for.
        backend_raised: Whether the others may be left inside the backend.
        strays: How many collectives were called outside any step.
    """

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._numbers = exchange, itertools.count()
        self._pending: dict[int, _Call] = {}
        # The backend's registry holds only the C++ side of a work, so the Python side is kept here.
        self._unwaited: dict[_Call, _Work] = {}
        self._abandoned: list[_Work] = []
        self._held = collections.deque[Any](maxlen=_HELD)
        self._is_open = False
        self._phase = ""
        self.misuse: Fault | None = None
        self.backend_raised, self.strays = False, 0

    @property
    def unwaited(self) -> list[Posted]:
        """Of the latest forward, and of the backwards since."""
        return [call.posted for call in self._unwaited]

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """A batch would close before its calls are made, so the backend is not told of one."""
        starts: list[int] = []

        def end_batch(*_: Any) -> _Work:
            first = starts.pop()
            return _Work(self, [call for call in self._unwaited if call.posted.number > first])

        def start_batch(*_: Any) -> None:
            starts.append(next(self._numbers))

        batching = replaced(
            dist.ProcessGroup, _start_coalescing=start_batch, _end_coalescing=end_batch
        )
        with collectives.intercepted(self._post), batching:
            yield

    @contextlib.contextmanager
    def step(self, phase: str, watch: bool = False) -> Iterator[None]:
        """Encloses a forward or a backward. To `watch` for a use before a wait takes longer."""
        if phase == "forward":
            for call in self._unwaited:
                call.collective = call.backends_work = None
            self._abandoned += self._unwaited.values()
            self._unwaited.clear()
        self._is_open, self._phase, self.misuse, self.backend_raised = True, phase, None, False
        try:
            with _watcher()(self._on_operator) if watch else contextlib.nullcontext():
                yield
            while self._pending:  # Too late for the caller, on purpose.
                self._advance()
        finally:
            self._is_open = False
            self._pending.clear()

    def hand_out(self, tensors: Iterable[Tensor], what: str) -> None:
        """Notes that these are returned to the caller, who will read them."""
        if self._unwaited:
            self._touch(list(tensors), [], f"it returns {what}", None)

    @frames.forwarding
    def wait(self, call: _Call) -> None:
        while call.posted.number in self._pending:
            self._advance()
        if self._unwaited.pop(call, None) is None:
            return
        self._held.append(call)
        for earlier in self._unwaited:
            if earlier.posted.group == call.posted.group:
                earlier.overtaken |= earlier.posted.number < call.posted.number

    @frames.forwarding
    def _post(self, collective: Collective) -> Any:
        if not self._is_open:
            self.strays += 1
            raise RuntimeError("no other rank would answer this collective")
        if not collective.returns_work:
            return None  # A monitored barrier, whose job the gate does.
        call = _Call(collective.posted(next(self._numbers)), collective)
        if call.posted.kind in POINT_TO_POINT and call.posted.peer == dist.get_rank():
            raise RuntimeError("a rank cannot send to itself")
        self._pending[call.posted.number] = call
        self._unwaited[call] = work = _Work(self, [call])
        return collective.result(work)

    @frames.forwarding
    def _advance(self) -> None:
        numbers = self._exchange([call.posted for call in self._pending.values()])
        if numbers is None:
            self._is_open = False
            self._pending.clear()
            raise Aborted
        calls = [self._pending.pop(number) for number in numbers]
        self.backend_raised = True
        watched = _torch_private.mode_count()
        with (
            torch.no_grad(),
            _torch_private.disable_modes() if watched else contextlib.nullcontext(),
        ):
            for call in calls:
                assert call.collective is not None
                call.backends_work = call.collective.start()
                call.backends_work.wait()
        self.backend_raised = False

    def _on_operator(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if not self._unwaited or self.misuse or "c10d" in operator.namespace or operator.is_view:
            return
        name = operator.overloadpacket.__name__
        if name in _NO_ACCESS or name.endswith("_like") or name.startswith("new_"):
            return
        declared = _torch_private.attribute(operator, "_schema").arguments
        values = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
        read, written = list[Any](), list[Any]()
        for argument in declared:
            value = values.get(argument.name)
            (written if argument.is_write else read).extend(
                value if isinstance(value, list | tuple) else [value]
            )
        self._touch(read, written, f"`{name}` uses a buffer", collectives.operator_site())

    def _touch(self, read: list[Any], written: list[Any], what: str, site: Location | None) -> None:
        for call in self._unwaited:
            assert call.collective is not None
            inputs, outputs = call.collective.buffers()
            if self.misuse is None and (
                _overlap(read + written, outputs) or _overlap(written, inputs)
            ):
                started = f", started at {call.posted.site}," if call.posted.site else ""
                self.misuse = Fault(
                    "unwaited-collective",
                    f"in {self._phase} on rank {dist.get_rank()}, {what} while its "
                    f"{call.posted}{started} has not been waited for",
                    "only under NCCL does the wait for a later collective cover this one"
                    if call.overtaken
                    else _WAIT_HINT,
                    site or call.posted.site,
                    severity="warning" if call.overtaken else "error",
                )


def _overlap(ours: Iterable[Any], theirs: Sequence[Tensor]) -> bool:
    plain = [footprint_of(t) for t in ours if isinstance(t, Tensor) and is_plain(t)]
    return any(a.may_share_elements(footprint_of(b)) for a in plain for b in theirs)


@functools.cache
def _watcher() -> Any:
    class Watcher(_torch_private.TorchDispatchMode):  # type: ignore[misc]
        def __init__(self, listener: Callable[..., None]) -> None:
            super().__init__()
            self._listener = listener

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Or each rank would take seconds to import it.

        @frames.callback
        def __torch_dispatch__(
            self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
        ) -> Any:
            self._listener(operator, args, kwargs or {})
            return frames.invoke(operator, *args, **(kwargs or {}))

    return Watcher
