"""Checks a function of DTensors as a sharded one, on ranks that opvet starts for itself.

The caller's own ranks are not asked for anything, so they need not all make the call. The shards
that they hold are therefore made up, after the one that is here.
"""

import contextlib
import dataclasses
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from opvet._core.case import Case
from opvet._core.copies import as_like
from opvet._core.domain import other_values
from opvet._core.holders import Holders, Reach, substituted
from opvet._core.identity import Identity
from opvet._core.key import Key
from opvet._core.subject import Subject
from opvet._engine.distributed import sharded
from opvet._engine.options import Job
from opvet._hooks import frames, tree
from opvet._model.errors import BAD_ARGUMENT
from opvet._model.prose import quoted
from opvet._numerics.rng import Rng
from opvet._ranks import operator, placements
from opvet._ranks.call import WHOLE_SHAPE
from opvet._ranks.declared import MOST_RANKS, Declared
from opvet._ranks.local import is_dtensor

_MODULE = "torch.distributed.tensor"


def among(job: Job) -> "Found | None":
    """Its arguments and all that it holds are searched."""
    if _MODULE not in sys.modules or not dist.is_initialized() or callable(job.args):
        return None
    subject = Subject.of(job.fn, job.args, job.kwargs)
    known = set(map(id, subject.held.values()))
    subject = subject.holding(
        (path, tensor)
        for path, tensor, _ in subject.holders.tensors.values()
        if id(tensor) not in known and (tensor.requires_grad or is_dtensor(tensor))
    )
    tensors = {key: leaf for key, leaf in subject.example.leaves.items() if is_dtensor(leaf)}
    return Found(job, subject, tensors) if tensors else None


@dataclass(frozen=True)
class Found:
    job: Job
    subject: Subject
    tensors: Mapping[Key, Any]

    def describe(self) -> Iterator[str]:
        if made_up := [key for key, t in self.tensors.items() if t.to_local().shape != t.shape]:
            yield f"{quoted(made_up)}: the other ranks' shards are made up, after this rank's"

    @contextlib.contextmanager
    def as_sharded(self) -> Iterator[Job]:
        """The same job, for a function of whole tensors. What it holds becomes keywords."""
        job, subject = self.job, self.subject
        declared = Declared(self._mesh(), dict(self._placements()), {}, {}, {}, True)
        wholes = {
            key: _whole(tensor, Rng(job.options.seed, str(key)))
            for key, tensor in subject.example.tensors.items()
            if is_dtensor(tensor)
        }
        case = subject.example.replace(wholes)
        held = {str(key): tensor for key, tensor in subject.held.items()}
        args, kwargs = case.arguments()
        kwargs |= {str(key): case.leaves[key] for key in subject.held}
        specs = {str(key): (t.device_mesh, t.placements) for key, t in self.tensors.items()}
        reference = job.options.reference and _OnWholeTensors(job.options.reference, held)
        options = dataclasses.replace(job.options, reference=reference)
        fn = _OnDTensors(subject.identity, held, specs)
        with sharded.running(operator.Sharded(fn, declared)) as function:
            yield Job(function, args, kwargs, options)

    def _mesh(self) -> tuple[int, ...]:
        first, *others = (tensor.device_mesh for tensor in self.tensors.values())
        classes = {
            c.__name__ for module in self.subject.holders.modules for c in type(module).mro()
        }
        if "FSDPModule" in classes:
            raise ValueError(f"{BAD_ARGUMENT}: FSDP keeps its own shards: check the plain module")
        if any(mesh != first for mesh in others) or first.size() > MOST_RANKS:
            raise ValueError(
                f"{BAD_ARGUMENT}: the DTensors must lie on one mesh, of at most {MOST_RANKS} "
                "ranks. Pass whole tensors to opvet.sharded instead"
            )
        return tuple(first.shape)

    def _placements(self) -> Iterator[tuple[str | int, placements.Placement]]:
        for key, tensor in self.tensors.items():
            try:
                yield str(key), tuple(map(placements.converted, tensor.placements))
            except ValueError as error:
                raise ValueError(f"{BAD_ARGUMENT}: `{key}`: {error}") from None


