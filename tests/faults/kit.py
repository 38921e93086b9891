"""What the pairs are built with. A pair is a function of `bug` that gives a call to check."""

import importlib
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.autograd.function import once_differentiable

import opvet
from tests.support.planted import randn as seeded_randn

_seeds, _serials = itertools.count(), itertools.count()


@dataclass(frozen=True)
class Call:
    fn: Callable
    args: tuple
    kwargs: dict = field(default_factory=dict)
    reference: Callable | None = None

    def check(self, **options):
        options |= {"reference": self.reference, "raise_exception": False}
        return opvet.check(self.fn, self.args, self.kwargs, **options)


@dataclass(frozen=True)
class Pair:
    make: Callable[[bool], Call]
    code: str  # Of the faulty twin's one finding.
    severity: str
    trigger: str | None  # The kind of variation that shows it. None if the example does.

    def twin(self, bug):
        global _seeds
        _seeds = itertools.count()
        return self.make(bug)


PAIRS: dict[str, Pair] = {}


def all_pairs():
    for path in sorted(Path(__file__).with_name("pairs").glob("*.py")):
        importlib.import_module(f"tests.faults.pairs.{path.stem}")
    return PAIRS


def error(code, trigger=None):
    return lambda make: PAIRS.setdefault(make.__name__, Pair(make, code, "error", trigger))


def warning(code, trigger=None):
    return lambda make: PAIRS.setdefault(make.__name__, Pair(make, code, "warning", trigger))


def call(fn, *args, reference=None, **kwargs):
    return Call(fn, args, kwargs, reference)


def randn(*shape, dtype=torch.float32):
    """Other values each time, and the same for both twins."""
    return seeded_randn(*shape, dtype=dtype, seed=next(_seeds))


def data(*shape, dtype=torch.float32):
    return randn(*shape, dtype=dtype).detach()


def require(holds):
    if not holds:
        raise ValueError("unsupported arguments")


def float32(*tensors):
    require(all(tensor.dtype == torch.float32 for tensor in tensors))


def rows_and_weights(x, *weights):
    require(x.dim() == 2 and all((w.shape, w.dtype) == (x.shape[1:], x.dtype) for w in weights))


def dense(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def function(forward, backward, *, once=True, **methods):
    methods |= {"forward": forward, "backward": once_differentiable(backward) if once else backward}
    namespace = {name: staticmethod(method) for name, method in methods.items()}
    return type("Kernel", (torch.autograd.Function,), namespace | {"__module__": __name__}).apply


def kernel(forward, backward, *, once=True):
    """A Function that saves its arguments, and calls `backward(*cotangents, *arguments)`."""

    def saving(ctx, *args):
        ctx.save_for_backward(*(a if torch.is_tensor(a) else None for a in args))
        ctx.others = [None if torch.is_tensor(a) else a for a in args]
        return forward(*args)

    def restoring(ctx, *cotangents):
        args = [a if t is None else t for t, a in zip(ctx.saved_tensors, ctx.others, strict=True)]
        gradients = backward(*cotangents, *args)
        gradients = gradients if isinstance(gradients, tuple) else (gradients,)
        return (*gradients, *[None] * (len(args) - len(gradients)))

    ctx = inspect.Parameter("ctx", inspect.Parameter.POSITIONAL_ONLY)
    saving.__signature__ = inspect.Signature([ctx, *inspect.signature(forward).parameters.values()])
    return function(saving, restoring, once=once)


def fresh_name():
    return f"opvet_pairs::op{next(_serials)}"


def operator(fake=None, writes=()):
    """Decorates the kernel of a custom_op."""

    def define(implementation):
        defined = torch.library.custom_op(fresh_name(), implementation, mutates_args=writes)
        if fake:
            defined.register_fake(fake)
        return defined

    return define


def library_operator(signature, implementation, fake, trainable=False):
    """As TORCH_LIBRARY defines one: nothing checks its schema, or moves a version counter."""
    name = fresh_name()

    def checked(*args, **kwargs):
        tensors = [t for arg in args for t in (arg if isinstance(arg, list) else [arg])]
        require(trainable or not any(getattr(t, "requires_grad", False) for t in tensors))
        require(torch.autograd.forward_ad._current_level < 0)
        return implementation(*args, **kwargs)

    torch.library.define(name, signature)
    torch.library.impl(name, "cpu", checked)
    if fake:
        torch.library.register_fake(name, fake)
    return getattr(torch.ops.opvet_pairs, name.partition("::")[2])


def like(x, *_, **__):
    return x.new_empty(x.shape)


def nothing(*_, **__):
    return None
