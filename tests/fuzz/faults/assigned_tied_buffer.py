# module: wrong values, on torch 2.13.0+cpu.
# This script exits with a non-zero status while the fault is there.
import torch
from torch import nn


class M1(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("buf", torch.full((4, 4), 0.25))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.m1 = M1()
        self.register_buffer("buf", self.m1.buf)

    def forward(self, x):
        self.buf = 1 - self.buf
        return x + self.m1.buf


x = torch.ones(4, 4)
staged, eager = torch.export.export(Model(), (x,)).module(), Model()
for _ in range(2):
    torch.testing.assert_close(staged(x), eager(x))
