"""`opvet.sharded`: validates the arguments, and starts the process that the ranks come from."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from opvet import _native
from opvet._engine.isolation import needs_new_interpreter
from opvet._engine.options import Job, Options
from opvet._model.errors import OpvetError
from opvet._ranks.declared import BAD_ARGUMENT, Declared
from opvet._ranks.launcher import Launcher, Serve
from opvet._ranks.operator import Sharded
from opvet._ranks.worker import Program
from opvet._reproduce.expressions import SOURCE, Source

# On a GPU the first call may compile or tune a kernel.
_FIRST_SECONDS_ON_A_GPU = 300.0


def sharded(
    fn: Any,
    world_size: int | Sequence[int],
    *,
    in_placements: Sequence[Any] | Mapping[str, Any],
    out_placements: Sequence[Any],
    in_grad_placements: Sequence[Any] | Mapping[str, Any] | None = None,
    out_grad_placements: Sequence[Any] | None = None,
    backend: str | None = None,
) -> contextlib.AbstractContextManager[Callable[..., Any]]:
    """Runs `fn` on several processes, and yields it as a function of whole tensors, for `check`.

    Args:
        fn: What each rank calls on its own tensors, with torch.distributed initialised: an
            autograd.Function, a module, an operator or any callable.
        world_size: The number of ranks, or the shape of their mesh.
        in_placements: For each argument Shard(dim), Replicate() or Partial(), a list of them for a
            mesh of several dimensions, and None for what is no tensor. Or a dict by name, which
            can also place a module's parameters and the tensors that a closure holds.
        out_placements: The same for each result.
        in_grad_placements: Of the gradients that backward returns. By default as the input's,
            with Replicate() for Partial().
        out_grad_placements: Of the upstream gradients that backward expects, with the same default.
        backend: By default gloo, and NCCL for CUDA tensors if there is a GPU for each rank.

    Raises:
        TypeError, ValueError: An argument of this call is wrong. The message says which.
        RuntimeError: The ranks cannot be started.
    """
    if not callable(fn) or (isinstance(fn, type) and issubclass(fn, nn.Module)):
        raise TypeError(f"{BAD_ARGUMENT}: fn must be a callable or a module, not {fn!r}")
    if not dist.is_available():
        raise OpvetError("opvet.sharded needs torch.distributed, which this torch lacks")
    if backend is not None:
        _require_backend(backend)
    given = {
        "in_placements": in_placements,
        "out_placements": out_placements,
        "in_grad_placements": in_grad_placements,
        "out_grad_placements": out_grad_placements,
    }
    options = {name: value for name, value in {**given, "backend": backend}.items() if value}
    source = Source("entered(opvet.sharded({}, {}, **{}))", (fn, world_size, options))
    return running(Sharded(fn, Declared.of(world_size, given)), backend, source)


@contextlib.contextmanager
def running(
    function: Sharded, backend: str | None = None, source: Source | None = None
) -> Iterator[Callable[..., Any]]:
    """Afterwards none of its processes is left. A reproducer makes it again by `source`."""
    fn, named = function.fn, function.declared.names
    _prepare()
    if torch.accelerator.is_available():
        function.patience.first = _FIRST_SECONDS_ON_A_GPU
    if needs_new_interpreter():  # Else the ranks are forked, and can take any callable.
        from opvet._engine import transfer  # It needs cloudpickle.

        saved = transfer.dumps(Job(fn, (), {}, Options()))
        load = functools.partial(_program, saved, named, backend)
        function.launcher = Launcher(load, new_interpreter=True)
    else:
        program = Program(lambda: fn, named, backend)
        function.launcher = Launcher(lambda: program, new_interpreter=False)
    with contextlib.closing(function):
        on_ranks = function.function()
        vars(on_ranks)[SOURCE] = source
        yield on_ranks


def _program(saved: bytes, named: set[str], backend: str | None) -> Serve:
    """The function is loaded in each rank, since that may start CUDA."""
    _prepare()
    return Program(functools.partial(_loaded, saved), named, backend)


def _loaded(saved: bytes) -> Any:
    from opvet._engine import transfer

    with torch.cuda.device(torch.cuda.current_device() if torch.cuda.is_available() else -1):
        return transfer.loads(saved).fn


def _prepare() -> None:
    """Once, for all the ranks that are to come. Autograd imports this for its first backward."""
    _native.load()
    importlib.import_module("torch.fx.experimental.symbolic_shapes")


def _require_backend(backend: Any) -> None:
    if not isinstance(backend, str):
        raise TypeError(f"{BAD_ARGUMENT}: backend must be a str, not {type(backend).__name__}")
    for name in (part.rpartition(":")[2] for part in backend.split(",")):
        if not dist.is_backend_available(name):
            raise ValueError(f"{BAD_ARGUMENT}: this torch has no backend {name!r}")
