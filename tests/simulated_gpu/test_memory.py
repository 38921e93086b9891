"""The caching allocator."""

import copy
import gc
import io
import pickle

import pytest
import torch

from tests.simulated_gpu.helpers import filled, launch, needs_simulator, value_of

pytestmark = needs_simulator


@pytest.fixture
def stream():
    """Makes a stream current that has no cached block."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    with torch.cuda.stream(stream := torch.cuda.Stream(priority=-1)):
        yield stream
    torch.cuda.synchronize()


def block(size=512):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def test_an_overrun_reaches_the_next_tensor(stream):
    first, second = filled(0, size=100), filled(0, size=100)
    assert second.data_ptr() - first.data_ptr() == 512
    launch("twice", filled(1, size=129), first)
    assert second[:2].tolist() == [2, 0]


def test_a_freed_block_comes_back_uncleared_and_only_to_its_stream(stream):
    address = filled(7).data_ptr()
    with torch.cuda.stream(torch.cuda.default_stream()):
        assert block().data_ptr() != address
    again = torch.empty(4, device="cuda")
    assert (again.data_ptr(), value_of(again)) == (address, 7)


def test_freed_neighbours_merge(stream):
    blocks = [block() for _ in range(4)]
    address = blocks[0].data_ptr()
    blocks[0] = blocks[2] = None
    assert block(1024).data_ptr() == address + 4 * 512
    blocks[1] = None
    assert block(3 * 512).data_ptr() == address


@pytest.mark.parametrize("recorded", [False, True])
def test_record_stream_keeps_a_block_until_the_other_stream_is_done(stream, recorded):
    out, x, side = filled(0), filled(1), torch.cuda.Stream()
    address = x.data_ptr()
    with torch.cuda.stream(side):
        out.copy_(x)
    if recorded:
        x.record_stream(side)
    del x
    torch.full_like(out, 9)
    stream.synchronize()
    side.synchronize()
    assert value_of(out) == (1 if recorded else 9)
    assert block().data_ptr() == address


def test_statistics(stream):
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    on_the_other = torch.cuda.memory_allocated(1)
    torch.cuda.reset_peak_memory_stats()
    blocks = [block(1), block(513), block(2 << 20)]
    assert torch.cuda.memory_allocated() - allocated == 512 + 1024 + (2 << 20)
    assert torch.cuda.memory_reserved() - reserved == (2 + 20) << 20
    assert torch.cuda.memory_allocated(1) == on_the_other
    peak = torch.cuda.memory_allocated()
    blocks.clear()
    torch.cuda.empty_cache()
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (allocated, reserved)
    assert torch.cuda.max_memory_allocated() == peak
    assert torch.cuda.mem_get_info() == ((16 << 30) - reserved, 16 << 30)


def test_a_full_device_raises_and_goes_on(stream):
    most = block(10 << 30)
    with pytest.raises(torch.OutOfMemoryError):
        block(10 << 30)
    del most
    assert block(11 << 30).numel() == 11 << 30
    torch.cuda.empty_cache()


def test_a_storage_is_made_and_resized_on_its_device():
    storage = torch.UntypedStorage(16, device="cuda:1")
    x = torch.empty(0, device="cuda:1").set_(storage).fill_(3)
    storage.resize_(4096)
    assert (x.untyped_storage().device, storage.nbytes(), value_of(x)) == (x.device, 4096, 3)


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, saved_and_loaded, lambda x: pickle.loads(pickle.dumps(x)), torch._lazy_clone],
)
def test_a_tensor_is_copied_with_its_device(duplicate):
    x = filled(3, device="cuda:1")
    other = duplicate(x).add_(1)
    assert (other.device, value_of(other), value_of(x)) == (x.device, 4, 3)
