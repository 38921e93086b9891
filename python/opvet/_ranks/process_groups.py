"""Sets up torch.distributed in a rank, on the loopback interface."""

import collections
import contextlib
import os
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from opvet import _torch_private
from opvet._hooks import frames
from opvet._hooks.attributes import replaced

_C10D = "torch.distributed.distributed_c10d"
# The groups that a fork has inherited. Destroying one would wait for threads that are not there.
_inherited: list[Any] = []


def join(rank: int, size: int, store: str, backend: str | None) -> None:
    """By default with gloo, and for CUDA tensors with NCCL if each rank can have its own GPU."""
    if dist.is_initialized():
        _forget_inherited()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    # gloo's thread spins on a lock whose holder it has just pushed off the core. Not if it may not.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(rank % gpus)
    if backend is None:
        backend = "cpu:gloo,cuda:nccl" if dist.is_nccl_available() and gpus >= size else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(store, size), rank=rank, world_size=size)


@contextlib.contextmanager
def reused() -> Iterator[Callable[[], None]]:
    """A function may make its subgroups in each call, and is called thousands of times.

    Yields what to call before each call. Its n-th request then gets the group that it got before.
    """
    module = sys.modules[_C10D]
    original = _torch_private.attribute(module, "_new_group_with_tag")
    groups: dict[Hashable, Any] = {}
    requests = collections.Counter[str]()

    @frames.forwarding
    def new_group(*args: Any, **kwargs: Any) -> Any:
        ranks = args[0] if args else kwargs.get("ranks")
        name = repr(ranks if ranks is None else list(ranks))
        requests[name] += 1
        if (key := (name, requests[name])) not in groups or not _is_alive(groups[key]):
            groups[key] = original(*args, **kwargs)
        return groups[key]

    with replaced(module, **{original.__name__: new_group}):
        yield requests.clear


def _is_alive(group: Any) -> bool:
    world = _torch_private.attribute(sys.modules[_C10D], "_world")
    return not isinstance(group, dist.ProcessGroup) or group in world.pg_map


def _forget_inherited() -> None:
    _inherited.extend(_torch_private.attribute(sys.modules[_C10D], "_world").pg_map)
    shutdown = dist.ProcessGroup.shutdown
    dist.ProcessGroup.shutdown = lambda _: None  # type: ignore[method-assign, assignment]
    try:
        dist.destroy_process_group()
    finally:
        dist.ProcessGroup.shutdown = shutdown  # type: ignore[method-assign]
