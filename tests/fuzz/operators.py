"""Operators for `opvet fuzz --op`. Only workers and reproducers import this."""

import time

import torch


def _double(x: torch.Tensor) -> None:
    x.detach().numpy()[...] *= 2


def _nothing(x):
    return None


undeclared = torch.library.custom_op("fuzz_tests::undeclared", _double, mutates_args=())
declared = torch.library.custom_op("fuzz_tests::declared", _double, mutates_args=("x",))
undeclared.register_fake(_nothing)
declared.register_fake(_nothing)


@torch.library.custom_op("fuzz_tests::mixed", mutates_args=("out",))
def mixed(x: torch.Tensor, scale: float, out: torch.Tensor, *, flag: bool, n: int = 3) -> None:
    out.copy_(x * scale)


@torch.library.custom_op("fuzz_tests::inference_only", mutates_args=())
def inference_only(x: torch.Tensor) -> torch.Tensor:
    return x + 1


inference_only.register_fake(torch.empty_like)


@torch.library.custom_op("fuzz_tests::needs_text", mutates_args=())
def needs_text(x: torch.Tensor, mode: str) -> torch.Tensor:
    return x.clone()


def wrapper(x, y):
    declared(y)
    return None, (x @ y).sum()


def noisy(x):
    return x + torch.rand_like(x)


def rejecting(x):
    raise TypeError("bfloat16 only")


def stuck(x):
    time.sleep(1000)


def tensorless():
    pass


number = 3
