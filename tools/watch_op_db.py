"""Runs every op_db operator under opvet.watch("all"), in every dtype, forward and backward.

    python -m tools.watch_op_db [--device cuda] [--only NAME] [--start NAME] [--samples N]

It fails on any finding, and if a result differs by a bit from the unwatched one.
"""

import contextlib
import itertools
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from absl import app, flags
from torch import Tensor

import opvet
from opvet import _native, _torch_private
from opvet._hooks import functions, tree

_DEVICE = flags.DEFINE_enum("device", "cpu", ["cpu", "cuda"], "Where the tensors are.")
_ONLY = flags.DEFINE_string("only", "", "Runs the operators whose name contains this.")
_START = flags.DEFINE_string("start", None, "Leaves out the operators before this one.")
_SAMPLES = flags.DEFINE_integer("samples", None, "The most for each dtype.", lower_bound=1)


def _samples(op: Any, dtype: torch.dtype) -> Iterator[Any]:
    inexact = dtype.is_floating_point or dtype.is_complex
    grad = inexact and op.supports_autograd and dtype in op.supported_backward_dtypes(_DEVICE.value)
    samples = op.sample_inputs(_DEVICE.value, dtype, requires_grad=grad)
    return itertools.islice(samples, _SAMPLES.value)


def _run(op: Any, sample: Any) -> list[Tensor]:
    """The results and the gradients."""
    torch.default_generator.manual_seed(0)
    if _DEVICE.value == "cuda":
        torch.cuda.manual_seed(0)
    given = (sample.input, sample.args, sample.kwargs)
    results = list(tree.tensors_in(op(sample.input, *sample.args, **sample.kwargs), "").values())
    leaves = [tensor for tensor in tree.tensors_in(given, "").values() if tensor.requires_grad]
    roots = [result for result in results if result.requires_grad]
    if leaves and roots:
        with contextlib.suppress(RuntimeError):  # Some samples have no derivative.
            ones = [root.detach().clone() for root in roots]
            gradients = torch.autograd.grad(roots, leaves, ones, allow_unused=True)
            results += [gradient for gradient in gradients if gradient is not None]
    return results


def _same(left: list[Tensor], right: list[Tensor]) -> bool:
    def plain(tensor: Tensor) -> Tensor:
        return tensor.detach().to_dense().clone()  # Without lazy signs or zeros.

    first_difference = _native.load().first_difference
    return len(left) == len(right) and all(
        a.shape == b.shape and (a.is_meta or first_difference(plain(a), plain(b)) is None)
        for a, b in zip(left, right, strict=True)
    )


def _problems(op: Any, totals: Counter[str]) -> Iterator[str]:
    for dtype in sorted(op.supported_dtypes(_DEVICE.value), key=str):
        totals["pairs of operator and dtype"] += 1
        runs = []
        for sample in _samples(op, dtype):
            try:
                runs.append((sample, _run(op, sample)))
            except Exception:
                totals["samples that raise unwatched"] += 1
        with opvet.watch("all", raise_exception=False) as watch:
            watched = [_run(op, sample) for sample, _ in runs]
        totals["samples"] += len(runs)
        for result in watch.report.results:
            totals["calls checked"] += int(result.detail.split()[0].replace(",", ""))
            if "opvet failed" in result.detail:
                yield f"{dtype}: {result.detail}"
        yield from (f"{dtype}: {f.subject}: {f.message}" for f in watch.report.findings)
        # Such an operator returns uninitialised memory.
        if op.has_nondeterministic_output or "empty" in op.name:
            continue
        for (sample, expected), results in zip(runs, watched, strict=True):
            if _same(expected, results):
                totals["samples with the same bits"] += 1
            elif all(_same(expected, _run(op, sample)) for _ in range(3)):
                yield f"{dtype}: the watch changes a result"
            else:
                totals["samples that differ between unwatched runs"] += 1


def main(argv: Sequence[str]) -> int:
    if len(argv) > 1:
        raise app.UsageError(f"unexpected argument: {argv[1]}")
    rest = itertools.dropwhile(
        lambda op: _START.value not in (None, op.full_name), _torch_private.OP_DB
    )
    ops = [op for op in rest if _ONLY.value in op.full_name]
    if not ops:
        raise app.UsageError("--only and --start leave no operator")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    totals = Counter({"operators": len(ops), "problems": 0})
    with functions.installed():  # Or each of the many watches would patch all Functions anew.
        for op in ops:
            print(op.full_name, file=sys.stderr, flush=True)
            for problem in dict.fromkeys(_problems(op, totals)):
                totals["problems"] += 1
                print(f"{op.full_name}, {problem}", flush=True)
    print(*(f"{count:,} {what}" for what, count in totals.items()), sep="\n")
    return int(totals["problems"] > 0)


if __name__ == "__main__":
    app.run(main)
