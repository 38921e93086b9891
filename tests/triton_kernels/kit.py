import contextlib
import functools

import pytest
import torch

from opvet._triton import session
from tests.support import reports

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


check = functools.partial(reports.check, only=["triton"])


def result_of(report):
    return reports.row(report, "triton")
