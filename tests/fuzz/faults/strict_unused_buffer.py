# module: missing keys, on torch 2.13.0+cpu.
# This script exits with a non-zero status while the fault is there.
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer("unused", torch.rand(4, 4))

    def forward(self, x):
        x = 1 - 0.75 * x
        return x


def inputs(call):
    torch.manual_seed(call + 1)
    return (torch.rand(4, 4),), {}


ep = torch.export.export(Model(), *inputs(0), strict=True)
staged = ep.module()
ours = {key for key in staged.state_dict() if "@" not in key}
theirs = set(Model().state_dict())
assert ours >= theirs, f"state_dict lacks {sorted(theirs - ours)}"
assert ours <= theirs, f"state_dict gained {sorted(ours - theirs)}"
