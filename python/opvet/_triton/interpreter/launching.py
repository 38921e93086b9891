"""Launches a kernel: its arguments get the types that the compiler would give them."""

import contextlib
import functools
import itertools
import operator
import sys
import traceback
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, cast

import numpy as np
import torch

from opvet._hooks import frames, uncompiled
from opvet._hooks.attributes import replaced
from opvet._hooks.sources import shorten
from opvet._triton import private
from opvet._triton.experiment import note_launch, state
from opvet._triton.interpreter import builtins, language, memory, repeats
from opvet._triton.interpreter.builder import builder
from opvet._triton.interpreter.memory import Memory
from opvet._triton.interpreter.values import handle, scalar, tensor, tl, unwrapped

# CUDA's limits on the three axes of a grid.
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
# Binding a launch's arguments takes about as long as this many operations for each.
_OPERATIONS_PER_ARGUMENT = 2

# For each kernel, the compiled form that knows its parameters. It is never compiled.
_declarations: dict[Any, Any] = {}


@contextlib.contextmanager
def installed() -> Iterator[None]:
    to_ir = tl.dtype.to_ir

    def with_its_sign(dtype: Any, some_builder: Any) -> Any:
        """The compiler's integer types have no sign, and NumPy's need one."""
        return dtype if builtins.is_interpreting(some_builder) else to_ir(dtype, some_builder)

    private.undo_leaked_patches()
    try:
        with (
            replaced(private.InterpretedFunction, run=_run, __call__=_call_from_kernel),
            replaced(tl.dtype, to_ir=frames.forwarding(with_its_sign)),
        ):
            yield
    finally:
        _declarations.clear()
        language.forget()
        repeats.forget()


