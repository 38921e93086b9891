"""Times opvet.backward_graph at two sizes, to show that it is linear, and against make_fx."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch
from absl import app, flags
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

import opvet
from tools.benchmarks import timing

_TURNS = flags.DEFINE_integer("turns", 3, "Timings to take the median of.", lower_bound=1)
_OPS = flags.DEFINE_integer("ops", 5000, "Ops in the larger graph.", lower_bound=500)
_GROWTH = 10  # The larger graph has so many times the steps of the smaller.

Program = Callable[[int, Tensor, Tensor], Tensor]


class _NumpySin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return torch.tensor(x.detach().numpy()).sin()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        slope: Tensor = ctx.saved_tensors[0].cos()
        return grad * slope


def chain(steps: int, x: Tensor, w: Tensor) -> Tensor:
    for _ in range(steps):
        x = x.tanh()
    return x * w


def shared_weight(steps: int, x: Tensor, w: Tensor) -> Tensor:
    for _ in range(steps):
        x = (x * w).tanh()
    return x


def views(steps: int, x: Tensor, w: Tensor) -> Tensor:
    rows = x.repeat(steps, 1)
    return torch.stack([rows[i].sin() for i in range(steps)]).mean(0) * w


def opaque(steps: int, x: Tensor, w: Tensor) -> Tensor:
    for _ in range(steps):
        x = _NumpySin.apply(x).tanh().tanh().tanh().tanh()
    return x * w


# The program, its ops a step, and whether the sizes are symbolic.
_CASES: dict[str, tuple[Program, int, bool]] = {
    "A chain": (chain, 2, False),
    "One weight used at every step": (shared_weight, 6, False),
    "Views of one tensor": (views, 7, False),
    "A chain with every fifth op opaque": (opaque, 10, False),
    "A chain, `dynamic=True`": (chain, 2, True),
}


def _joint(fn: Callable[..., Tensor], x: Tensor, w: Tensor) -> tuple[Tensor, Any]:
    result = fn(x, w)
    return result, torch.autograd.grad(result, (x, w), torch.ones_like(result))


def _without_collector(call: timing.Call, count: int) -> float:
    """A full collection walks all of torch's objects, and only the larger graph would meet one."""
    gc.collect()
    gc.disable()
    try:
        return timing.cpu_time(call, count)
    finally:
        gc.enable()


def measure(program: Program, steps: int, dynamic: bool) -> list[str]:
    args, others = ([torch.rand(8, requires_grad=True) for _ in range(2)] for _ in range(2))
    fns = {
        size: functools.partial(program, count)
        for size, count in (("small", steps // _GROWTH), ("large", steps))
    }
    graphs: dict[str, Any] = {}

    def build(size: str) -> None:
        graphs[size] = opvet.backward_graph(fns[size], args, dynamic=dynamic)

    calls: dict[str, timing.Call] = {size: functools.partial(build, size) for size in fns}
    if program is not opaque:  # make_fx would freeze the kernel's results into constants.
        joint = functools.partial(_joint, fns["small"])
        peer = make_fx(lambda x, w: joint(x, w), tracing_mode="symbolic" if dynamic else "real")
        calls["peer"] = functools.partial(peer, *args)
    seconds = timing.interleaved(calls, turns=_TURNS.value, timer=_without_collector)

    result, gradients = _joint(fns["large"], *others)
    torch.testing.assert_close(graphs["large"](*others), ([result], gradients), rtol=0, atol=0)
    ops = {size: len(graph.forward) + len(graph.backward) for size, graph in graphs.items()}
    growth = (seconds["large"] / ops["large"]) / (seconds["small"] / ops["small"])
    against = f"{seconds['peer'] / seconds['small']:.1f}x" if "peer" in seconds else "-"
    return [f"{ops['large']:,}", f"{seconds['large']:.2f} s", f"{growth:.2f}x", against]


def main(_argv: list[str]) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| Program | Ops | Build | Growth of the time an op | Against `make_fx` |")
    print("|---|---:|---:|---:|---:|")
    for name, (program, ops, dynamic) in _CASES.items():
        cells = measure(program, -(-_OPS.value // ops), dynamic)
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    app.run(main)
