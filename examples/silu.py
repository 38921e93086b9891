"""A backward that is right on its example, and wrong at most other sizes."""

from typing import Any

import torch
from torch import Tensor

import opvet

BLOCK = 16


class SiLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        out = torch.zeros_like(x)
        for block in range(len(x) // BLOCK):  # The fault: a last, partial block is left out.
            rows = slice(BLOCK * block, BLOCK * (block + 1))
            gate = x[rows].sigmoid()
            out[rows] = grad[rows] * gate * (1 + x[rows] * (1 - gate))
        return out


if __name__ == "__main__":
    torch.manual_seed(0)
    x = torch.randn(32, 512, dtype=torch.bfloat16, requires_grad=True)
    opvet.check(SiLU, (x,))
