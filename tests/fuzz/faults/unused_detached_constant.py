# export: StopIteration in _unused_constant, on torch 2.13.0+cpu.
# This script exits with a non-zero status while the fault is there.
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.const = torch.rand(4, 4)

    def forward(self, x):
        self.const.detach()
        x = 1 - 0.75 * x
        return x


def inputs(call):
    torch.manual_seed(call + 1)
    return (torch.rand(4, 4),), {}


ep = torch.export.export(Model(), *inputs(0))
staged = ep.module()
