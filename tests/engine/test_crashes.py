"""What kills a process becomes a finding, and the check goes on."""

import contextlib
import ctypes
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import opvet
from opvet._engine import child, isolation, tasks
from tests.support.planted import planted, randn
from tests.support.reports import check, row, verdicts

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/devices covers a GPU")


@pytest.fixture
def _one_thread(monkeypatch):
    """Then a child is forked, which takes no second."""
    monkeypatch.setattr(threading, "active_count", lambda: 1)


def segfault():
    ctypes.string_at(0)


def kernel_with(fault):
    """It also has a wrong gradient in float64, which is tried after the sizes."""

    def kernel(x):
        if len(x) * 2 > 20:
            fault()
        return planted(torch.sin, lambda g: g * (1 + (g.dtype == torch.float64)))(x)

    return kernel


@pytest.mark.usefixtures("_one_thread")
@pytest.mark.parametrize("isolate", [False, True])
def test_a_crash_is_pinned_on_its_smallest_case_and_later_faults_are_found(isolate):
    options = {"only": ["gradient"], "vary": ["sizes", "dtypes"], "isolate": isolate}
    report = check(kernel_with(segfault), randn(6), **options)
    found = {finding.code: finding for finding in report.findings}
    assert found.keys() == {"crash", "gradient-mismatch"} and not report.ok
    assert (found["crash"].severity, found["crash"].message) == (
        "error",
        "the process ended by SIGSEGV",
    )
    assert dict(found["crash"].notes)["when"] == "x is [11] (varied from [6])"
    assert verdicts(check(kernel_with(int), randn(6), **options)) == [
        ("error", "gradient-mismatch", "x")
    ]


@pytest.mark.usefixtures("_one_thread")
@pytest.mark.parametrize(("isolate", "severity"), [(False, "warning"), (True, "error")])
def test_a_hang(isolate, severity, monkeypatch):
    for module in (tasks, isolation):
        monkeypatch.setattr(module, "PATIENCE_SECONDS", 3)
    monkeypatch.setattr(child, "_TIMES_THE_LONGEST", 0)
    monkeypatch.setattr(child, "_TIMES_THE_MEAN", 0)

    def kernel(x, waits=False):
        time.sleep(1000 * waits)
        return x * 2

    report = check(kernel, randn(2), only=["mutation"], vary=["flags"], isolate=isolate)
    assert verdicts(report) == [(severity, "crash", None)]
    assert "no answer in 3 seconds" in report.findings[0].message


def test_a_crash_outside_the_domain_is_a_refusal():
    def kernel(x):
        if x.abs().max() > 100:
            os.abort()
        return x * 2

    report = check(kernel, randn(3, 4), only=["gradient"], vary=["values"])
    assert not report.findings
    assert ("refused", "the process ended by SIGABRT") in {
        (a.status, a.detail) for a in report.variations
    }


def test_a_write_that_passes_the_fence_never_reaches_the_caller():
    def kernel(x):
        out = x * 2
        ctypes.memset(out.data_ptr(), 1, 1 << 13 if len(x) == 1 else 0)
        return out.fill_(1)

    report = check(kernel, randn(4, grad=False), only=["mutation"], vary=["sizes"])
    assert [(f.severity, f.code in ("crash", "out-of-bounds-write")) for f in report.findings] == [
        ("error", True)
    ]


@pytest.mark.usefixtures("_one_thread")
def test_a_crash_on_the_example():
    report = check(lambda x: segfault(), randn(2), isolate=True)
    assert verdicts(report) == [("error", "crash", None)]
    report = check(
        planted(torch.sin, lambda _: segfault()),
        randn(2),
        only=["mutation", "gradient"],
        isolate=True,
    )
    assert verdicts(report) == [("error", "crash", None)]
    assert row(report, "gradient").status == "inconclusive"


def children():
    """Also those that have ended and were not waited for."""
    found = set()
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if file.read_text().rpartition(")")[2].split()[1] == str(os.getpid()):
                found.add(file.parent.name)
    return found


@pytest.mark.usefixtures("_one_thread")
def test_isolation_changes_no_report_and_no_error():
    options = {"only": ["gradient", "layout"], "vary": ["layouts", "dtypes"]}
    kernel, x, others = kernel_with(int), randn(2, 3), children()
    here, there = (check(kernel, x, isolate=isolate, **options) for isolate in (False, True))
    assert (here.results, here.variations) == (there.results, there.variations)
    with pytest.raises(ValueError, match="itself rejected the example"):
        opvet.check(torch.mm, (x, x), isolate=True)
    assert children() <= others


def test_an_operator_that_needs_its_threads_is_checked_in_this_process(monkeypatch):
    monkeypatch.setattr(tasks, "_EXAMPLE_SECONDS", 0.2)
    with ThreadPoolExecutor(1) as pool:
        report = check(
            lambda x: x * pool.submit(int, 2).result(), randn(2), only=["gradient"], vary=["dtypes"]
        )
    assert not report.findings and {one.status for one in report.variations} == {"tried"}


def test_forward_is_still_rehearsed_in_a_fork_where_backward_cannot_be():
    here = os.getpid()

    def backward(grad):
        if os.getpid() != here:
            raise RuntimeError("autograd's threads are not in this fork")
        return grad

    kernel = kernel_with(segfault)
    options = {"only": ["gradient"], "vary": ["sizes", "dtypes"]}
    report = check(lambda x: planted(torch.clone, backward)(kernel(x)), randn(6), **options)
    assert {finding.code for finding in report.findings} == {"crash", "gradient-mismatch"}


# Past a depth of 60, a backward within a backward goes to a new thread.
AFTER_AUTOGRADS_THREADS = """
import torch, opvet
from opvet._engine import child

def nest(depth):
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda _: depth and nest(depth - 1) or None)
    x.backward()

assert child.can_differentiate()
nest(70)
assert not child.can_differentiate()
args = (torch.ones(3, requires_grad=True),)
opvet.check(torch.sin, args, only=["gradient"], vary=False, isolate=True, strict=True)
"""


def test_isolation_starts_an_interpreter_once_autograd_refuses_a_fork():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", AFTER_AUTOGRADS_THREADS], env=environment, check=True)


def test_a_new_interpreter_gets_closures_and_local_operators(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    caller, weight = os.getpid(), randn(3)

    @torch.library.custom_op("opvet_crashes::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_autograd(lambda ctx, grad: grad * 3)

    def kernel(x):
        assert caller not in (os.getpid(), os.getppid())
        return x * torch.ops.opvet_crashes.double(weight)

    report = check(kernel, randn(3, seed=1), only=["gradient"], isolate=True)
    assert verdicts(report) == [("error", "gradient-mismatch", "weight")]
