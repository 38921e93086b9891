"""What a check costs, in plain forward-and-backward passes of the same operator.

Time is CPU time on one thread, with that of the check's child processes. Each operator is first
checked with a planted fault, on the same arguments. The row `waits` needs the simulated GPU.
"""

import ctypes
import importlib
import re
import resource
import statistics
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from absl import app, flags
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

import opvet
from tools import simulated_gpu
from tools.benchmarks import timing

_ROWS = flags.DEFINE_list(
    "rows", ["small", "large", "gradient", "memory", "list"], "What to measure."
)
_PLANT = flags.DEFINE_bool("plant", True, "First find a planted fault.")

_PLANTED_FACTOR = 1.5


class Workload(NamedTuple):
    make: Callable[[float], Callable[..., Any]]  # Given a factor for one of its gradients.
    args: tuple[Tensor, ...]


def swiglu(factor: float) -> Callable[..., Any]:
    """As a fused kernel is: it checks its arguments, and computes in float32 at least."""

    class SwiGLU(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
            if (gate.shape, gate.dtype) != (up.shape, up.dtype):
                raise ValueError("gate and up must be alike")
            ctx.save_for_backward(gate, up)
            wide = torch.promote_types(gate.dtype, torch.float32)
            return (F.silu(gate.to(wide)) * up.to(wide)).to(gate.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx: Any, grad: Tensor) -> Any:
            wide = torch.promote_types(grad.dtype, torch.float32)
            gate, up, g = (tensor.to(wide) for tensor in (*ctx.saved_tensors, grad))
            sigmoid = gate.sigmoid()
            silu = gate * sigmoid
            of_gate = g * up * (silu * (1 - sigmoid) + sigmoid)
            return of_gate.to(grad.dtype), (g * silu * factor).to(grad.dtype)

    return SwiGLU.apply


def norm(factor: float) -> Callable[..., Any]:
    """Two of PyTorch's own kernels, whose pass is as cheap as one can be."""

    def silu_of_norm(x: Tensor) -> Tensor:
        return F.silu(F.layer_norm(_with_gradient_times(factor, x), x.shape[-1:]))

    return silu_of_norm


def foreach(factor: float) -> Callable[..., Any]:
    class TanhOfEach(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: Tensor) -> Any:
            results = [tensor.tanh() for tensor in tensors]
            ctx.save_for_backward(*results)
            return tuple(results)

        @staticmethod
        @once_differentiable
        def backward(ctx: Any, *grads: Tensor) -> Any:
            found = [g * (1 - y * y) for g, y in zip(grads, ctx.saved_tensors, strict=True)]
            found[len(found) // 2] *= factor
            return tuple(found)

    return lambda *tensors: TanhOfEach.apply(*tensors)


def _with_gradient_times(factor: float, x: Tensor) -> Tensor:
    return x if factor == 1 else x + (factor - 1) * (x - x.detach())


def _inputs(count: int, *shape: int, **options: Any) -> tuple[Tensor, ...]:
    options.setdefault("dtype", torch.bfloat16)
    return tuple(torch.randn(shape).to(**options).requires_grad_() for _ in range(count))


def _one_pass(workload: Workload) -> float:
    fn, args = workload.make(1), workload.args
    results = fn(*args)
    cotangents = tuple(map(torch.ones_like, [results] if torch.is_tensor(results) else results))
    calls = {"pass": lambda: torch.autograd.grad(fn(*args), args, cotangents)}
    return timing.interleaved(calls, turns=7)["pass"]


# Tracing a fault to its element takes hundreds of probes, and does not decide whether it is found.
@mock.patch.multiple("opvet._gradcheck.narrowing", _MOST_PROBES=0, _MAP_ROWS=1, _MAP_COLUMNS=1)
def _find_planted_fault(workload: Workload) -> None:
    fn = workload.make(_PLANTED_FACTOR)
    report = opvet.check(fn, workload.args, only=["gradient"], vary=False, raise_exception=False)
    if [finding.code for finding in report.findings] != ["gradient-mismatch"]:
        raise RuntimeError(f"expected one finding, of the planted fault:\n{report}")


def _check(workload: Workload, **options: Any) -> None:
    report = opvet.check(workload.make(1), workload.args, raise_exception=False, **options)
    statuses = {result.check: result.status for result in report.results}
    if report.findings or statuses["gradient"] != "passed":
        raise RuntimeError(f"expected a pass:\n{report}")


def _passes(workload: Workload, **options: Any) -> float:
    if _PLANT.value:
        _find_planted_fault(workload)
    before, start = _one_pass(workload), timing.cpu_seconds()
    _check(workload, **options)
    seconds = timing.cpu_seconds() - start
    one_pass = statistics.mean([before, _one_pass(workload)])
    print(f"  {seconds:.2f} s, and {1e6 * one_pass:,.0f} us a pass", flush=True)
    return seconds / one_pass


def _resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def memory() -> str:
    """What this process or a child holds at most, beyond what it held before."""
    workload = Workload(norm, _inputs(1, 2048, 2048))
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _resident_bytes("VmRSS")
    _check(workload)
    in_children = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    peak = max(_resident_bytes("VmHWM"), in_children) - before
    return f"peak memory at 4 million elements: {peak / workload.args[0].nbytes:.0f} inputs"


def waits() -> str:
    if not simulated_gpu.is_active():
        raise app.UsageError("run the row `waits` through `python -m tools.simulated_gpu -m`")
    workload = Workload(swiglu, _inputs(2, 32, 128, device="cuda"))
    if _PLANT.value:
        _find_planted_fault(workload)
    before = simulated_gpu.counts()
    _check(workload)
    spent = simulated_gpu.counts().since(before)
    return f"a small check: {spent.synchronizations:,} waits, {spent.launches:,} launches"


def _row(
    title: str, make: Any, *shape: int, dtype: torch.dtype = torch.bfloat16, **options: Any
) -> str:
    return (
        f"{title}: {_passes(Workload(make, _inputs(*shape, dtype=dtype)), **options):,.0f} passes"
    )


def growth() -> str:
    """Time is no worse than linear if these are no more than the rows `small` and `list`."""
    size = _row("two inputs of 320x128", swiglu, 2, 320, 128)
    return f"{size}\n{_row('1,000 small tensors', foreach, 1000, 4, 8, dtype=torch.float32)}"


_MEASUREMENTS: dict[str, Callable[[], str]] = {
    "memory": memory,  # First, since a child's peak cannot be reset.
    "small": partial(_row, "two inputs of 32x128", swiglu, 2, 32, 128),
    "large": partial(_row, "two inputs of 1024x1024", swiglu, 2, 1024, 1024),
    "gradient": partial(
        _row, "the gradient of 2048x2048 alone", norm, 1, 2048, 2048, only=["gradient"], vary=False
    ),
    "list": partial(_row, "100 small tensors", foreach, 100, 4, 8, dtype=torch.float32),
    "growth": growth,
    "waits": waits,
}


def main(argv: Sequence[str]) -> None:
    if argv[1:] or not set(_ROWS.value) <= set(_MEASUREMENTS):
        raise app.UsageError(f"--rows takes some of {', '.join(_MEASUREMENTS)}")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    importlib.import_module("torch._dynamo")  # Imports are not measured.
    _check(Workload(norm, _inputs(1, 4, 8, dtype=torch.float32)), vary=False)
    for name, measure in _MEASUREMENTS.items():
        if name in _ROWS.value:
            print(measure(), flush=True)


if __name__ == "__main__":
    app.run(main)
