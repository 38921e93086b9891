# module: wrong gradients, on torch 2.13.0+cpu.
# This script exits with a non-zero status while the fault is there.
import io

import torch
from torch import nn


class M1(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 4))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.m1 = M1()
        self.m1b = self.m1

    def forward(self, x):
        return x * self.m1.weight


def gradient(model):
    model(torch.ones(4, 4)).sum().backward()
    return model.get_parameter("m1.weight").grad


ep = torch.export.export(Model(), (torch.ones(4, 4),))
torch.export.save(ep, file := io.BytesIO())
actual, expected = gradient(torch.export.load(file).module()), gradient(Model())
assert actual is not None and torch.equal(actual, expected), f"the gradient is {actual}"
