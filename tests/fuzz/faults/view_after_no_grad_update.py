# export: RuntimeError in check_arg, on torch 2.13.0+cpu.
# This script exits with a non-zero status while the fault is there.
import torch
from torch import nn


class M1(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("buf", torch.rand(4, 4))

    def forward(self, x):
        with torch.no_grad():
            self.buf.add_(1)
        x = 1 - 0.75 * x
        return x


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.m1 = M1()

    def forward(self, x):
        x = self.m1(x)
        _ = x[:]
        return x


def inputs(call):
    torch.manual_seed(call + 1)
    return (torch.rand(4, 4),), {}


paths = ("m1",)
ep = torch.export.export(Model(), *inputs(0), preserve_module_call_signature=paths)
staged = ep.module()
