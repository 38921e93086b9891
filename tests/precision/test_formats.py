"""The precision that a kernel computes in, results of eight bits or fewer, and small updates."""

import functools

import pytest
import torch
import torch.nn.functional as F

from opvet._numerics import precision
from tests.precision.quantised import E2M1, E4M3, rounded
from tests.support import reports
from tests.support.planted import randn as seeded_randn
from tests.support.reports import codes


def randn(*shape, **options):
    return seeded_randn(*shape, **({"grad": False} | options))


check = functools.partial(reports.check, only=["reference"])


def tf32(tensor):
    return (tensor.float().contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32)


def product(rounding):
    return lambda a, b: (rounding(a).float() @ rounding(b).float()).to(a.dtype)


MISMATCH = [("error", "reference-mismatch")]
OPERANDS = randn(24, 32), randn(32, 16, seed=1)


@pytest.mark.parametrize(
    ("fn", "dtype", "said"),
    [
        (torch.matmul, torch.float32, "no rounding coarser than float32"),
        (lambda a, b: (a @ b).relu(), torch.float32, "no rounding coarser than float32"),
        (lambda a, b: a.sort().values, torch.float32, "no rounding coarser than float32"),
        (lambda a, b: a + (50 * a).sin() / 20, torch.float32, "no rounding coarser than float32"),
        (product(tf32), torch.float32, "like TF32"),
        (product(torch.Tensor.bfloat16), torch.float32, "like bfloat16"),
        (product(lambda t: t.to(E4M3)), torch.bfloat16, "like float8_e4m3fn"),
        (product(torch.clone), torch.bfloat16, "given float64, `result` is rounded like float32"),
    ],
)
def test_the_precision_is_measured_and_said(fn, dtype, said):
    report = check(fn, *(tensor.to(dtype) for tensor in OPERANDS), only=["stability"])
    assert report.ok and said in report.results[-1].detail


def test_tf32_is_named_and_allowed_unless_it_is_forbidden():
    report = check(product(tf32), *OPERANDS, reference=torch.matmul)
    assert not report.findings and "TF32" in report.results[-1].detail
    assert not check(product(tf32), *OPERANDS, reference=torch.matmul, precision="tf32").findings
    forbidden = check(product(tf32), *OPERANDS, reference=torch.matmul, precision=torch.float32)
    assert codes(forbidden) == MISMATCH
    alone = check(product(tf32), *OPERANDS, only=["stability"], precision=torch.float32)
    assert codes(alone) == [("error", "precision-loss")]


def test_neither_bfloat16_nor_a_small_wrong_term_passes_for_tf32():
    assert (
        codes(check(product(torch.Tensor.bfloat16), *OPERANDS, reference=torch.matmul)) == MISMATCH
    )
    approximate = check(lambda x: F.gelu(x, approximate="tanh"), OPERANDS[0], reference=F.gelu)
    assert codes(approximate) == MISMATCH


@pytest.mark.parametrize("inside", [torch.float32, torch.bfloat16], ids=str)
def test_a_wider_dtype_than_the_examples_is_owed_no_more_precision(inside):
    def silu(slope):
        return lambda x: (x.to(inside) * (slope * x.to(inside)).sigmoid()).to(x.dtype)

    x = randn(16, 16, dtype=torch.bfloat16)
    assert not check(silu(1), x, reference=F.silu, vary=["dtypes"]).findings
    assert codes(check(silu(1.04), x, reference=F.silu, vary=["dtypes"])) == MISMATCH


def pack(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)


def to_e2m1(x):
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    magnitudes = torch.bucketize(rounded(x.float(), E2M1).abs(), levels)
    return pack(magnitudes + 8 * (x < 0)).view(E2M1)


QUANTISERS = {
    "float8": lambda x: (20 * x).to(E4M3),
    "float4": lambda x: to_e2m1(2 * x),
    "int8": lambda x: (30 * x).round().clamp(-127, 127).to(torch.int8),
    "packed int4": lambda x: pack((2.5 * x + 8).round().clamp(0, 15).int()),
}


def test_packed_float4_is_decoded():
    x = rounded(3 * randn(4, 8), E2M1)
    assert torch.equal(precision.as_real(to_e2m1(x)).flatten(1), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", QUANTISERS)
def test_results_of_eight_bits_or_fewer(name, dtype):
    quantise, x = QUANTISERS[name], randn(32, 32, dtype=dtype)
    assert not check(lambda x: quantise(x.float() / 3 * 3), x, reference=quantise).findings
    assert codes(check(lambda x: quantise(1.25 * x), x, reference=quantise)) == MISMATCH


@pytest.mark.parametrize("name", QUANTISERS)
def test_every_check_takes_such_a_result(name):
    quantise = QUANTISERS[name]
    report = check(
        quantise, randn(4, 8).clamp(-1, 1), only=None, vary=["layouts", "sizes"], max_cases=16
    )
    assert not report.findings, str(report)


def scaled_product(fault):
    def run(a, b, a_scale, b_scale, zero_point):
        scale = a_scale * (a_scale if fault == "scale" else b_scale)
        return a.float() @ (b.float() - (0 if fault == "zero point" else zero_point)) * scale

    return run


@pytest.mark.parametrize("fault", [None, "scale", "zero point"])
def test_scales_and_zero_points_are_varied_within_their_domain(fault):
    seen_scales = []

    def reference(a, b, a_scale, b_scale, zero_point):
        seen_scales.extend(torch.cat([a_scale, b_scale]).tolist())
        return (a.float() * a_scale) @ ((b.float() - zero_point) * b_scale)

    codes_of_b = (30 * randn(8, 5)).to(torch.int8)
    scales = torch.tensor([0.125]), torch.tensor([0.125])
    args = randn(6, 8).to(E4M3), codes_of_b, *scales, torch.zeros(5, dtype=torch.int8)
    report = check(scaled_product(fault), *args, reference=reference, vary=["values", "sizes"])
    assert codes(report) == (MISMATCH if fault else []), str(report)
    assert min(seen_scales) > 0


@pytest.mark.parametrize("decay", [0.01, 0.0])
def test_an_update_is_judged_by_its_own_size(decay):
    def reference(p, g):
        p.mul_(1 - 1e-3 * 0.01).sub_(g, alpha=1e-3)

    def fused(p, g):
        p.sub_(1e-3 * (g + decay * p))

    report = check(fused, randn(8, 12), randn(8, 12, seed=1), reference=reference)
    assert codes(report) == ([] if decay else MISMATCH)
    assert decay or "of the update" in str(report)


def test_an_update_below_the_rounding_is_not_called_right():
    args = randn(64, dtype=torch.bfloat16), randn(64, dtype=torch.bfloat16, seed=1)
    report = check(lambda p, g: None, *args, reference=lambda p, g: p.sub_(g, alpha=1e-4))
    assert report.results[-1].status == "inconclusive"


@pytest.mark.parametrize("given", [torch.int32, torch.float8_e8m0fnu, "fp8", 8])
def test_what_is_no_precision(given):
    with pytest.raises((TypeError, ValueError), match="precision must be"):
        check(torch.sin, randn(3), precision=given)
