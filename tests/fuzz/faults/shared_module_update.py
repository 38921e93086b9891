# decompose: AssertionError in aot_stage2_export, on torch 2.13.0+cpu.
# This script exits with a non-zero status while the fault is there.
import torch
from torch import nn


class M1(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("buf", torch.rand(4, 4))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.m1 = M1()
        self.m1b = self.m1

    def forward(self, x):
        self.m1b.buf.add_(1)
        x = 1 - 0.75 * x
        return x


def inputs(call):
    torch.manual_seed(call + 1)
    return (torch.rand(4, 4),), {}


ep = torch.export.export(Model(), *inputs(0))
ep = ep.run_decompositions()
staged = ep.module()
