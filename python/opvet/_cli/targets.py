"""Loads what `opvet check` is given: `MODULE:NAME`, `FILE.py:NAME`, or a generated kernel."""

import functools
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from opvet import _torch_private
from opvet._core.copies import Spans, as_like
from opvet._core.holders import own_tensors
from opvet._engine import source_files
from opvet._hooks import tree
from opvet._model.errors import OpvetError
from opvet._model.names import unknown_name
from opvet._numerics.structure import is_plain
from opvet._reproduce.expressions import SOURCE, Source


@dataclass(frozen=True)
class Call:
    """The arguments of `opvet.check` that come from the user's code."""

    fn: Any
    args: Sequence[Any] | Callable[..., Any]
    kwargs: Mapping[str, Any]
    reference: Any
    home: ModuleType  # The operator's.
    fixed: list[str] = field(default_factory=list)
    is_forward_only: bool = False


def load(
    target: str, inputs: str | None, reference: str | None, device: str | None, seed: int
) -> Call:
    """Raises OpvetError."""
    place, name = _split(target)
    module = _module(place)
    if not name:
        return _generated(module, place, inputs, reference, device, seed)
    if inputs is None:
        raise OpvetError("--inputs is missing: name a builder, or a tuple of arguments")
    on = _device(device) if device else None
    fn = _operator(target, module, on, seed)
    plain = _operator(reference, module, on, seed) if reference else None
    return Call(fn, *_inputs(inputs, module, on, seed), plain, module)


def find(text: str, home: ModuleType | None = None) -> Any:
    """A bare name is looked for in `home`."""
    place, name = _split(text)
    if not name and (home is None or _is_file(place)):
        raise OpvetError(f"{text} names nothing in a module: write MODULE:NAME or FILE.py:NAME")
    found: Any = _module(place) if name else home
    for part in (name or place).split("."):
        if not hasattr(found, part):
            known = [one for one in dir(found) if not one.startswith("_")]
            raise OpvetError(f"{text}: {unknown_name('name', part, known, lists_all=False)}")
        found = getattr(found, part)
    return found


def precision(name: str) -> torch.dtype | str:
    """A dtype by its name. Any other name is left for `opvet.check` to judge."""
    found = getattr(torch, name, None)
    return found if isinstance(found, torch.dtype) else name


def _split(text: str) -> tuple[str, str]:
    """Also at the `::` by which pytest names a test."""
    place, colon, name = text.rpartition(":")
    return (place.removesuffix(":"), name) if colon and not _is_file(name) else (text, "")


def _is_file(place: str) -> bool:
    return place.endswith(".py") or "/" in place


def _module(place: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))  # As for `python -m`.
    if not _is_file(place):
        return _run_user_code(f"importing {place}", importlib.import_module, place)  # type: ignore[no-any-return]
    if not Path(place).is_file():
        raise OpvetError(f"cannot load {place}: there is no such file")
    return _run_user_code(f"importing {place}", _from_file, Path(place).absolute())  # type: ignore[no-any-return]


def _from_file(file: Path) -> ModuleType:
    """Under its own name if that is free, so that its neighbours import the same module."""
    root, parts = file.parent, [file.stem] if file.stem != "__init__" else []
    while (root / "__init__.py").exists():
        root, parts = root.parent, [root.name, *parts]
    if str(root) not in sys.path:
        sys.path.append(str(root))
    if file.suffix == ".py" and not any("." in part for part in parts):
        top = importlib.util.find_spec(parts[0])
        if top and top.origin and Path(top.origin).is_relative_to(root / parts[0]):
            return importlib.import_module(".".join(parts))
        if top and top.origin and Path(top.origin).resolve() == file.resolve():
            return importlib.import_module(parts[0])
    return source_files.load(file)


def _run_user_code(doing: str, function: Callable[..., Any], *args: Any) -> Any:
    """Runs the user's code. An exit from there must not pass for this command's own."""
    try:
        return function(*args)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [f for f in frames if f.filename != __file__ and "importlib" not in f.filename]
        stack = "".join(traceback.format_list(theirs))
        raise OpvetError(
            f"{doing} raised {type(error).__name__}: {error}\n{stack}".rstrip()
        ) from None


def _seeded(seed: int, function: Callable[..., Any], *args: Any) -> Any:
    torch.manual_seed(seed)
    return _run_user_code(f"{getattr(function, '__name__', function)}()", function, *args)


def _device(text: str) -> torch.device:
    try:
        return torch.empty(0, device=text).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise OpvetError(f"cannot use the device {text!r}: {error}") from error


def _operator(text: str, home: ModuleType, device: torch.device | None, seed: int) -> Any:
    found = find(text, home)
    if isinstance(found, type) and issubclass(found, nn.Module):
        return _instance(found, tuple, device, seed)
    if not callable(found):
        raise OpvetError(f"{text} is of type {type(found).__name__}, and cannot be called")
    return found.to(device) if isinstance(found, nn.Module) and device else found


