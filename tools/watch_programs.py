"""The proofs about opvet.watch that take too long for the tests.

    python -m tools.watch_programs [gpt2] [inductor] [memory] [--device cuda]

gpt2 needs the package transformers, and downloads nothing.
"""

import functools
import importlib
import resource
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from absl import app, flags
from torch import Tensor, nn

import opvet

_DEVICE = flags.DEFINE_enum("device", "cpu", ["cpu", "cuda"], "Where the tensors are.")
_MILLION = 1_000_000


@torch.library.custom_op("opvet_programs::scale", mutates_args=())
def _scale(x: Tensor, write: bool = False) -> Tensor:
    if write:
        x.data.neg_()
    return x * 2


_scale.register_fake(lambda x, write=False: torch.empty_like(x))
_scale.register_autograd(lambda ctx, grad: (grad * 2, None))


class _Negate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.neg_().clone()


def _train(model: nn.Module, loss_of: Callable[[], Tensor]) -> list[float]:
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses = []
    for _ in range(3):
        optimiser.zero_grad()
        (loss := loss_of()).backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def _compare(name: str, program: Callable[[], object]) -> None:
    """The watched run comes first, so that it also sees whatever happens only once."""
    with opvet.watch("all") as watch:
        watched = program()
    if watch.report.findings or watched != program():
        raise SystemExit(f"{name}: a finding, or another result than unwatched\n{watch.report}")
    seen = "; ".join(f"{result.subject}: {result.detail}" for result in watch.report.results)
    print(f"{name}: no finding, the same bits. {seen}", flush=True)


def _gpt2() -> None:
    transformers = importlib.import_module("transformers")

    def program(reentrant: bool | None) -> object:
        torch.manual_seed(0)
        config = transformers.GPT2Config(n_layer=4, n_embd=128, n_head=4, n_positions=64)
        model = transformers.GPT2LMHeadModel(config).to(_DEVICE.value).train()
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        tokens = torch.randint(config.vocab_size, (2, 32), device=_DEVICE.value)
        losses = _train(model, lambda: model(tokens, labels=tokens).loss)
        text = model.eval().generate(
            tokens[:1, :8], max_new_tokens=4, do_sample=True, pad_token_id=0
        )
        return losses, text.tolist()

    for name, reentrant in (("", None), (", checkpointed", False), (", reentrant", True)):
        _compare(f"GPT-2{name}", functools.partial(program, reentrant))


def _inductor() -> None:
    @torch.compile(fullgraph=True)
    def loss_of(model: nn.Module, x: Tensor, write: bool) -> Tensor:
        return _scale(model(x), write).square().mean()  # type: ignore[no-any-return]

    def program(write: bool = False) -> object:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU()).to(_DEVICE.value)
        return _train(model, lambda: loss_of(model, torch.randn(4, 8, device=_DEVICE.value), write))

    _compare("Inductor", program)
    with opvet.watch(raise_exception=False) as watch, torch.no_grad():
        loss_of(nn.Identity(), torch.ones(4, device=_DEVICE.value), True)
    if [finding.subject for finding in watch.report.findings] != ["opvet_programs::scale"]:
        raise SystemExit(f"Inductor: a planted fault went unseen\n{watch.report}")
    print(f"Inductor: a planted fault is found at {watch.report.findings[0].location}")


def _memory() -> None:
    """Of each 100 calls, one is of a faulty operator and one of a faulty Function."""
    x = torch.ones(8, 8, device=_DEVICE.value)
    resident = []
    with opvet.watch("all", raise_exception=False) as watch:
        for millions in (1, 9):
            for _ in range(millions * _MILLION // 100):
                _scale(x, True)
                _Negate.apply(x)  # With its two operators.
                for _ in range(96):
                    torch.add(x, x)
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            resident.append(pages * resource.getpagesize() // 1024)
    print(watch.report.results, [dict(f.notes)["calls"] for f in watch.report.findings], sep="\n")
    print(f"resident KiB: {resident[0]:,} after 1 million calls, {resident[1]:,} after 10 million")
    # Nine bytes for each call of the Function would come to this.
    if resident[1] - resident[0] > 800 or len(watch.report.findings) != 2:
        raise SystemExit("memory grows, or the planted faults went unseen")


_PROOFS = {"gpt2": _gpt2, "inductor": _inductor, "memory": _memory}


def main(argv: Sequence[str]) -> None:
    if unknown := set(argv[1:]) - set(_PROOFS):
        raise app.UsageError(f"unknown: {', '.join(unknown)}. Known: {', '.join(_PROOFS)}.")
    torch.set_num_threads(1)
    for name in argv[1:] or _PROOFS:
        _PROOFS[name]()


if __name__ == "__main__":
    app.run(main)
