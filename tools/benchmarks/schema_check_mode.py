"""opvet.SchemaCheckMode against torch's. See docs/benchmarks.md."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses import schema_check_mode
from torch.utils._python_dispatch import TorchDispatchMode

import opvet
from tools.benchmarks import timing

# Calls in one entry of a mode, so that entering it hardly counts.
_REPEATS = 50


class PassThrough(TorchDispatchMode):
    """The least that a Python dispatch mode costs."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs)


MODES: dict[str, Callable[[], Any]] = {
    "no mode": contextlib.nullcontext,
    "empty mode": PassThrough,
    "opvet": opvet.SchemaCheckMode,
    "torch": schema_check_mode.SchemaCheckMode,
}


def prove_that_both_check() -> None:
    library = torch.library.Library("opvet_benchmark", "DEF")
    library.define("writes(Tensor x) -> Tensor")
    library.impl("writes", lambda x: x.add_(1) + 1, "CPU")
    for name in ("opvet", "torch"):
        try:
            with MODES[name]():
                torch.ops.opvet_benchmark.writes(torch.zeros(8, 8))
        except RuntimeError as error:
            if "was mutated" in str(error):
                continue
        raise SystemExit(f"{name}'s mode let an undeclared write pass")


def under(name: str, work: timing.Call) -> timing.Call:
    def call() -> None:
        with MODES[name]() as mode:
            for _ in range(_REPEATS):
                work()
        if name in ("opvet", "torch") and len(mode.ops) != _REPEATS:
            raise SystemExit(f"{name}'s mode saw {len(mode.ops)} of {_REPEATS} calls")

    return call


def main() -> None:
    torch.set_num_threads(1)
    prove_that_both_check()
    x, y, large = torch.randn(8, 8), torch.randn(8, 8), torch.randn(2, 512, 512).unbind()
    cases: dict[str, timing.Call] = {
        "8x8 add": lambda: x + y,
        "8x8 add_": lambda: x.add_(y),
        "8x8 t": x.t,
        "512x512 add": lambda: large[0] + large[1],
    }
    print(f"{'microseconds':12}", *(f"{name:>11}" for name in MODES), "  torch / opvet")
    for case, work in cases.items():
        seconds = timing.interleaved({name: under(name, work) for name in MODES}, turns=11)
        cells = (f"{seconds[name] / _REPEATS * 1e6:11.1f}" for name in MODES)
        print(f"{case:12}", *cells, f"{seconds['torch'] / seconds['opvet']:14.1f}x")


if __name__ == "__main__":
    main()
