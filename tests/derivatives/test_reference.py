"""The reference check allows what the dtype costs, and no more."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.planted import planted, randn
from tests.support.reports import passes

CHECK = "reference"


def mismatch(report):
    (finding,) = report.findings
    assert (finding.code, finding.severity) == ("reference-mismatch", "error")
    return finding


def column_sum(accumulator):
    def kernel(x):
        total = torch.zeros(x.shape[1], dtype=accumulator or x.dtype, device=x.device)
        for row in x:
            total = total + row
        return total.to(x.dtype)

    return kernel


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_accumulator(check, opvet_device, dtype):
    x = randn(512, 16, dtype=dtype, grad=False, device=opvet_device).abs()
    assert passes(check(column_sum(torch.float32), x, reference=lambda x: x.sum(0)))
    finding = mismatch(check(column_sum(None), x, reference=lambda x: x.sum(0)))
    assert "accumulate" in str(finding)


def test_overflow(check):
    def rms(x, wide=torch.float32):
        return (x / x.to(wide).square().mean(-1, keepdim=True).sqrt()).to(x.dtype)

    x = 200 * randn(4, 32, dtype=torch.float16, grad=False)
    assert passes(check(rms, x, reference=rms))
    assert "overflow" in str(mismatch(check(lambda x: rms(x, x.dtype), x, reference=rms)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_wrong_gradient_and_one_wrong_element(check, dtype):
    x = randn(64, 64, dtype=dtype)
    assert passes(check(lambda x: x * x.sigmoid(), x, reference=F.silu))
    finding = mismatch(check(planted(F.silu, lambda g: 1.1 * g), x, reference=F.silu))
    assert (finding.argument, "gradient" in finding.message) == ("x", True)
    spike = torch.zeros(64, 64, dtype=dtype)
    spike[5, 7] = 1
    assert "result[5, 7]" in str(mismatch(check(lambda x: F.silu(x) + spike, x, reference=F.silu)))


@pytest.mark.parametrize("seed", range(10))
def test_other_order_of_rounding_passes(check, seed):
    def stepwise(x, w):
        hidden = (x @ w).relu()
        return (hidden * hidden.square().mean(-1, keepdim=True).add(1e-3).rsqrt()).sum()

    def at_once(x, w):
        wide = torch.promote_types(x.dtype, torch.float32)
        return stepwise(x.to(wide), w.to(wide)).to(x.dtype)

    x, w = (randn(16, 16, dtype=torch.bfloat16, seed=2 * seed + i) for i in range(2))
    assert not check(stepwise, x, w, reference=at_once, seed=seed).findings


def test_written_arguments(check):
    def reference(out, x):
        out.copy_(2 * x)

    out, x = torch.zeros(4), randn(4, grad=False)
    assert passes(check(lambda out, x: torch.add(x, x, out=out), out, x, reference=reference))
    for kernel in (lambda out, x: out.copy_(3 * x), lambda out, x: None):
        assert mismatch(check(kernel, out, x, reference=reference)).argument == "out"


def test_integers_shapes_and_counts(check):
    x = randn(4, 6, grad=False)
    assert passes(check(lambda x: x.max(1)[1], x, reference=lambda x: x.argmax(1)))
    mismatch(check(lambda x: x.argmin(1), x, reference=lambda x: x.argmax(1)))
    assert "shape [6, 4]" in str(mismatch(check(lambda x: x.T, x, reference=torch.clone)))
    assert "2 tensors" in str(mismatch(check(lambda x: (x, x), x, reference=torch.clone)))


def test_tie_settled_otherwise_is_only_a_warning(check):
    x = torch.tensor([[1.0, 3.0, 3.0]], requires_grad=True)
    assert check(lambda x: x.max(1)[0], x, reference=lambda x: x.amax(1)).ok


def test_module_as_reference(check):
    class Kernel(torch.nn.LayerNorm):
        def forward(self, x):
            return F.layer_norm(x, (8,)) * self.weight + self.factor * self.bias

    kernel = Kernel(8)
    torch.nn.init.normal_(kernel.weight)
    kernel.factor = 1
    report = check(kernel, randn(4, 8), reference=torch.nn.LayerNorm(8))
    assert passes(report) and "the gradient of weight" in report.results[-1].detail
    kernel.factor = 2
    assert mismatch(check(kernel, randn(4, 8), reference=torch.nn.LayerNorm(8))).argument == "bias"


def test_what_cannot_be_compared(check):
    x = randn(64)
    assert check(torch.sin, x).results[-1].status == "skipped"
    report = check(F.dropout, x, reference=lambda x: 2 * x * (torch.rand_like(x) < 0.5).flip(0))
    assert not report.findings and report.results[-1].status == "inconclusive"
    with pytest.raises(ValueError, match="the reference rejected the example"):
        check(torch.sin, x, reference=lambda x: x @ torch.ones(3))


@pytest.mark.parametrize(("left", "passes"), [(1e-7, True), (1e-2, False)])
def test_a_gradient_that_cancels_may_keep_its_rounding(check, left, passes):
    """As that of the query does in attention over one key."""
    kernel = planted(lambda x: x * 0, lambda gradient: gradient + left)
    assert check(kernel, randn(4), reference=lambda x: x * 0).ok is passes
