import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import opvet
from opvet._replay.stash import Stash, Unfit

ROOM = 1 << 20


def copied(arguments, differentiable=True):
    return Stash(arguments, ROOM).arguments(differentiable)


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    strides = [draw(st.integers(0, 30)) for _ in shape]
    dtype = draw(st.sampled_from([torch.uint8, torch.int16, torch.int64]))
    return dtype, shape, strides, draw(st.integers(0, 200))


@given(st.lists(views(), min_size=1, max_size=4))
def test_views_of_one_buffer_keep_their_values_layout_and_overlap(layouts):
    buffer = torch.randint(256, (4096,), dtype=torch.uint8)
    originals = [buffer.view(dtype).as_strided(*layout) for dtype, *layout in layouts]
    stash = Stash(originals, ROOM)
    copies = stash.arguments(True)
    assert stash.bytes <= buffer.nbytes and not opvet.overlaps(copies, buffer)
    for tensors in (originals, copies):
        whole = [slice(0, 1) if stride == 0 else slice(None) for stride in tensors[0].stride()]
        tensors[0][tuple(whole)].fill_(7)
    for original, copy in zip(originals, copies, strict=True):
        assert torch.equal(original, copy) and original.stride() == copy.stride()
        assert not copy.numel() or copy.data_ptr() % 64 == original.data_ptr() % 64


def test_a_batch_costs_its_own_bytes_and_not_the_data_sets():
    data = torch.zeros(1000, 1024)
    assert Stash([data[10:12], data[900]], ROOM).bytes == 3 * 4096
    with pytest.raises(Unfit, match=r"take 3\.906 MiB, and 1 MiB of the budget"):
        Stash(data, ROOM)


def test_roles_and_containers_survive():
    class Tagged(torch.Tensor):
        pass

    box = dataclasses.make_dataclass("Box", ["item"])
    weight, module = nn.Parameter(torch.ones(2)), nn.ReLU()
    weight.shard = 3
    z = torch.tensor([1 + 2j], requires_grad=True)
    given = {"w": [weight, weight], "z": box(z.conj()), "t": torch.ones(1).as_subclass(Tagged)}
    got = copied({**given, "m": module, "neg": z.detach().conj().imag})
    first, second = got["w"]
    assert first is second and first is not weight and got["m"] is module
    assert (type(first), first.shard, type(got["t"])) == (nn.Parameter, 3, Tagged)
    assert got["z"].item.is_conj() and got["z"].item.requires_grad and got["z"].item == 1 - 2j
    assert got["neg"].is_neg() and got["neg"] == -2
    assert not copied(weight, differentiable=False).requires_grad


def test_later_writes_do_not_reach_the_copy():
    dense, sparse = torch.ones(3), torch.ones(3).to_sparse()
    stash = Stash([dense, sparse], ROOM)
    dense.zero_(), sparse.values().zero_()
    assert [t.to_dense().tolist() for t in stash.arguments(True)] == [[1, 1, 1]] * 2


def test_the_programs_modes_notice_nothing():
    with torch.inference_mode():
        x = torch.ones(3)
        with opvet.SchemaCheckMode() as mode, FlopCounterMode(display=False):
            stash = Stash(x, ROOM)
    assert mode.ops == [] and not stash.arguments(True).is_inference()


def test_tensors_without_values_are_refused():
    freed = torch.ones(3)
    freed.untyped_storage().resize_(0)
    fake = FakeTensorMode().from_tensor(torch.ones(3))
    for tensor, why in ((freed, "freed"), (fake, "FakeTensor"), (torch.ones(3).to("meta"), "meta")):
        with pytest.raises(Unfit, match=why):
            Stash(tensor, ROOM)
    with pytest.raises(Unfit, match=r"torch\.func"):
        torch.func.vmap(lambda row: Stash(row, ROOM))(torch.ones(2, 2))
