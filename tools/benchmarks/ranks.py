"""Checks functions that span ranks: `python -m tools.benchmarks.ranks gather|torch|megatron`.

`gather` times a default check of a sound all-gather on two ranks, start included, for each seed.
The other two check torch.distributed.nn.functional and megatron-core, which must be installed.
"""

import argparse
import functools
import importlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import Tensor
from torch.distributed.tensor import Partial, Replicate, Shard

import opvet
from tools.benchmarks.timing import cpu_seconds

ROWS, COLUMNS, WHOLE, TERMS = Shard(0), Shard(1), Replicate(), Partial()


class Subject(NamedTuple):
    name: str
    fn: Callable[..., Any]
    placements: dict[str, Any]
    args: tuple[Any, ...]
    options: dict[str, Any]


def _subject(
    name: str, fn: Any, before: Any, after: Any, cotangent: Any = None, **options: Any
) -> Subject:
    placements = {"in_placements": (before,), "out_placements": (after,)}
    placements["out_grad_placements"] = (cotangent,)
    return Subject(name, fn, placements, (torch.randn(12, 8, requires_grad=True),), options)


class AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        whole = x.new_empty(len(x) * dist.get_world_size(), *x.shape[1:])
        dist.all_gather_into_tensor(whole, x.contiguous())
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        share = grad.new_empty(len(grad) // dist.get_world_size(), *grad.shape[1:])
        dist.reduce_scatter_tensor(share, grad.contiguous())
        return share


def of_torch() -> Iterator[Subject]:
    f: Any = differentiable

    def chunks(x: Tensor) -> list[Tensor]:
        return [part.contiguous() for part in x.unflatten(0, (dist.get_world_size(), -1))]

    def all_gather(x: Tensor) -> Tensor:
        return torch.cat(f.all_gather(x))

    def broadcast(x: Tensor) -> Any:
        return f.broadcast(x.contiguous(), 0)

    def reduce(x: Tensor) -> Any:
        return f.reduce(x.contiguous(), 0) * (dist.get_rank() == 0)

    def gather(x: Tensor) -> Tensor:
        return torch.cat(f.gather(x, 0))

    def scatter(x: Tensor) -> Any:
        return f.scatter(chunks(x), 0)

    def reduce_scatter(x: Tensor) -> Any:
        return f.reduce_scatter(torch.empty_like(chunks(x)[0]), chunks(x))

    def all_to_all(x: Tensor) -> Tensor:
        return torch.cat(f.all_to_all(list(map(torch.empty_like, chunks(x))), chunks(x)))

    def all_to_all_single(x: Tensor) -> Any:
        return f.all_to_all_single(x.new_empty(x.shape), x.contiguous())

    # Some of them have another answer at each world size, so one rank is no reference.
    alone: dict[str, Any] = {"ignore": ["reference"]}
    yield _subject("all_reduce", f.all_reduce, ROWS, WHOLE, TERMS)
    yield _subject("all_gather", all_gather, ROWS, WHOLE, TERMS)
    yield _subject("broadcast", broadcast, ROWS, WHOLE, TERMS)
    yield _subject("reduce", reduce, TERMS, TERMS)
    yield _subject("gather", gather, ROWS, TERMS)
    yield _subject("scatter", scatter, ROWS, ROWS)
    yield _subject("reduce_scatter", reduce_scatter, TERMS, ROWS)
    yield _subject("all_to_all", all_to_all, ROWS, ROWS, **alone)
    yield _subject("all_to_all_single", all_to_all_single, ROWS, ROWS, **alone)


def of_megatron() -> Iterator[Subject]:
    state, mappings, entropy = (
        importlib.import_module(f"megatron.core.{name}")
        for name in ("parallel_state", "tensor_parallel.mappings", "tensor_parallel.cross_entropy")
    )

    def in_a_rank(fn: Any) -> Any:
        """It allocates on the current GPU, which here is the CPU."""

        @functools.wraps(fn)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not state.model_parallel_is_initialized():
                mock.patch("torch.cuda.current_device", lambda: "cpu").start()
                state.initialize_model_parallel(dist.get_world_size())
            return fn(*args, **kwargs)

        return call

    for name, *placements in (
        ("copy_to_tensor_model_parallel_region", WHOLE, WHOLE, TERMS),
        ("reduce_from_tensor_model_parallel_region", TERMS, WHOLE, None),
        ("scatter_to_tensor_model_parallel_region", WHOLE, COLUMNS, None),
        ("gather_from_tensor_model_parallel_region", COLUMNS, WHOLE, None),
        ("scatter_to_sequence_parallel_region", WHOLE, ROWS, None),
        ("gather_from_sequence_parallel_region", ROWS, WHOLE, TERMS),
        ("reduce_scatter_to_sequence_parallel_region", TERMS, ROWS, None),
        ("all_gather_last_dim_from_tensor_parallel_region", COLUMNS, WHOLE, TERMS),
        ("reduce_scatter_last_dim_to_tensor_parallel_region", TERMS, COLUMNS, None),
        ("all_to_all_sp2hp", ROWS, COLUMNS, None),
        ("all_to_all_hp2sp", COLUMNS, ROWS, None),
    ):
        yield _subject(name, in_a_rank(getattr(mappings, name)), *placements)

    def reference(logits: Tensor, target: Tensor, label_smoothing: float = 0.0) -> Tensor:
        return torch.nn.functional.cross_entropy(logits.movedim(-1, 1), target, reduction="none")

    loss = in_a_rank(entropy.vocab_parallel_cross_entropy)
    placed = {"in_placements": (Shard(2), WHOLE), "out_placements": (WHOLE,)}
    args = (torch.randn(5, 2, 12, requires_grad=True), torch.randint(12, (5, 2)))
    yield Subject("vocab_parallel_cross_entropy", loss, placed, args, {})
    # It works in its logits. With that waived, the other checks have their turn.
    waived = {"ignore": ["undeclared-mutation", "saved-tensor-mutation"]}
    options = waived | {"reference": reference, "fixed": ["label_smoothing"]}
    yield Subject("vocab_parallel_cross_entropy, waived", loss, placed, args, options)
    yield Subject("vocab_parallel_cross_entropy, smoothed", loss, placed, (*args, 0.1), waived)


def _checked(subject: Subject, seed: int, max_cases: int | None) -> opvet.Report:
    start, before = time.monotonic(), cpu_seconds()
    with opvet.sharded(subject.fn, 2, **subject.placements) as op:
        options = {"seed": seed, "max_cases": max_cases, **subject.options}
        report = opvet.check(op, subject.args, raise_exception=False, **options)
    seconds, cpu = time.monotonic() - start, cpu_seconds() - before
    tried = sum(attempt.status == "tried" for attempt in report.variations)
    print(
        f"{subject.name}, seed {seed}: {len(report.findings)} findings, {tried} variations, "
        f"{seconds:.1f} s, {cpu:.1f} s of CPU in all processes",
        *report.findings,
        sep="\n",
        flush=True,
    )
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["gather", "torch", "megatron"])
    parser.add_argument("names", nargs="*", help="only these subjects")
    parser.add_argument("--seeds", type=int, default=100, help="for gather (default: 100)")
    parser.add_argument("--max-cases", type=int)
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.what != "gather":
        for subject in of_torch() if options.what == "torch" else of_megatron():
            if not options.names or subject.name in options.names:
                _checked(subject, 0, options.max_cases)
        return
    alarms = 0
    for seed in range(options.seeds):
        subject = _subject("all-gather", AllGather, ROWS, WHOLE, TERMS)
        report = _checked(subject, seed, options.max_cases)
        passed = {result.check for result in report.results if result.status == "passed"}
        assert passed >= {"ranks", "memory", "gradient", "reference"} or report.findings
        alarms += bool(report.findings)
    print(f"{alarms} of {options.seeds} seeds raised an alarm")


if __name__ == "__main__":
    main()
