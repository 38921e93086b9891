# unflatten alone: NotImplementedError, on torch 2.13.0+cpu.
# This script exits with a non-zero status while the fault is there.
import torch
from torch import nn


class M1(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("buf", torch.rand(4, 4))

    def forward(self, x):
        _ = self.buf
        return x


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.m1 = M1()

    def forward(self, x):
        x = self.m1(x)
        x = 1 - 0.75 * x
        return x


def inputs(call):
    torch.manual_seed(call + 1)
    return (torch.rand(4, 4),), {}


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


paths = ("m1",)
ep = torch.export.export(Model(), *inputs(0), preserve_module_call_signature=paths)
staged = torch.export.unflatten(ep)
expected = Model().get_submodule("m1")(torch.full((4, 4), 1.0))
same(torch.export.unflatten(ep).get_submodule("m1")(torch.full((4, 4), 1.0)), expected)
