"""Plants faults in the backward of sound operators."""

import torch


def planted(operator, fault):
    """The same forward, with `fault` applied to the gradient of its first argument."""

    class Spoil(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return fault(gradient.clone())

    return lambda x, *rest: operator(Spoil.apply(x), *rest)


def randn(*shape, dtype=torch.float32, seed=0, device="cpu", grad=True):
    drawn = torch.complex64 if dtype.is_complex else torch.float32
    values = torch.randn(shape, dtype=drawn, generator=torch.Generator().manual_seed(seed))
    return values.to(device, dtype).requires_grad_(grad)


def data(*shape, **options):
    return randn(*shape, grad=False, **options)


def zeroing(index):
    def fault(gradient):
        gradient[index] = 0
        return gradient

    return fault


def too_steep(x):
    """Twice x, with a gradient of three."""
    return planted(lambda y: y * 2, lambda gradient: gradient * 1.5)(x)


def sound_twin(x):
    return planted(lambda y: y * 2, lambda gradient: gradient)(x)
