# unflatten: wrong values, on torch 2.13.0+cpu.
# This script exits with a non-zero status while the fault is there.
import torch
from torch import nn


class M2(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("buf", torch.rand(4, 4))

    def forward(self, x):
        self.buf.copy_(x + 1)
        x = 1 - 0.75 * x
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
        x = self.m1(x)
        return x


def inputs(call):
    torch.manual_seed(call + 1)
    return (torch.rand(4, 4),), {}


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


ep = torch.export.export(Model(), *inputs(0))
staged = torch.export.unflatten(ep)
eager = Model()
for call in range(3):
    ours, theirs = inputs(call), inputs(call)
    expected = eager(*theirs[0], **theirs[1])
    actual = {"result": staged(*ours[0], **ours[1]), "inputs": ours}
    same(actual, {"result": expected, "inputs": theirs})
    buffers = dict(staged.named_buffers(remove_duplicate=False))
    for name, buffer in eager.named_buffers(remove_duplicate=False):
        same({name: buffers.get(name, buffer)}, {name: buffer})
