"""RMS norm in plain torch. Like the kernels, it computes in at least float32 and rounds once."""

import torch
from torch import Tensor

DEFAULT_EPS = 1e-6  # As in the schemas of rms_norm.cc.


def rms_norm(x: Tensor, weight: Tensor, eps: float = DEFAULT_EPS) -> Tensor:
    wide = _widen(x)
    return (wide * _inverse_rms(wide, eps) * weight).to(x.dtype).contiguous()


def rms_norm_backward(
    grad_y: Tensor, x: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    wide_x, wide_grad = _widen(x), _widen(grad_y)
    inverse_rms = _inverse_rms(wide_x, eps)
    normed = wide_x * inverse_rms
    grad_normed = wide_grad * weight
    grad_x = inverse_rms * (grad_normed - normed * (grad_normed * normed).mean(-1, keepdim=True))
    grad_weight = (wide_grad * normed).sum_to_size(weight.shape)
    return grad_x.to(x.dtype).contiguous(), grad_weight.to(weight.dtype)


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = DEFAULT_EPS
) -> None:
    total = x + residual
    residual.copy_(total)
    x.copy_(rms_norm(total, weight, eps))


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()
