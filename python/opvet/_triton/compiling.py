"""Compiles a launch for an NVIDIA architecture, without a GPU and also under the interpreter."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from opvet._hooks import frames
from opvet._hooks.attributes import replaced
from opvet._triton import private
from opvet._triton.experiment import KernelCall
from opvet._triton.tuning import innermost

_WARP_SIZE = 32


class Resources(NamedTuple):
    shared_memory: int  # In bytes.
    tensor_memory: int  # In columns.
    threads: int


class _Driver:
    """All that Triton asks of a driver for a launch that only compiles."""

    def __init__(self, capability: int) -> None:
        self._capability = capability

    def get_current_device(self) -> Any:
        return self

    def get_current_stream(self, _device: Any) -> int:
        return 0

    def get_current_target(self) -> Any:
        return private.GPUTarget("cuda", self._capability, _WARP_SIZE)


@frames.forwarding
def resources(call: KernelCall, config: Any, capability: int) -> Resources:
    """Raises what Triton's compiler does. `config` is None for a kernel that is not tuned."""
    kernel, driver = innermost(call.kernel), _Driver(capability)
    kwargs = {
        **call.kwargs,
        **(config.all_kwargs() if config else {}),
        "grid": (1,),
        "warmup": True,
    }
    if config and config.pre_hook:  # It may set the block shapes of tensor descriptors.
        config.pre_hook(dict(zip(kernel.arg_names, call.args, strict=False)) | kwargs)
    is_interpreted = private.INTERPRETER_MODULE in sys.modules
    with (
        replaced(private.driver, **{private.ACTIVE_DRIVER: driver}),
        _as_jit_functions() if is_interpreted else contextlib.nullcontext(),
    ):
        try:
            metadata = call.kernel.run(*call.args, **kwargs).metadata
        finally:
            kernel.device_caches.pop(driver, None)
    columns = getattr(metadata, "tmem_size", None) or 0
    return Resources(metadata.shared, columns, metadata.num_warps * _WARP_SIZE)


@contextlib.contextmanager
def _as_jit_functions() -> Iterator[None]:
    """Has the compiler take every interpreted function for a JITFunction.

    It finds those that a kernel calls by their names, in any module, so the class is changed and
    not its instances. Each forwards to a real JITFunction, which is made on first use.
    """
    interpreted, tensor = private.InterpretedFunction, private.tl.tensor
    twins: dict[int, Any] = {}

    def twin(function: Any) -> Any:
        if id(function) not in twins:
            twins[id(function)] = private.JITFunction(function.fn, **function.kwargs)
        return twins[id(function)]

    private.undo_leaked_patches()
    # Methods such as `x.sum()` are wrappers under the interpreter, and else the functions.
    methods = {
        name: function
        for name in vars(tensor)
        if isinstance(function := getattr(private.tl, name, None), interpreted)
    }
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, interpreted, "__bases__", interpreted.__bases__)
        # Python asks that the first base has the layout of the old one.
        interpreted.__bases__ = (type("Base", interpreted.__bases__, {}), private.JITFunction)
        forwarding = {
            "__getattr__": frames.forwarding(lambda self, name: getattr(twin(self), name)),
            "cache_key": property(lambda self: twin(self).cache_key),
            "run": property(lambda self: functools.partial(frames.invoke, twin(self).run)),
        }
        undo.enter_context(replaced(interpreted, **forwarding))
        undo.enter_context(replaced(tensor, **methods))
        undo.enter_context(private.knobs.runtime.scope())
        private.knobs.runtime.interpret = False
        yield
