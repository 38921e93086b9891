"""Loads the kernels, and gives them shapes for the compiler and a gradient."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

torch.ops.load_library(Path(__file__).with_name("kernels.operators.so"))

softsign = torch.ops.downstream.softsign.default
_softsign_backward = torch.ops.downstream.softsign_backward.default


def _setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad_y: Tensor) -> Any:
    (x,) = ctx.saved_tensors
    return _softsign_backward(grad_y, x)


def _second_order(ctx: Any, grad: Tensor) -> Any:
    raise NotImplementedError("softsign has no second derivative")


torch.library.register_fake(softsign, lambda x: x.new_empty(x.shape))
torch.library.register_fake(_softsign_backward, lambda grad_y, x: x.new_empty(x.shape))
torch.library.register_autograd("downstream::softsign", _backward, setup_context=_setup_context)
torch.library.register_autograd("downstream::softsign_backward", _second_order)
