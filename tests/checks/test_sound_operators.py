"""Operators that look faulty and are not. None of them may get a finding."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import opvet
from tests.support.planted import randn

pytestmark = pytest.mark.filterwarnings("ignore")


class Base(torch.autograd.Function):
    @staticmethod
    def backward(ctx, g):
        return g * 2


class InPlace(Base):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)


class ReturnsItsInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return g


class WithStatistic(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        statistic = x.sum(-1)
        ctx.mark_non_differentiable(statistic)
        return x * 2, statistic

    @staticmethod
    def backward(ctx, g, _):
        return g * 2


class ConsumesItsOwnBuffer(torch.autograd.Function):
    """The version check refuses a second backward."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        return ctx.saved_tensors[0].mul_(g)


class ScratchIsShared(Base):
    """Nothing in it outlives the call."""

    @staticmethod
    def forward(ctx, x):
        return scratch(x.shape, x.dtype).copy_(x) * 2


@functools.lru_cache(maxsize=4)
def scratch(shape, dtype):
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=dtype)


class ReplaysItsMask(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.seed = int(torch.randint(2**31, ()))
        return ReplaysItsMask.backward(ctx, x)

    @staticmethod
    def backward(ctx, g):
        keep = np.random.default_rng(ctx.seed).random(tuple(g.shape)) < 0.5
        return g * torch.as_tensor(keep)


class SumsInAnyOrder(torch.autograd.Function):
    """As atomics do."""

    entropy = np.random.default_rng(0)

    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        order = torch.from_numpy(SumsInAnyOrder.entropy.permutation(len(x)))
        return x[order].sum(0)

    @staticmethod
    def backward(ctx, g):
        return g.expand(ctx.shape)


class TakesFirstOfTies(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        values, where = x.max(-1, keepdim=True)
        ctx.save_for_backward(where)
        ctx.shape = x.shape
        return values

    @staticmethod
    def backward(ctx, g):
        return g.new_zeros(ctx.shape).scatter(-1, ctx.saved_tensors[0], g)


@torch.library.custom_op("opvet_sound::add_", mutates_args=("out",))
def add_(out: Tensor, x: Tensor) -> None:
    out.add_(x)


add_.register_fake(lambda out, x: None)

torch.library.define("opvet_sound::double_", "(Tensor(a!) x) -> Tensor(a!)")
torch.library.impl("opvet_sound::double_", "cpu", lambda x: x.mul_(2))


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x * 2


def negated_lazily(*shape):
    return torch.randn(shape, dtype=torch.complex64).conj().imag


X = randn(3, 4)
SOUND = {
    "in place": (InPlace, X),
    "a view of its input": (ReturnsItsInput, X),
    "a statistic without a gradient": (WithStatistic, X),
    "consumes its own buffer": (ConsumesItsOwnBuffer, X),
    "shared scratch": (ScratchIsShared, X),
    "replayed mask": (ReplaysItsMask, X),
    "atomics": (SumsInAnyOrder, randn(16, 3)),
    "first of ties": (TakesFirstOfTies, X),
    "declared write": (add_, torch.zeros(3, 4), X.detach()),
    "lazily negated, in place": (InPlace, negated_lazily(3, 4)),
    "running average": (Average(), X),
    "checkpointed": (lambda x: checkpoint(torch.sin, x, use_reentrant=False), X),
    "data-dependent shape": (lambda x: x[x > 0], X),
    "narrow domain": (lambda x: x.log1p(), X.detach().abs().mul(2).sub(0.5).requires_grad_()),
    "packed halves": (F.glu, X),
    "no tensors": (lambda count: torch.arange(count), 5),
}


@pytest.mark.parametrize("name", SOUND)
def test_no_finding(name):
    fn, *args = SOUND[name]
    report = opvet.check(fn, args, raise_exception=False)
    assert not report.findings, str(report)
    assert sum(result.status == "passed" for result in report.results) >= 3, str(report)


def test_an_embeddings_padding_row_is_a_constant():
    table, index = nn.Embedding(5, 3, padding_idx=0), torch.tensor([1, 0, 4])
    report = opvet.check(table, (index,), only=["gradient", "backward"])
    assert not report.findings and {result.status for result in report.results} == {"passed"}


def test_a_lazily_negated_argument_that_the_schema_declares_as_written():
    """The dispatcher hands the kernel a resolved copy, and copies that back."""
    args = (negated_lazily(3, 4),)
    report = opvet.check(torch.ops.opvet_sound.double_, args, only=["mutation", "alias", "memory"])
    assert not report.findings and "written as declared: x" in report.results[0].detail


def test_a_frozen_input_that_is_overwritten_with_one_that_requires_grad():
    args = (X, randn(3, 4, seed=1))
    assert not opvet.check(Tensor.mul_, args, only=["backward"], vary=["grads"]).findings


def test_a_sparse_argument():
    # PyTorch's own backward raises after a forward under autocast.
    args = (torch.eye(3).to_sparse(), X)
    assert not opvet.check(torch.sparse.mm, args, ignore=["transforms"]).findings


def test_dropout_that_draws_otherwise_under_torch_func():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).requires_grad_(False)
    assert not opvet.check(layer, (randn(3, 5, 4),), only=["transforms"], vary=False).findings


@pytest.mark.parametrize("guarded", [False, True])
def test_work_for_a_frozen_input_is_noted_in_the_result(guarded):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x @ w

        @staticmethod
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            dx = g @ w.t() if ctx.needs_input_grad[0] else None
            return dx, x.t() @ g if ctx.needs_input_grad[1] or not guarded else None

    report = opvet.check(Product, (X, randn(4, 2)), only=["backward"], vary=False)
    assert not report.findings
    assert ("freezing `w` saves none" in report.results[0].detail) != guarded
