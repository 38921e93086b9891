"""Recall, false alarms and cost of the gradient check, beside torch.autograd.gradcheck."""

import bisect
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from absl import app, flags
from torch import Tensor

import opvet
from tools.benchmarks import planted, timing
from tools.benchmarks.planted import Operator

_PARTS = flags.DEFINE_list("parts", ["recall", "peers", "soundness", "cost"], "What to measure.")
_SEEDS = flags.DEFINE_integer("seeds", 1000, "Seeds for the soundness part.")

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# A tuned gradcheck takes this step, and for each operator the tightest of these tolerances that the
# sound version passes, as a patient author would find it.
_STEPS = {torch.float32: 2.0**-9, torch.float16: 2.0**-5, torch.bfloat16: 2.0**-4}
_TOLERANCES = [1e-4 * 2**i for i in range(15)]
# gradcheck's default mode takes seconds a call, so it gets every fourth operator.
_SLOW_STRIDE = 4
_WORDING = "_run_slow_mode_and_get_error"

Judge = Callable[[Operator], bool]  # Whether it passes.


def status(operator: Operator, x: Tensor, seed: int = 0) -> str:
    options: dict[str, Any] = {"only": ["gradient"], "vary": False, "raise_exception": False}
    return opvet.check(operator, (x,), seed=seed, **options).results[-1].status


def gradcheck(operator: Operator, x: Tensor, **options: Any) -> bool:
    # On a failure, fast mode runs slow mode too, only to word its message.
    with mock.patch.object(sys.modules["torch.autograd.gradcheck"], _WORDING, return_value=""):
        return bool(torch.autograd.gradcheck(operator, (x,), raise_exception=False, **options))


def tuned(operator: Operator, x: Tensor, fast_mode: bool) -> Judge:
    def at(tolerance: float) -> Judge:
        options = {"eps": _STEPS[x.dtype], "atol": tolerance, "rtol": tolerance}
        return lambda fn: gradcheck(fn, x, fast_mode=fast_mode, **options)

    tightest = bisect.bisect_left(_TOLERANCES[:-1], True, key=lambda tol: at(tol)(operator))
    return at(_TOLERANCES[tightest])


def recall() -> None:
    _score("opvet", lambda _, x: lambda fn: status(fn, x) != "failed", list_misses=True)


def peers() -> None:
    _score("gradcheck, fast mode, tuned", partial(tuned, fast_mode=True))
    _score("gradcheck, default", lambda _, x: lambda fn: gradcheck(fn, x), _SLOW_STRIDE)
    _score("gradcheck, tuned", partial(tuned, fast_mode=False), _SLOW_STRIDE)


def _score(
    tool: str,
    judge: Callable[[Operator, Tensor], Judge],
    stride: int = 1,
    list_misses: bool = False,
) -> None:
    """A fault counts as found only if the same judge passes the sound operator."""
    for dtype in _DTYPES:
        x, found, alarms = planted.example(dtype, 0), 0, 0
        operators = list(planted.operators(dtype).items())[::stride]
        for name, operator in operators:
            passes = judge(operator, x)
            if not passes(operator):
                alarms += 1
                continue
            for kind, fault in planted.FAULTS.items():
                if not passes(planted.planted(operator, fault)):
                    found += 1
                elif list_misses:
                    print(f"  missed: {name}, {kind}")
        faults = len(operators) * len(planted.FAULTS)
        print(
            f"{tool}, {dtype}: found {found} of {faults} faults ({found / faults:.0%}), "
            f"rejected {alarms} of {len(operators)} sound operators",
            flush=True,
        )


def soundness() -> None:
    """Each seed draws another example and other probes. Half of them go to kinked operators."""
    operators = planted.operators(torch.bfloat16)
    names = list(operators)
    smooth, kinked = names[: names.index("relu")], names[names.index("relu") :]
    counts: Counter[str] = Counter()
    for seed in range(_SEEDS.value):
        pool = kinked if seed % 2 else smooth
        name = pool[seed // 2 % len(pool)]
        counts[found := status(operators[name], planted.example(torch.bfloat16, seed), seed)] += 1
        if found != "passed":
            print(f"  {found}: {name}, seed {seed}")
    print(f"{_SEEDS.value} seeds in bfloat16: {dict(counts)}")


def cost() -> None:
    print("dtype           elements  forwards  backwards  time in passes  memory in passes")
    for dtype in (torch.float32, torch.bfloat16):
        for side in (64, 2048):
            _cost_at(torch.randn(side, side).to(dtype).requires_grad_())
    x = planted.example(torch.float64, 0)
    assert status(planted.planted(_norm, planted.FAULTS["2% scale"]), x) == "failed"
    seconds = timing.interleaved(
        {"opvet": lambda: status(_norm, x), "gradcheck": lambda: gradcheck(_norm, x)}, turns=3
    )
    ratio = seconds["gradcheck"] / seconds["opvet"]
    print(f"64x64 float64: {1e3 * seconds['opvet']:.0f} ms, {ratio:.0f}x faster than gradcheck")


def _norm(x: Tensor) -> Tensor:
    return F.silu(F.layer_norm(x, x.shape[-1:]))


def _cost_at(x: Tensor) -> None:
    calls: Counter[str] = Counter()

    def counted(x: Tensor) -> Tensor:
        calls["forward"] += 1
        result = _norm(x)
        result.register_hook(lambda _: calls.update(["backward"]))
        return result

    def one_pass() -> None:
        y = _norm(x.detach().clone().requires_grad_().clone())
        y.backward(torch.ones_like(y))

    own_seconds = timing.interleaved({"pass": one_pass}, turns=3)["pass"]
    start = time.process_time()
    assert status(counted, x) == "passed"
    seconds = time.process_time() - start
    memory = _peak_bytes(lambda: status(_norm, x)) / _peak_bytes(one_pass)
    print(
        f"{x.dtype!s:15}{x.numel():9}{calls['forward']:10}{calls['backward']:11}"
        f"{seconds / own_seconds:16.0f}{memory:18.1f}",
        flush=True,
    )


def _peak_bytes(call: Callable[[], object]) -> int:
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    held = peak = 0
    for change in _allocations(profile):
        held += change
        peak = max(peak, held)
    return peak


def _allocations(profile: Any) -> Iterator[int]:
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))


def main(argv: Sequence[str]) -> None:
    parts = {"recall": recall, "peers": peers, "soundness": soundness, "cost": cost}
    if len(argv) > 1 or not set(_PARTS.value) <= set(parts):
        raise app.UsageError(f"--parts takes some of {', '.join(parts)}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # gradcheck's, about dtypes other than float64.
    status(torch.sin, torch.ones(2, requires_grad=True))  # Loads the extension.
    for name in _PARTS.value:
        parts[name]()


if __name__ == "__main__":
    app.run(main)
