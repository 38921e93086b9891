"""Faulty operators and Functions, each with a sound twin."""

import torch
from torch import Tensor
from torch.autograd import Function

_library = torch.library.Library("watched", "FRAGMENT")


def scribble(tensor):
    """Writes as a raw kernel does: no version moves."""
    tensor.data.add_(1)


def define(schema, kernel):
    name = _library.define(schema)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    return getattr(torch.ops.watched, name)


@torch.library.custom_op("watched::scale", mutates_args=())
def scale(x: Tensor, write: bool = False) -> Tensor:
    result = x * 2
    if write:
        scribble(x)
    return result


scale.register_fake(lambda x, write=False: torch.empty_like(x))
scale.register_autograd(lambda ctx, grad: (grad * 2, None))
scale.register_vmap(lambda info, dims, x, write=False: (scale(x, write), dims[0]))

declared = define("declared(Tensor(a!) x) -> ()", scribble)
aliases = define("aliases(Tensor x) -> Tensor", lambda x: x.data)
views = define("views(Tensor(a) x) -> Tensor(a)", lambda x: x.data)


class Square(Function):
    """`fault` says what it writes and should not."""

    @staticmethod
    def forward(ctx, x, fault=None):
        result = x * x
        ctx.save_for_backward(x.view(-1), x * 2, result)
        ctx.fault = fault
        if fault == "input":
            scribble(x)
        return result

    @staticmethod
    def backward(ctx, grad):
        flat, twice, result = ctx.saved_tensors
        gradient = grad * twice
        targets = {"grad": grad, "saved input": flat, "own": twice, "saved result": result}
        if ctx.fault in targets:
            scribble(targets[ctx.fault])
        return gradient, None


def activation(device="cpu"):
    return torch.arange(1.0, 5.0, device=device, requires_grad=True).clone()


def found(report):
    return [(f.code, f.subject, f.argument) for f in report.findings]


def note(finding, label):
    return dict(finding.notes)[label]


def result_of(report, subject):
    (result,) = (result for result in report.results if result.subject == subject)
    return result
