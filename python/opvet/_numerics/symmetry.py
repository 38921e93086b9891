"""Symmetric and Hermitian matrices, off which operators such as cholesky promise nothing."""

from torch import Tensor

from opvet._numerics import precision


def is_hermitian(tensor: Tensor) -> bool:
    """But for the rounding of a product such as a @ a.T. A constant tensor does not count."""
    if tensor.dim() < 2 or tensor.shape[-1] != tensor.shape[-2] or tensor.shape[-1] < 2:
        return False
    values = tensor.detach()
    asymmetry = precision.norm(precision.widened(values - values.mH))
    spread = precision.norm(precision.widened(values - values[..., :1, :1]))
    return asymmetry < precision.allowance(tensor.dtype) * spread


def mirrored(matrices: Tensor) -> Tensor:
    """The Hermitian matrices with this lower triangle."""
    return _lower(matrices, diagonal=1.0) + matrices.tril(-1).mH


def mirrored_gradient(gradient: Tensor) -> Tensor:
    """The backward of `mirrored`."""
    return _lower(gradient + gradient.mH, diagonal=0.5)


def _lower(matrices: Tensor, diagonal: float) -> Tensor:
    lower = matrices.tril(-1)
    lower.diagonal(0, -2, -1).copy_(matrices.diagonal(0, -2, -1).real * diagonal)
    return lower
