"""After a check, whatever its end, all that the caller can see is as it was."""

import contextlib
import copy
import faulthandler
import gc
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import opvet
from tests.support.planted import randn

OPTIONS = {"vary": ["flags", "grads"], "raise_exception": False}


def surroundings():
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2:],
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,
        torch.is_autocast_enabled("cpu"),
        faulthandler.is_enabled(),
        gc.isenabled(),
        dict(vars(torch.autograd.Function)),
    )


@pytest.mark.parametrize("stop", [None, ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("after", [0, 30])
def test_global_state(stop, after):
    calls = []

    def unruly(x):
        calls.append(None)
        torch.set_default_dtype(torch.float64)
        noise = torch.rand(()).item() + random.random() + np.random.normal()
        if stop and len(calls) > after:
            raise stop
        return x * noise

    before = surroundings()
    with contextlib.suppress(ValueError, KeyboardInterrupt):
        opvet.check(unruly, (randn(3),), **OPTIONS)
    assert len(calls) > after
    assert surroundings() == before


def test_warning_filters():
    opvet.check(torch.sin, (randn(3),), **OPTIONS)  # What torch imports on the way may add some.
    with warnings.catch_warnings():
        warnings.resetwarnings()
        opvet.check(torch.sin, (randn(3),), **OPTIONS)
        assert not warnings.filters


def test_arguments_that_the_operator_writes():
    x, total, generator = randn(3), torch.zeros(3), torch.Generator().manual_seed(1)
    x.grad = torch.ones(3)
    before = (x.tolist(), x._version, generator.get_state().tolist())

    def fn(x, state, generator):
        state["total"].add_(x.detach())
        state["count"] = 1
        return x.mul_(torch.rand(3, generator=generator))

    state = {"total": total}
    assert opvet.check(fn, (x, state, generator), **OPTIONS).ok
    assert (x.tolist(), x._version, generator.get_state().tolist()) == before
    assert x.grad.tolist() == [1, 1, 1] and x.is_leaf
    assert list(state) == ["total"] and not total.any()


@pytest.mark.parametrize("captured", [False, True])
def test_a_module_and_its_buffers(captured):
    module = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    before, parameters = copy.deepcopy(module.state_dict()), list(module.parameters())
    assert opvet.check((lambda x: module(x)) if captured else module, (randn(5, 3),), **OPTIONS).ok
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(a is b for a, b in zip(module.parameters(), parameters, strict=True))
    assert all(p.grad is None and p.requires_grad for p in parameters)
    assert all(part.training for part in module.modules())


def test_the_graph_behind_an_argument():
    leaf = randn(3)
    hidden = leaf.exp()
    opvet.check(torch.sin, (hidden,), **OPTIONS)
    assert leaf.grad is None
    hidden.sum().backward()
    assert torch.equal(leaf.grad, hidden)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_are_checked_in_any_mode_of_the_caller(mode):
    x = randn(3)
    with mode():
        report = opvet.check(torch.sin, (x,), only=["gradient"], vary=False)
        assert not torch.is_grad_enabled()
    assert report.results[0].status == "passed"


def test_a_flag_of_cudnn_that_is_left_changed_is_reported_and_put_back():
    def tuned(x):
        torch.backends.cudnn.benchmark = True
        return x + 1

    report = opvet.check(tuned, (torch.ones(2),), only=["state"], vary=False, raise_exception=False)
    (finding,) = report.findings
    assert "forward changes cudnn.benchmark from False to True" in str(finding)
    assert not torch.backends.cudnn.benchmark
