"""Ranks that raise, die or hang, and what is left afterwards."""

import ctypes
import gc
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import opvet
from opvet._ranks import operator
from tests.ranks.kit import S, check, function, notes, randn, summed
from tests.support.reports import codes

PLACED = {"in_placements": (S,), "out_placements": (S,)}


def on_rank_1(action):
    def step(x):
        summed(x)
        if dist.get_rank() == 1:
            action()
        return summed(x)

    return step


def processes(op):
    ranks = op(torch.zeros(2)).tolist()
    return [Path("/proc", str(pid)) for pid in [*ranks, operator.behind(op).launcher._pid]]


def test_a_rank_that_raises_is_named():
    step = on_rank_1(lambda: {}["key"])
    with pytest.raises(ValueError, match=r"KeyError: .on rank 1 of 2, at .*test_processes.py"):
        check(step, (S,), (S,))
    report = check(function(summed, step), (S,), (S,), only=["backward"])
    assert codes(report) == [("error", "backward-error")]


def test_a_rank_that_dies_is_a_finding_and_is_replaced():
    def fragile(x, dies=False):
        return on_rank_1(lambda: dies and ctypes.string_at(0))(x)

    x = randn(6, 3, grad=False)
    with opvet.sharded(fragile, 2, **PLACED) as op:
        (finding,) = opvet.check(
            op, (x,), only=["ranks"], vary=["flags"], raise_exception=False
        ).findings
        assert torch.equal(op(x)[:3], x[:3] + x[3:])
    assert (finding.code, finding.message) == ("crash", "rank 1 ended by SIGSEGV")
    assert notes(finding, "when") == ["dies is True"] and notes(finding, "rank 1")


def test_a_rank_that_hangs_is_a_finding():
    with opvet.sharded(lambda x: time.sleep(600), 2, **PLACED) as op:
        operator.behind(op).patience.first = 0.2
        (finding,) = opvet.check(op, (randn(6, 3),), raise_exception=False).findings
    assert finding.code == "crash" and "gives no answer" in finding.message


@pytest.mark.parametrize("interrupted", [False, True])
def test_no_process_or_descriptor_is_left(interrupted):
    def pids(x):
        if len(x) > 1 and interrupted and dist.get_rank() == 0:
            os.kill(parent, signal.SIGINT)
            time.sleep(600)
        return torch.full((len(x),), os.getpid())

    gc.collect()  # Or it could close what an earlier test has left open.
    parent, before = os.getpid(), len(list(Path("/proc/self/fd").iterdir()))
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with opvet.sharded(pids, 2, **PLACED) as op:
            started = processes(op)
            assert all(path.exists() for path in started)
            opvet.check(op, (torch.zeros(4),), only=["ranks"], vary=False)
    except KeyboardInterrupt as interrupt:
        assert interrupted and interrupt.report.incomplete
    else:
        assert not interrupted
    finally:
        signal.signal(signal.SIGINT, usual)
    assert not any(path.exists() for path in started)
    assert len(list(Path("/proc/self/fd").iterdir())) == before


def test_with_an_accelerator_the_ranks_come_from_a_new_interpreter(monkeypatch):
    factor, x = 3, randn(6, 3, grad=False)

    def scaled(x):
        torch.distributed.all_reduce(x := x * factor)
        return x

    with monkeypatch.context() as patch:
        patch.setattr(torch.accelerator, "is_available", lambda: True)
        ranks = opvet.sharded(scaled, 2, **PLACED)
        op = ranks.__enter__()
    try:
        torch.testing.assert_close(op(x)[:3], 3 * (x[:3] + x[3:]))
    finally:
        ranks.__exit__(None, None, None)
