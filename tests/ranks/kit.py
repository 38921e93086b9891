"""Short ways to build a Function with collectives, and to check it on ranks."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard

import opvet

S, R, P = Shard(0), Replicate(), Partial()


def function(forward, backward):
    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad)

    return Op.apply


def summed(x, op=dist.ReduceOp.SUM, group=None):
    dist.all_reduce(x := x.clone(memory_format=torch.contiguous_format), op, group)
    return x


def gathered(x):
    pieces = [x.new_empty(x.shape) for _ in range(dist.get_world_size())]
    dist.all_gather(pieces, x.contiguous())
    return torch.cat(pieces)


def own_rows(x):
    return x.chunk(dist.get_world_size())[dist.get_rank()].clone()


def randn(*shape, grad=True):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).requires_grad_(grad)


def check(fn, ins, outs, *args, world=2, in_grads=None, out_grads=None, **options):
    """By default only the `ranks` check, on the example alone."""
    placed = {"in_placements": ins, "out_placements": outs}
    placed |= {"in_grad_placements": in_grads, "out_grad_placements": out_grads}
    options = {"only": ["ranks"], "vary": False, "raise_exception": False} | options
    with opvet.sharded(fn, world, **placed) as op:
        return opvet.check(op, args or (randn(6, 3),), **options)


def notes(finding, label):
    return [text for name, text in finding.notes if name == label]
