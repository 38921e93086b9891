"""The index of the first element that differs, by the native kernels and through ATen operators."""

import functools
import math
import random

import pytest
import torch

from opvet import _native

DTYPES = [torch.int8, torch.float16, torch.float32, torch.int64, torch.complex128]


@pytest.fixture(params=["native", "aten"])
def first_difference(request):
    return functools.partial(_native.load().first_difference, aten=request.param == "aten")


def zeros_in_random_layout(rng, shape, dtype, device):
    """Permuted, padded, stepped and offset. The gaps hold a value of their own."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else range(len(shape))
    strides, span = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = span + rng.choice([0, 0, 0, 1, 4])
        span = strides[dim] * shape[dim]
    offset = rng.choice([0, 0, 1, 2])
    memory = torch.full((span + offset,), rng.randrange(1, 100), dtype=dtype, device=device)
    return memory.as_strided(shape, strides, offset).zero_()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gives_the_row_major_index_under_any_strides(first_difference, dtype, opvet_device):
    rng = random.Random(0)
    for _ in range(100):
        shape = [rng.choice([1, 2, 3, 8, 20]) for _ in range(rng.randrange(4))]
        a, b = (zeros_in_random_layout(rng, shape, dtype, opvet_device) for _ in range(2))
        assert first_difference(a, b) is None
        changed = [rng.randrange(math.prod(shape)) for _ in range(3)]
        b.put_(torch.tensor(changed, device=opvet_device), b.new_ones(3))
        assert first_difference(a, b) == first_difference(b, a) == min(changed)


def test_compares_bytes_and_not_values(first_difference, opvet_device):
    a = torch.tensor([math.nan, 1.0, math.nan, 0.0], device=opvet_device)
    b = a.clone()
    assert first_difference(a, b.view(torch.int32)) is None
    b[3] = -0.0
    assert first_difference(a, b) == 3
    b.view(torch.int32)[2] += 1
    assert first_difference(a, b) == 2


def test_reads_a_lazily_conjugated_view_raw(first_difference, opvet_device):
    x = torch.tensor([1j, 2j], device=opvet_device)
    assert first_difference(x, x.conj()) is None
    assert first_difference(x.conj(), x.conj().resolve_conj()) == 0


def test_counts_expanded_elements_without_visiting_them(first_difference, opvet_device):
    a = torch.zeros(3, 1, device=opvet_device)
    b = a.clone()
    b[2] = 1
    assert first_difference(a.expand(3, 1 << 40), b.expand(3, 1 << 40)) == 2 << 40
    assert first_difference(a.expand(3, 4), b.expand(3, 4).contiguous()) == 8


@pytest.mark.parametrize("index", [0, 1_500_000, 3_000_002])
def test_finds_the_earliest_of_many_in_a_large_tensor(first_difference, index, opvet_device):
    a = torch.zeros(3_000_003, dtype=torch.int16, device=opvet_device)
    b = a.clone()
    b[index:] = 256
    assert first_difference(a, b) == index


def test_finds_none_in_empty_tensors(first_difference, opvet_device):
    empty = torch.empty(2, 0, device=opvet_device)
    assert first_difference(empty, empty) is None


def test_refuses_tensors_that_cannot_be_compared(first_difference, opvet_device):
    x = torch.zeros(2, 3, device=opvet_device)
    with pytest.raises(ValueError, match=r"different sizes: \[2, 3\] and \[3, 2\]"):
        first_difference(x, x.T)
    with pytest.raises(ValueError, match="4 and 8 bytes"):
        first_difference(x, x.long())
    huge = x[0, 0].expand(1 << 62)
    with pytest.raises(ValueError, match=r"2\^63 bytes"):
        first_difference(huge, huge)
