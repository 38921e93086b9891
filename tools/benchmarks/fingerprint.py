"""The speed of the fingerprint against torch.sum, and of first_difference against torch.equal."""

import functools
from collections.abc import Callable, Sequence

import torch
from absl import app, flags

from opvet import _native
from tools.benchmarks import timing

_DEVICE = flags.DEFINE_enum("device", "cpu", ["cpu", "cuda"], "Where the tensors are.")

View = Callable[[torch.Tensor], torch.Tensor]

# A name, the rows and columns of a float32 tensor, and the view of it that is read.
_CASES: list[tuple[str, tuple[int, int], View]] = [
    ("8x8", (8, 8), lambda x: x),
    ("32 KiB", (8, 1024), lambda x: x),
    ("512 KiB", (128, 1024), lambda x: x),
    ("8 MiB", (2048, 1024), lambda x: x),
    ("512 MiB", (131072, 1024), lambda x: x),
    ("8 MiB, misaligned", (2048, 1024), lambda x: x.flatten()[1:]),
    ("8 MiB, x.T", (2048, 1024), lambda x: x.T),
    ("8 MiB, x[:, :500]", (2048, 1024), lambda x: x[:, :500]),
    ("8 MiB, x[:, :64]", (2048, 1024), lambda x: x[:, :64]),
    ("8 MiB, x[:, ::2]", (2048, 1024), lambda x: x[:, ::2]),
    ("8 MiB, x[:, :3] of 4", (524288, 4), lambda x: x[:, :3]),
]


def _cuda_time(call: timing.Call, count: int) -> float:
    start, end = (torch.Event(device="cuda", enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _check_that_the_last_element_is_read(x: torch.Tensor, copy: torch.Tensor) -> None:
    native, last = _native.load(), (-1,) * x.dim()
    before = native.fingerprint(x)
    x[last] *= -1
    if native.fingerprint(x) == before or native.first_difference(x, copy) != x.numel() - 1:
        raise RuntimeError("a changed element went unseen")
    x[last] *= -1


def _measure(name: str, x: torch.Tensor, copy: torch.Tensor) -> str:
    native = _native.load()
    _check_that_the_last_element_is_read(x, copy)
    timer = _cuda_time if x.is_cuda else timing.cpu_time
    seconds = timing.interleaved(
        {
            "fingerprint": functools.partial(native.fingerprint, x),
            "sum": functools.partial(torch.sum, x),
        },
        timer=timer,
    )
    # Timed apart, so that `copy` does not push `x` out of the cache between the turns above.
    seconds |= timing.interleaved(
        {
            "difference": functools.partial(native.first_difference, x, copy),
            "equal": functools.partial(torch.equal, x, copy),
        },
        timer=timer,
    )
    return (
        f"{name:22}{seconds['fingerprint'] * 1e6:12.2f}"
        f"{x.nbytes / seconds['fingerprint'] / 1e9:8.1f}{x.nbytes / seconds['sum'] / 1e9:10.1f}"
        f"{seconds['sum'] / seconds['fingerprint']:8.2f}x"
        f"{seconds['equal'] / seconds['difference']:21.2f}x"
    )


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"unexpected argument: {argv[1]}")
    if _DEVICE.value == "cuda" and not torch.cuda.is_available():
        raise app.UsageError(f"torch {torch.__version__} sees no GPU")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    on_cpu = _DEVICE.value == "cpu"
    where = _native.load().instruction_set() if on_cpu else torch.cuda.get_device_name()
    print(f"torch {torch.__version__}, float32, {where}")
    print(f"{'':22}{'us a call':>12}{'GB/s':>8}{'sum GB/s':>10}{'vs sum':>9}  difference vs equal")
    for name, shape, view in _CASES:
        whole = torch.rand(shape, device=_DEVICE.value)
        print(_measure(name, view(whole), view(whole.clone())), flush=True)


if __name__ == "__main__":
    app.run(main)
