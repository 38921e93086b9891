import functools
import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import opvet
from opvet._garbage import collector_paused
from tests.support.planted import randn


def leaks_of(fn, *args, vary=False):
    report = opvet.check(fn, args, only=["memory"], vary=vary, raise_exception=False)
    assert report.findings or report.results[-1].status == "passed"
    return [(finding.severity, finding.code) for finding in report.findings]


def exp(keep, on_backward=lambda g: None, forward=torch.exp):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            result = forward(x)
            ctx.save_for_backward(result)
            keep(ctx, result)
            return result

        @staticmethod
        def backward(ctx, g):
            on_backward(g)
            return g * ctx.saved_tensors[0]

    return Exp.apply


def on_ctx(ctx, result):
    ctx.cache = {"result": result}


@pytest.mark.parametrize("forward", [torch.exp, lambda x: torch.from_numpy(2 ** x.numpy())])
def test_a_result_on_ctx(forward):
    assert leaks_of(exp(on_ctx, forward=forward), randn(5)) == [("error", "memory-leak")]
    assert not leaks_of(exp(lambda ctx, y: setattr(ctx, "y", y.detach())), randn(5))


@pytest.mark.parametrize("collects", [False, True])
def test_a_cycle_that_only_a_flag_makes(collects):
    def fn(x, cached):
        if collects and gc.isenabled():  # As any allocation may.
            gc.collect(1)
        return exp(on_ctx)(x) if cached else x.exp()

    assert leaks_of(fn, randn(5), False, vary=["flags"]) == [("error", "memory-leak")]


def test_a_closure_that_holds_its_ctx():
    fn = exp(lambda ctx, y: setattr(ctx, "recompute", lambda: ctx.saved_tensors))
    with collector_paused():  # Before 2.13, a dead node lets go of what it has saved.
        leaks = not StorageWeakRef(fn(randn(5)).untyped_storage()).expired()
    assert leaks or torch.__version__ < "2.13"
    assert leaks_of(fn, randn(5)) == ([("warning", "memory-leak")] if leaks else [])


def test_a_list_that_grows_in_backward():
    log = []
    assert leaks_of(exp(lambda ctx, y: None, log.append), randn(5)) == [("warning", "memory-leak")]


@pytest.mark.parametrize("size", [1, 128, None])
def test_a_cache_leaks_only_if_it_has_no_bound(size):
    cached = functools.lru_cache(maxsize=size)(lambda x: x * 2)
    found = leaks_of(lambda x: cached(x) + 1, randn(5, grad=False))
    assert found == ([] if size else [("warning", "memory-leak")])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: checkpoint(torch.sin, x, use_reentrant=False),
        lambda x: torch.func.grad(lambda y: y.sin().sum())(x),
        lambda x: {"a": [x.sin()], "b": x},
    ],
)
def test_pytorchs_own_machinery_is_no_leak(fn):
    assert not leaks_of(fn, randn(5))
    assert gc.isenabled()
