# unflatten: RuntimeError in fetch_attr, on torch 2.13.0+cpu.
# This script exits with a non-zero status while the fault is there.
import torch
from torch import nn


class M3(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("buf", torch.rand(4, 4))

    def forward(self, x):
        self.buf.add_(1)
        x = 1 - 0.75 * x
        return x


class M2(nn.Module):
    def __init__(self):
        super().__init__()
        self.m3 = M3()

    def forward(self, x):
        x = self.m3(x)
        return x


class M1(nn.Module):
    def __init__(self):
        super().__init__()
        self.m2 = M2()

    def forward(self, x):
        x = self.m2(x)
        return x


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.m1 = M1()

    def forward(self, x):
        x = self.m1(x)
        self.m1(x)
        return x


def inputs(call):
    torch.manual_seed(call + 1)
    return (torch.rand(4, 4),), {}


paths = ("m1.m2",)
ep = torch.export.export(Model(), *inputs(0), preserve_module_call_signature=paths)
staged = torch.export.unflatten(ep)
staged(*inputs(0)[0])