def _whole(tensor: Any, rng: Rng) -> Tensor:
    whole, key = tensor.detach().to_local(), Key.argument("")
    if tensor.numel() and not whole.numel():
        raise ValueError(f"{BAD_ARGUMENT}: this rank's shard of a DTensor is empty")
    for dim, size in enumerate(tensor.shape):
        count = math.ceil(size / max(whole.shape[dim], 1))
        more = [other_values({key: whole}, rng).get(key, whole) for _ in range(count - 1)]
        whole = torch.cat([whole, *more], dim).narrow(dim, 0, size)
    return as_like(tensor, whole.clone(memory_format=torch.contiguous_format))


def _lend(fn: Any, held: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> Callable[..., None]:
    """Puts the given tensors where `fn` holds these. Returns what lends again, or puts back."""
    places = Holders.of([((), fn, Reach.CAPTURED)]).places_of(map(id, held.values()))

    def lend(tensors: Mapping[str, Tensor]) -> None:
        by_id = {id(held[name]): tensor for name, tensor in tensors.items()}
        for table, key, original in places:
            table.put(key, substituted(original, by_id))

    lend(given)
    return lend


class _OnWholeTensors:
    """The reference. It gets whole tensors in the places of those that the subject holds."""

    def __init__(self, fn: Callable[..., Any], held: Mapping[str, Tensor]) -> None:
        self._fn, self._held = fn, held

    @frames.forwarding
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = {name: kwargs.pop(name) for name in self._held}
        if isinstance(self._fn, nn.Module):
            return torch.func.functional_call(self._fn, given, args, kwargs)
        lend = _lend(self._fn, self._held, given)
        try:
            return self._fn(*args, **kwargs)
        finally:
            lend({})


class _OnDTensors:
    """In a rank: makes DTensors of its shards again, and gathers those that are returned."""

    def __init__(
        self, identity: Identity, held: Mapping[str, Tensor], specs: Mapping[str, Any]
    ) -> None:
        self._fn, self._held, self._specs = identity.call, held, specs
        self._names = [*identity.argument_names]
        self._names += [p.name for p in identity.parameters[len(self._names) :]]
        self._lend: Callable[..., None] | None = None
        self.__qualname__, self.__wrapped__ = identity.name, operator.source_of(identity)
        self.__signature__: inspect.Signature = operator.signature_of(identity)

    @frames.forwarding
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._lend is None:
            self._move_meshes()
            self._lend = _lend(self._fn, self._held, {})
        case = Case.of(self._names[: len(args)], args, kwargs)
        leaves = {key: self._wrapped(str(key), leaf) for key, leaf in case.leaves.items()}
        given, kwargs = dataclasses.replace(case, leaves=leaves).arguments()
        self._lend({name: kwargs.pop(name) for name in self._held})
        found, spec = tree.flatten(self._fn(*given, **kwargs))
        return spec.rebuild(iter([self._gathered(leaf) for _, leaf in found]))

    @frames.forwarding
    def _wrapped(self, name: str, local: Any) -> Any:
        if name not in self._specs or not isinstance(local, Tensor):
            return local
        shape = getattr(local, WHOLE_SHAPE)
        stride = torch.empty(shape, device="meta").stride()
        make = sys.modules[_MODULE].DTensor.from_local
        return make(local.contiguous(), *self._specs[name], shape=shape, stride=stride)

    @frames.forwarding
    def _gathered(self, leaf: Any) -> Any:
        return leaf.full_tensor() if is_dtensor(leaf) else leaf

    def _move_meshes(self) -> None:
        """The very objects, which closures and hooks may hold, become meshes of the new ranks."""
        from torch.distributed.device_mesh import init_device_mesh

        meshes = list({id(mesh): mesh for mesh, _ in self._specs.values()}.values())
        old, size = meshes[0], dist.get_world_size()
        shape = (size,) * old.ndim if size == 1 or old.ndim == 1 else tuple(old.shape)
        new = init_device_mesh(old.device_type, shape, mesh_dim_names=old.mesh_dim_names)
        for mesh in meshes:
            vars(mesh).clear()
            vars(mesh).update(vars(new))
