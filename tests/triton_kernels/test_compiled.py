"""Launches of compiled kernels, with the interpreter standing in for the GPU."""

import io
import sys

import pytest
import torch

from opvet._hooks.attributes import replaced
from opvet._triton import private, specialisations
from opvet._triton.experiment import state
from tests.support.reports import codes
from tests.triton_kernels import pairs
from tests.triton_kernels.kit import check, jit, randn, result_of, triton


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """The options of each launch. The check sees nothing of what happens inside."""
    launches, interpreted = [], jit(pairs._sum.fn)

    def run(kernel, *args, **kwargs):
        launches.append(kwargs)
        if kwargs.get("num_stages") == 9:
            raise private.OutOfResources(2, 1, "shared memory")
        with replaced(state, experiment=None):
            interpreted.run(*args, **kwargs)

    monkeypatch.setattr(private.JITFunction, "run", run)
    return launches


def summing(configs, reset=("total",), grid=pairs.blocks):
    def no_clock(*_, **__):
        raise AssertionError("a launch was timed")

    tune = triton.autotune(configs, ["n"], reset_to_zero=reset, do_bench=no_clock)
    kernel = tune(private.JITFunction(pairs._sum.fn))

    def total(x):
        kernel[grid(len(x))](x.contiguous(), out := x.new_zeros(()), len(x))
        return out

    return total


def test_warps_count_and_a_configuration_that_does_not_fit_is_passed_over(launched):
    options = [{"num_stages": 9}, {"num_warps": 2}, {"num_warps": 8}]
    report = check(summing([triton.Config({"BLOCK": 8}, **one) for one in options]), randn(20))
    assert not report.findings and result_of(report).status == "passed", str(report)
    assert {2, 8} <= {launch["num_warps"] for launch in launched}
    assert any("need TRITON_INTERPRET=1" in result.detail for result in report.results)


def test_the_faults_of_tuning_are_found():
    forgetful = summing(pairs.configs(8, 16), reset=None)
    assert codes(check(forgetful, randn(20))) == [("error", "autotune-side-effect")]
    one_block = summing(pairs.configs(32, 8), grid=lambda _: (1,))
    assert codes(check(one_block, randn(20))) == [("error", "autotune-mismatch")]


def test_past_the_limit_only_the_sizes_that_share_a_specialisation_are_tried(monkeypatch):
    monkeypatch.setattr(specialisations, "_MOST_FOR_SEARCH", 0)
    options = {"only": ["reference"], "vary": ["sizes"], "reference": torch.sum}
    report = check(summing(pairs.configs(256)), randn(20), **options)
    fates = {one.description.partition(" (")[0]: one for one in report.variations}
    assert fates["x is [19]"].status == "tried"
    assert "compiled once more" in fates["x is [32]"].detail
    report = check(summing(pairs.configs(256)), randn(20), **options, max_cases=50)
    assert not any("compiled once more" in one.detail for one in report.variations)


def test_a_terminal_shows_each_compilation(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    check(summing(pairs.configs(8, 16)), randn(20))
    assert "compiling _sum (Triton kernel 2)" in terminal.getvalue()
