"""What a fingerprint promises on a GPU: no waiting, the current stream, and graph capture."""

import pytest
import torch

from opvet import _native

# About 50 ms of GPU clock cycles, far longer than it takes to queue the work behind it.
BUSY_CYCLES = 100_000_000

# Of one block, and of many, which clear their sums first.
pytestmark = pytest.mark.parametrize("size", [100, 1 << 20])


@pytest.fixture(params=["native", "aten"])
def fingerprint(request, opvet_device, size):
    if opvet_device.type != "cuda":
        pytest.skip("needs a GPU")

    def fingerprint(tensor):
        return _native.load().fingerprint(tensor, aten=request.param == "aten")

    with torch.cuda.device(opvet_device):
        # CUDA loads a kernel at its first launch, and may wait for the device to do so.
        warm = fingerprint(torch.zeros(size, device="cuda").add_(1))
        warm.count_if_different(warm, new_count())
        yield fingerprint


def new_count():
    return torch.zeros(1, dtype=torch.int32, device="cuda")


def test_runs_on_the_current_stream_without_waiting(fingerprint, size):
    x, count, side = torch.zeros(size, device="cuda"), new_count(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        fingerprint(x)  # Fills the allocator's pool for this stream.
        torch.cuda._sleep(BUSY_CYCLES)
        before = fingerprint(x)
        x.add_(1)
        after = fingerprint(x)
        before.count_if_different(after, count)
        assert not side.query()
        assert not after.on_host
        assert count.item() == 1


def test_is_read_correctly_from_another_stream(fingerprint, size):
    x, count, side = torch.zeros(size, device="cuda"), new_count(), torch.cuda.Stream()
    ones = fingerprint(torch.ones_like(x))
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(BUSY_CYCLES)
        late = fingerprint(x.add_(1))
    late.count_if_different(ones, count)
    assert count.item() == 0
    assert late == ones


def test_can_be_captured_and_replayed(fingerprint, size):
    x, step = torch.zeros(size, device="cuda"), torch.zeros(size, device="cuda")
    count, graph = new_count(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        before = fingerprint(x)
        x.add_(step)
        before.count_if_different(fingerprint(x), count)
    for _ in range(2):
        graph.replay()
        assert count.item() == 0
    step[-1] = 1
    graph.replay()
    assert count.item() == 1


def test_is_not_compared_across_devices(fingerprint, size):
    x = torch.zeros(size, device="cuda")
    with pytest.raises(ValueError, match="different devices"):
        _native.load().first_difference(x, x.cpu())
    with pytest.raises(ValueError, match="count's device"):
        fingerprint(x).count_if_different(fingerprint(x), new_count().cpu())
