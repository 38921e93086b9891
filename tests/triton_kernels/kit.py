import contextlib

import pytest
import torch

import opvet
from opvet._triton import session

triton = pytest.importorskip("triton")
tl = triton.language


def jit(fn):
    """An interpreted kernel, whatever the environment says."""
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        return triton.jit(fn)


@contextlib.contextmanager
def interpreting():
    with session.installed(drops_far_accesses=True):
        yield


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def check(fn, *args, **options):
    options = {"only": ["triton"], "vary": False, "raise_exception": False} | options
    return opvet.check(fn, args, **options)


def result_of(report):
    return [result for result in report.results if result.check == "triton"][-1]
