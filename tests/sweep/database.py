"""OpInfo entries as a user would write them, with a fault or a quirk in each."""

import os
import signal

import torch
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

from tests.support.planted import planted, randn

too_steep = planted(torch.sin, lambda gradient: gradient * 1.5)


def entry(name, op, samples=1, process=None, **options):
    def sample_inputs(info, device, dtype, requires_grad, **kwargs):
        for size in range(2, 2 + samples):
            extra = {"output_process_fn_grad": process} if process else {}
            x = randn(size, dtype=dtype, device=device, grad=requires_grad)
            yield SampleInput(x).with_metadata(**extra)

    dtypes = torch.testing._internal.common_dtype.floating_types()
    return OpInfo(name, op=op, dtypes=dtypes, sample_inputs_func=sample_inputs, **options)


def refuse(x):
    raise ValueError("not this one")


op_db = [
    entry("sound", torch.sin, samples=8),
    entry("crashes", lambda x: os.kill(os.getpid(), signal.SIGKILL)),
    entry("faulty", too_steep),
    entry("wrapped", lambda x: (x.cos(), too_steep(x)), gradcheck_wrapper=lambda f, x: f(x)[0]),
    entry("processed", lambda x: (x.cos(), too_steep(x)), process=lambda results: results[0]),
    entry("refuses", refuse),
    entry("sound", torch.cos, variant_test_name="variant"),
]
