"""Compiles for real, without a GPU."""

import linecache
import os

import pytest
import torch

from tests.support.reports import codes
from tests.triton_kernels import pairs
from tests.triton_kernels.kit import check, jit, randn, result_of, tl, triton

VARIABLE = "OPVET_TRITON_ARCHS"


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    if "TEST_TARGET" not in os.environ:  # Under Bazel, `triton_archs` sets it.
        monkeypatch.setenv(VARIABLE, "sm80,sm90,sm100")


@jit
def _total(x, out, START: tl.constexpr):
    total = START
    for _ in range(2):  # Its type must not change in here.
        total += tl.load(x + pairs.block(8)).sum()
    tl.store(out, total)


def total_from(start):
    def total(x):
        _total[(1,)](x, out := x.new_empty(()), start)
        return out

    return total


def test_a_sound_kernel_compiles_for_each_and_can_be_interpreted_afterwards():
    for _ in range(2):
        report = check(total_from(0.0), randn(8))
        assert not report.findings, str(report)
        assert "compiled for sm80, sm90 and sm100" in result_of(report).detail


@jit
def _copy(x, out):
    tl.store(out + tl.arange(0, 2), tl.sum(tl.load(x + tl.arange(0, 2))[:, None], 1))


def test_it_compiles_after_tritons_own_interpreter_has_run(monkeypatch):
    monkeypatch.setenv(VARIABLE, "sm90")
    if type(tl.sum) is not type(_copy):
        pytest.skip("Triton was imported without TRITON_INTERPRET=1")

    def copy(x):
        _copy[(1,)](x, out := torch.empty_like(x))
        return out

    assert copy(x := randn(2)).equal(x)
    assert "compiled for sm90" in result_of(check(copy, x)).detail


def test_what_only_the_interpreter_accepts_is_found_at_its_line():
    report = check(total_from(0), randn(8))
    assert codes(report) == [("error", "kernel-compile-error")]
    where = report.findings[0].location
    assert "must not change" in linecache.getline(where.path, where.line)


@jit
def _product(a, b, out, k, K: tl.constexpr):
    side, inner, total = tl.arange(0, 32), tl.arange(0, K), tl.zeros((32, 32), tl.float32)
    for start in range(0, k, K):
        left = tl.load(a + side[:, None] * k + start + inner[None, :])
        total = tl.dot(left, tl.load(b + (start + inner[:, None]) * 32 + side[None, :]), total)
    tl.store(out + side[:, None] * 32 + side[None, :], total)


@pytest.mark.parametrize("stages", [[9], [9, 2]], ids=["faulty", "sound"])
def test_some_configuration_must_fit_the_shared_memory(monkeypatch, stages):
    monkeypatch.setenv(VARIABLE, "sm86")
    kernel = triton.autotune([triton.Config({"K": 128}, num_stages=n) for n in stages], [])(
        _product
    )

    def product(a, b):
        kernel[(1,)](a, b, out := a.new_empty(32, 32, dtype=torch.float32), len(b))
        return out

    report = check(product, randn(32, 256).half(), randn(256, 32).half(), fixed=["a", "b"])
    assert codes(report) == [("error", "out-of-resources")] * (2 not in stages), str(report)
    assert ("sm86 has 101376" if report.findings else "compiled for sm86") in str(
        report.findings or report.results
    )


def test_an_unknown_architecture_is_refused(monkeypatch):
    monkeypatch.setenv(VARIABLE, "sm90, hopper")
    with pytest.raises(RuntimeError, match=f"{VARIABLE} names 'hopper', and opvet knows sm75"):
        check(total_from(0.0), randn(8))