def _instance(
    cls: type[nn.Module], arguments: Callable[[], Any], device: torch.device | None, seed: int
) -> nn.Module:
    """Each starts from the same seed, so that equal layers get equal weights."""
    given = _seeded(seed, arguments)
    if not isinstance(given, tuple | list):
        raise OpvetError(f"get_init_inputs must give a list, not {type(given).__name__}")
    module: nn.Module = _seeded(seed, cls, *given)
    source = Source("{}()", (cls,)) if arguments is tuple else Source("{}(*{}())", (cls, arguments))
    if device and device.type != "cpu":
        module, source = module.to(device), Source("{}.to({})", (source, device))
    vars(module)[SOURCE] = source
    return module


def _inputs(
    text: str, home: ModuleType, device: torch.device | None, seed: int
) -> tuple[Sequence[Any] | Callable[..., Any], Mapping[str, Any]]:
    found = find(text, home)
    if callable(found):
        parameters = _run_user_code(
            f"reading the signature of {text}", inspect.signature, found
        ).parameters
        if device and "device" in parameters:
            found, parameters = _given_device(found, device), parameters.keys() - {"device"}
            device = None
        if parameters:
            return (on_device(found, device) if device else found), {}
        # With no parameter to search, it gives an example, whose sizes can then be varied.
        found = _seeded(seed, found)
    found = moved(found, device) if device else found
    if isinstance(found, Mapping):
        return (), found
    if isinstance(found, Tensor | tuple | list):
        return (found,) if isinstance(found, Tensor) else found, {}
    raise OpvetError(f"{text} must give a tuple of arguments or a dict, not {type(found).__name__}")


def _given_device(builder: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    @functools.wraps(builder)
    def build(**values: Any) -> Any:
        return builder(**values, device=device)

    signature = inspect.signature(builder, eval_str=True)
    others = [p for p in signature.parameters.values() if p.name != "device"]
    vars(build)["__signature__"] = signature.replace(parameters=others)
    vars(build)[SOURCE] = Source("{}({}, device={})", (functools.partial, builder, device))
    return build


def on_device(builder: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    @functools.wraps(builder)
    def build(**values: Any) -> Any:
        return moved(builder(**values), device)

    vars(build)[SOURCE] = Source("{}({}, {})", (on_device, builder, device))
    return build


def moved(arguments: Any, device: torch.device) -> Any:
    """With the same strides, offsets and overlaps, which `to` does not keep."""
    named, spec = tree.flatten(arguments)
    away = [leaf for _, leaf in named if isinstance(leaf, Tensor) and leaf.device != device]
    copies = Spans(filter(is_plain, away)).copies(lambda _: device)
    there = {id(t): as_like(t, copies[id(t)] if id(t) in copies else t.to(device)) for t in away}
    return spec.rebuild(
        leaf.to(device) if isinstance(leaf, nn.Module) else there.get(id(leaf), leaf)
        for _, leaf in named
    )


def _generated(
    module: ModuleType,
    place: str,
    inputs: str | None,
    reference: str | None,
    device: str | None,
    seed: int,
) -> Call:
    """`ModelNew` against `Model`. All but the former may be in the file that `reference` names."""
    if not hasattr(module, "ModelNew"):
        raise OpvetError(
            f"{place} has no ModelNew. To check something else in it, write {place}:NAME "
            "and give --inputs"
        )
    problem, name = _split(reference or place)
    modules = [_module(problem), module]

    def part(name: str) -> Any:
        for one in modules:
            if hasattr(one, name):
                return getattr(one, name)
        raise OpvetError(f"{place} has no {name}. If another file has, give that as --reference")

    on = _device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    plain, arguments = part(name or "Model"), part("get_init_inputs")
    model, plain = (_instance(cls, arguments, on, seed) for cls in (module.ModelNew, plain))
    home = module if inputs or not hasattr(modules[0], "get_inputs") else modules[0]
    args, kwargs = _inputs(inputs or "get_inputs", home, on, seed)
    # The reference has the same values under other names, and would not follow a change.
    theirs = own_tensors(plain)
    unshared = [
        n for n, t in own_tensors(model).items() if n not in theirs or theirs[n].shape != t.shape
    ]
    tensors = [] if callable(args) else list(tree.tensors_in((args, kwargs), "").values())
    is_asked = callable(args) or any(tensor.requires_grad for tensor in tensors)
    is_trained = _defines_backward(module)
    if is_trained and not is_asked:
        for tensor in [t for t in tensors if t.is_floating_point()][:1]:
            tensor.requires_grad_()
    if not (is_trained or is_asked):  # Most of these kernels are for inference.
        model.requires_grad_(False)
    return Call(model, args, kwargs, plain, module, unshared, not (is_trained or is_asked))


def _defines_backward(module: ModuleType) -> bool:
    base = torch.autograd.Function

    def has_one(value: Any) -> bool:
        if isinstance(value, torch.library.CustomOpDef):
            return _torch_private.attribute(value, "_backward_fn") is not None
        is_function = isinstance(value, type) and issubclass(value, base)
        return is_function and value.backward is not base.backward

    return any(map(has_one, vars(module).values()))