def _call_from_kernel(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return language.call(function, *args, **kwargs)


@frames.forwarding
@uncompiled.all_frames
def _run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if warmup:
        return
    note_launch(kernel, args, kwargs)
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    if kernel not in _declarations:
        _declarations[kernel] = private.JITFunction(kernel.fn, **kernel.kwargs)
    declared = _declarations[kernel]
    parameters = declared.signature.parameters
    bound = declared.signature.bind(*args, **{k: v for k, v in kwargs.items() if k in parameters})
    bound.apply_defaults()
    sizes = [operator.index(size) for size in (grid(bound.arguments) if callable(grid) else grid)]
    if len(sizes) > 3 or any(not 0 <= n <= m for n, m in zip(sizes, _LARGEST_GRID, strict=False)):
        raise RuntimeError(f"CUDA cannot launch {kernel.fn.__name__} on a grid of {tuple(sizes)}")

    launch = _Launch(declared, [*sizes, 1, 1][:3])
    launch.memory.debug = kwargs.get("debug", declared.debug) or private.knobs.runtime.debug
    if launch.bind(bound.arguments) and (error := launch.run(bound)):
        try:
            raise error
        finally:
            del error  # Else this frame and its traceback would hold each other, and the tensors.


class _Launch:
    def __init__(self, declared: Any, grid: Sequence[int]) -> None:
        self._declared, self._grid = declared, grid
        self.memory = Memory(declared.fn.__name__)
        self._is_traced = False
        self._scalars: Hashable = None
        # The storages on a device, each with its copy on the host, by their address.
        self._copies: dict[int, tuple[Any, Any]] = {}

    def bind(self, arguments: dict[str, Any]) -> bool:
        """Converts them in place. False if torch.compile is only tracing the launch."""
        state.operations += _OPERATIONS_PER_ARGUMENT * len(arguments)
        self._scalars = _without_data(tuple(arguments.values()))
        for parameter in self._declared.params:
            if not parameter.is_constexpr:
                name = parameter.name
                arguments[name] = self._converted(name, arguments[name], parameter.annotation_type)
        return not self._is_traced

    def run(self, bound: Any) -> Exception | None:
        """What the kernel raises is returned, and so is not taken for a fault in opvet."""
        spans = self.memory.spans()
        # An experiment must see each access, and a tracer each line.
        is_watched = self.memory.experiment or sys.gettrace() or self.memory.debug
        repeat = None
        if not is_watched and repeats.is_small(spans):
            repeat = repeats.Repeat((self._declared.fn, *self._grid, self._scalars), spans)
        if not (repeat and repeat.replay()):
            try:
                self._run_programs(bound.args, bound.kwargs)
            except Exception as error:
                return self._explained(error)
            if repeat and self.memory.is_pure:
                repeat.remember()
        for storage, copy in self._copies.values():
            storage.copy_(copy)
        return None

    def _run_programs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        axes: list[Sequence[int]] = [range(size) for size in self._grid]
        if self.memory.corners_only:
            axes = [sorted({0, size - 1}) if size else () for size in self._grid]
        builder.set_grid_dim(*self._grid)
        kernel = language.interpreted(self._declared.fn)
        with replaced(builder, memory=self.memory), np.errstate(all="ignore"):
            for z, y, x in itertools.product(*reversed(axes)):
                self.memory.start((x, y, z))
                builder.grid_idx = (x, y, z)
                kernel(*args, **kwargs)

    def _explained(self, error: Exception) -> Exception:
        where = f"in {self._declared.fn.__name__}"
        for frame, line in traceback.walk_tb(error.__traceback__):
            if frame.f_code in memory.users_code:
                where = f"at {shorten(frame.f_code.co_filename)}:{line}, in {frame.f_code.co_name}"
        if isinstance(error, private.CompileTimeAssertionFailure):
            message = f"static_assert fails {where}: {error.error_message}"
            explained = private.CompileTimeAssertionFailure("", None, message)
        else:
            explained = private.InterpreterError(f"{type(error).__name__} {where}: {error}")
        return cast(Exception, explained)

    def _converted(self, name: str, value: Any, annotation: str = "") -> Any:
        if isinstance(value, torch.Tensor | private.TensorWrapper):
            return self._pointer(name, value, annotation)
        if isinstance(value, int | float):
            spelt = annotation or frames.invoke(private.mangle_type, value)
            return scalar(value, _named_type(spelt))
        if isinstance(value, tuple):
            parts = [self._converted(f"{name}[{n}]", part) for n, part in enumerate(value)]
            return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
        if isinstance(value, private.TensorDescriptor):
            return self._descriptor(name, value)
        return unwrapped(value)

    def _pointer(self, name: str, value: Any, annotation: str = "") -> Any:
        held = value.base if isinstance(value, private.TensorWrapper) else value
        if held.is_meta and not self.memory.corners_only:
            _refuse(ValueError(f"Triton cannot access `{name}`, which is a meta tensor"))
        if type(held).__name__ == "FunctionalTensor":
            _refuse(NotImplementedError("torch.compile cannot trace an interpreted kernel"))
        if frames.invoke(held.untyped_storage).device.type == "meta" and not held.is_meta:
            self._is_traced = True
            return None
        if not (held.is_cpu or held.is_meta):
            storage = held.untyped_storage()
            if storage.data_ptr() not in self._copies:
                self._copies[storage.data_ptr()] = storage, storage.cpu()
            layout = (self._copies[storage.data_ptr()][1], held.storage_offset(), held.shape)
            held = held.new_empty(0, device="cpu").set_(*layout, held.stride())
        address = np.array([self.memory.pointer(name, held)], np.uint64)
        dtype = _named_type(annotation) if "*" in annotation else _pointer_type(value.dtype)
        return tensor(handle(address, dtype))

    def _descriptor(self, name: str, value: Any) -> Any:
        if (base := self._pointer(name, value.base)) is None:
            return None
        shape, strides = ([scalar(n, tl.int32) for n in value.shape], list(value.strides))
        described = frames.invoke(
            builtins.semantic.make_tensor_descriptor,
            base,
            shape,
            [*(scalar(n, tl.int64) for n in strides[:-1]), tl.constexpr(strides[-1])],
            [tl.constexpr(size) for size in value.block_shape],
            value.padding,
        )
        described.handle.round_f32_to_tf32 = getattr(value, "round_f32_to_tf32", False)
        return described


def _without_data(value: Any) -> Hashable:
    """All that a kernel can tell of an argument, but for a tensor's bytes."""
    if isinstance(value, torch.Tensor | private.TensorWrapper):
        return value.dtype
    if isinstance(value, tuple):
        return type(value), *map(_without_data, value)
    if isinstance(value, private.TensorDescriptor):
        return _without_data(tuple(vars(value).values()))
    if isinstance(value := unwrapped(value), int | float | str | list | tl.dtype | None):
        return repr(value)
    # Any other object may have changed since an earlier launch.
    return value.fn if isinstance(value, private.InterpretedFunction) else object()


@frames.forwarding
def _refuse(error: Exception) -> NoReturn:
    raise error


@functools.cache
def _named_type(name: str) -> Any:
    return frames.invoke(tl.str_to_ty, name, None)


@functools.cache
def _pointer_type(dtype: Any) -> Any:
    return _named_type(frames.invoke(private.mangle_type, private.MockTensor(dtype)))
