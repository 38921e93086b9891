"""Times the gated delta rule's CPU kernels against the plain-torch loop, on one thread."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from absl import app, flags
from torch import Tensor

from csrc.ops.gated_delta_rule import ops, reference
from tools.benchmarks import timing

_TURNS = flags.DEFINE_integer("turns", 9, "Timings to take the median of.", lower_bound=1)

# batch, length, heads, K = V
_SIZES = [(2, 256, 4, 32), (2, 256, 4, 64), (1, 256, 8, 128)]


def make_inputs(size: tuple[int, int, int, int], dtype: torch.dtype) -> list[Tensor]:
    batch, _, heads, width = size
    q, k, v = (torch.nn.functional.normalize(torch.randn(size), dim=-1).to(dtype) for _ in range(3))
    g, beta = -torch.rand(size[:3]) / 8, torch.rand(size[:3]).to(dtype)
    state = torch.randn(batch, heads, width, width)
    return [tensor.requires_grad_() for tensor in (q, k, v, g, beta, state)]


def compare(size: tuple[int, int, int, int], dtype: torch.dtype) -> list[str]:
    inputs = make_inputs(size, dtype)
    cotangents = [torch.randn_like(inputs[2]), torch.randn_like(inputs[5])]

    def phases(fn: Callable[..., Any]) -> tuple[timing.Call, timing.Call, timing.Call]:
        forward = functools.partial(fn, *inputs[:5], None, inputs[5], True)
        backward = functools.partial(
            torch.autograd.grad, forward(), inputs, cotangents, retain_graph=True
        )
        return torch.no_grad()(lambda: forward()), forward, backward

    cells = []
    for kernel, loop in zip(
        phases(ops.gated_delta_rule), phases(reference.gated_delta_rule), strict=True
    ):
        # Only a guard against timing something else: tests/ops has the tight bounds.
        torch.testing.assert_close(kernel(), loop(), rtol=2 * torch.finfo(dtype).eps, atol=1e-3)
        seconds = timing.interleaved({"kernel": kernel, "loop": loop}, turns=_TURNS.value)
        cells.append(
            f"{seconds['loop'] / seconds['kernel']:.1f}x ({seconds['kernel'] * 1e3:.1f} ms)"
        )
    return cells


def main(_argv: list[str]) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| batch, length, heads, K = V | dtype | Inference | Forward | Backward |")
    print("|---|---|---|---|---|")
    for size in _SIZES:
        for dtype in (torch.float32, torch.bfloat16):
            labels = [", ".join(map(str, size)), str(dtype).removeprefix("torch.")]
            print("|", " | ".join(labels + compare(size, dtype)), "|", flush=True)


if __name__ == "__main__":
    app.run(main)
