"""Carries a job into a new interpreter, with the operators and the settings that it relies on."""

import contextlib
import importlib
import importlib.machinery
import io
import pickle
import pkgutil
import sys
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import torch
from torch.library import CustomOpDef, Library

from opvet import _torch_private
from opvet._core import settings
from opvet._engine import source_files
from opvet._engine.options import Job
from opvet._model.errors import CannotIsolate

# Their operators and extensions are there in any process that needs them.
_GIVEN = frozenset({"torch", "opvet", "__main__", "__mp_main__", *sys.stdlib_module_names})
_PARTS = ("_backend_fns", "_abstract_fn", "_backward_fn", "_setup_context_fn", "_vmap_fn")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CustomOpDef):
            return _custom_op, (_torch_private.attribute(value, "_qualname"),)
        if isinstance(value, _torch_private.OpOverload | _torch_private.OpOverloadPacket):
            return pkgutil.resolve_name, (f"torch:ops.{value}",)
        # Such as torch.ops and torch.backends.cudnn.
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:
            return pkgutil.resolve_name, (value.__name__,)
        if isinstance(value, torch.cuda.Stream):
            return torch.cuda.Stream, (value.device, value.priority)
        # A compiled kernel or a lock that a module has by a name is found there again.
        if type(value).__module__.startswith("triton.") and (name := _global_name(value)):
            return pkgutil.resolve_name, (name,)
        return super().reducer_override(value)


def dumps(job: Job) -> bytes:
    """Raises CannotIsolate."""
    with _by_value(job):
        try:
            call = _saved(job)
        except (TypeError, AttributeError, RuntimeError, pickle.PicklingError) as error:
            raise CannotIsolate(
                f"the operator and its arguments cannot be sent to a new process ({error}). "
                "Define the operator in a module that can be imported, and pass a builder as args"
            ) from error
        operators = dict(_local_operators())
    state = (settings.values(), torch.get_default_device(), _current_device())
    libraries = sorted(torch.ops.loaded_libraries)
    files = [file for name, file in source_files.loaded.items() if name in sys.modules]
    return pickle.dumps((libraries, files, list(_registering_modules()), operators, state, call))


def loads(saved: bytes) -> Job:
    """Raises CannotIsolate."""
    libraries, files, modules, operators, (values, default, current), call = pickle.loads(saved)
    if current is not None:
        torch.cuda.set_device(current)
    for module in modules:
        with contextlib.suppress(ImportError):  # It shows below if the operator needs it.
            importlib.import_module(module)
    try:
        for library in libraries:
            torch.ops.load_library(library)
        for file in files:
            source_files.load(file)
        for name, definition in operators.items():
            if name not in _torch_private.CUSTOM_OPS:
                _define(name, *_loaded(definition))
        job: Job = _loaded(call)
    except (ImportError, AttributeError, KeyError, OSError) as error:
        raise CannotIsolate(f"a new process cannot load the operator: {error!r}") from error
    settings.restore(values)
    torch.set_default_device(default if default.type != "cpu" else None)
    return job


def _saved(value: Any) -> bytes:
    """Through torch.save: pickle alone would part the tensors that share a storage."""
    file = io.BytesIO()
    module = types.SimpleNamespace(Pickler=_Pickler, __name__=__name__)
    torch.save(value, file, pickle_module=module, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    return file.getvalue()


def _loaded(saved: bytes) -> Any:
    return torch.load(io.BytesIO(saved), weights_only=False)


def _current_device() -> int | None:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None


def _registering_modules() -> Iterator[str]:
    """Those whose import may register operators: extensions, and users of torch.library."""
    for name, module in list(sys.modules.items()):
        attributes = getattr(module, "__dict__", {})
        if name.partition(".")[0] not in _GIVEN:
            native = isinstance(
                attributes.get("__loader__"), importlib.machinery.ExtensionFileLoader
            )
            if native or any(
                type(value) in (CustomOpDef, Library) for value in list(attributes.values())
            ):
                yield name


def _local_operators() -> Iterator[tuple[str, bytes]]:
    """The custom operators that no import defines, as far as they can be sent."""
    for name, operator in list(_torch_private.CUSTOM_OPS.items()):
        kernel = _torch_private.attribute(operator, "_init_fn")
        local = "<locals>" in getattr(kernel, "__qualname__", "") or not _is_importable(
            kernel.__module__
        )
        if local and not kernel.__module__.startswith("torch."):
            schema, parts = (
                _torch_private.attribute(operator, "_schema"),
                [_torch_private.attribute(operator, part) for part in _PARTS],
            )
            with contextlib.suppress(TypeError, AttributeError, RuntimeError, pickle.PicklingError):
                yield name, _saved((kernel, schema, list(parts[0]), *parts[1:]))


def _define(
    name: str,
    kernel: Any,
    schema: str,
    devices: list[Any],
    fake: Any,
    backward: Any,
    setup: Any,
    vmap: Any,
) -> None:
    written = [a.name for a in torch._C.parse_schema(f"{name}{schema}").arguments if a.is_write]
    kinds = None if None in devices else devices
    operator = torch.library.custom_op(
        name, kernel, mutates_args=written, device_types=kinds, schema=schema
    )
    _defined.append(operator)
    if fake:
        operator.register_fake(fake)
    if backward:
        operator.register_autograd(backward, setup_context=setup)
    if vmap:
        operator.register_vmap(vmap)


_defined: list[CustomOpDef] = []  # torch keeps only weak references.


def _custom_op(name: str) -> Any:
    """An operator's own backward may refer to it, and is loaded before it is defined."""
    return _torch_private.CUSTOM_OPS.get(name) or (
        lambda *args, **kwargs: _torch_private.CUSTOM_OPS[name](*args, **kwargs)
    )


def _global_name(value: Any) -> str | None:
    function = value
    while function is not None and not isinstance(function, types.FunctionType):
        function = getattr(function, "fn", None)
    if function is None or not _is_importable(function.__module__):
        return None
    is_there = getattr(sys.modules[function.__module__], function.__name__, None) is value
    return f"{function.__module__}:{function.__name__}" if is_there else None


def _is_importable(name: str) -> bool:
    if name in source_files.loaded:
        return True
    top = name.partition(".")[0]
    finders = (f for f in sys.meta_path if not type(f).__module__.startswith("_pytest"))
    return top != "__main__" and any(finder.find_spec(top, None) for finder in finders)


@contextlib.contextmanager
def _by_value(job: Job) -> Iterator[None]:
    """A module that was loaded from a path, as a test's may be, cannot be imported by its name."""
    functions = (getattr(job.fn, "__self__", job.fn), job.args, job.options.reference)
    names = {getattr(function, "__module__", "") for function in functions}
    with contextlib.ExitStack() as undo:
        for name in names & sys.modules.keys() - {"__main__"}:
            if not _is_importable(name):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield
