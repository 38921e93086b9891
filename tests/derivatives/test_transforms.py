"""Each transform, on an operator that is silently wrong under it and on its sound twin."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from tests.support.planted import randn
from tests.support.reports import codes

CHECK = "transforms"
ALL = (
    "func.grad, func.vjp, second order, vjp of vjp, forward_ad, func.jvp, vmap, vmap of vjp, "
    "vjp of vmap, autocast, checkpoint, reentrant checkpoint"
)


def scaled_sine(fault=None):
    """sin(x) * w, with every rule that a Function can have."""

    class Op(torch.autograd.Function):
        @staticmethod
        def forward(x, w):
            return x.sin() * w

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

        @staticmethod
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            slope = x.detach().cos() if fault == "history" else x.cos()
            return g * w * slope, g * x.sin()

        @staticmethod
        def jvp(ctx, dx, dw):
            x, w = ctx.saved_tensors
            return dx * w * x.cos() + (0.5 if fault == "jvp" else 1) * dw * x.sin()

        @staticmethod
        def vmap(info, dims, x, w):
            if fault != "in_dims":
                x, w = (
                    t if d is None else t.movedim(d, 0) for t, d in zip((x, w), dims, strict=True)
                )
            if fault == "one batched" and dims[0] is None:
                w = w[:1].expand_as(w)
            return Op.apply(*torch.broadcast_tensors(x, w)), 0

    return Op


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_sound_function_passes_them_all(check, opvet_device, dtype):
    x, w = (randn(3, 3, dtype=dtype, seed=seed, device=opvet_device) for seed in (0, 1))
    report = check(scaled_sine(), x, w)
    assert not report.findings
    expected = ALL if dtype == torch.float32 else ALL.replace("autocast, ", "")
    assert [(r.status, r.detail) for r in report.results] == [("passed", expected)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("history", "a second derivative"),
        ("jvp", "forward mode"),
        ("in_dims", "along the last dimension"),
        ("one batched", "vmap with w batched"),
    ],
)
def test_silently_wrong(check, fault, words, dtype):
    report = check(scaled_sine(fault), randn(3, 3, dtype=dtype), randn(3, 3, dtype=dtype, seed=1))
    assert codes(report) == [("error", "transform-mismatch")]
    assert words in report.findings[0].message


def opaque_sine(decorate):
    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        @decorate
        def backward(ctx, g):
            return g.detach() * ctx.saved_tensors[0].detach().cos()

    return Op


def test_opaque_backward_is_a_warning_unless_it_refuses(check):
    assert codes(check(opaque_sine(lambda fn: fn), randn(4))) == [("warning", "dropped-derivative")]
    report = check(opaque_sine(once_differentiable), randn(4))
    assert not report.findings
    skipped = " ".join(r.detail for r in report.results if r.status == "skipped")
    for advice in ("setup_context", "once_differentiable", "jvp method"):
        assert advice in skipped
    assert report.results[-1].detail == "autocast, checkpoint, reentrant checkpoint"


def test_custom_operator_drops_tangents(check):
    @torch.library.custom_op("opvet_test_transforms::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    double.register_autograd(lambda ctx, g: 2 * g)
    report = check(double, randn(4))
    assert any(r.status == "skipped" and "forward_ad" in r.detail for r in report.results)
    assert not report.findings


@pytest.mark.parametrize("decorated", [False, True])
def test_autocast(check, decorated):
    def product(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    def gradients(ctx, g):
        x, w = ctx.saved_tensors
        return g @ w.T, x.T @ g

    if decorated:
        product = torch.amp.custom_fwd(product, device_type="cpu")
        gradients = torch.amp.custom_bwd(gradients, device_type="cpu")

    class Op(torch.autograd.Function):
        forward, backward = staticmethod(product), staticmethod(gradients)

    report = check(Op, randn(4, 8), randn(8, 3))
    assert codes(report) == [("error", "backward-error")] * (not decorated)


@pytest.mark.parametrize("reads", [1, 2])
def test_saved_tensors_read_twice_under_checkpointing(check, reads):
    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            return g * [ctx.saved_tensors[0] for _ in range(reads)][-1].cos()

    assert codes(check(Op, randn(4))) == [("error", "backward-error")] * (reads - 1)


def test_checkpointing_replays_only_torchs_generator(check):
    assert not check(lambda x: F.dropout(x).sin(), randn(32)).findings
    report = check(lambda x: (x * random.uniform(1, 9)).sin(), randn(32))
    assert "checkpointing" in report.findings[0].message


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.max(-1),
        lambda x: {"parts": x.unbind(), "count": (x > 0).sum(), "name": "x"},
        lambda x: (x * 2, torch.ones(2)),
        lambda x: x.mul_(2).relu_(),
        lambda x: x.softmax(-1).sum(-1),
        lambda x: (x * 2, torch.empty_like(x).detach()),
        lambda x: torch.linalg.cholesky(x @ x.T + torch.eye(4)),
    ],
    ids=["named tuple", "nested", "constant", "in place", "flat", "uninitialised", "cholesky"],
)
def test_kinds_of_result(check, fn):
    report = check(fn, randn(4, 4))
    assert not report.findings, report
    assert "func.vjp" in report.results[-1].detail


def test_module_is_left_as_it_was(check):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Tanh())
    for fn in (module, lambda x: module(x)):
        report = check(fn, randn(8, 4))
        assert not report.findings, report
        assert all(parameter.grad is None for parameter in module.parameters())
        assert module[1].num_batches_tracked == 0


@pytest.mark.parametrize("seed", range(4))
def test_saturated_softmax_is_no_fault(check, seed):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(4, 3, generator=generator) + torch.tensor([45.0, 0, 0])
    values = torch.randn(3, 2, generator=generator)
    report = check(lambda x, v: x.softmax(-1) @ v, logits.requires_grad_(), values.requires_grad_())
    assert not report.findings, report


@pytest.mark.parametrize("fault", ["a second derivative", "forward mode"])
def test_saturation_excuses_no_fault_that_shows_at_smaller_inputs(check, fault):
    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.slope = -(-x).exp()
            return (-x).exp()

        @staticmethod
        def backward(ctx, g):
            return g * (ctx.slope if "second" in fault else -(-ctx.saved_tensors[0]).exp())

        @staticmethod
        def jvp(ctx, d):
            return d * ctx.slope * (2 if "forward" in fault else 1)

    report = check(Op, (randn(16).detach() + 40).requires_grad_())
    assert [finding.message for finding in report.findings] == [f"{fault} gives a wrong answer"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_that_is_all_rounding(check, dtype, seed):
    x, weight = (randn(1, dtype=dtype, seed=seed + 9 * i).detach() * 5 for i in range(2))
    fn = lambda x, weight: F.layer_norm(x, (1,), weight)  # noqa: E731
    report = check(fn, x.requires_grad_(), weight.requires_grad_())
    assert not report.findings, report


def test_a_shared_input_whose_gradient_one_member_lacks(check):
    gate = torch.tensor([1.0, -1.0, 1.0, 1.0])
    report = check(lambda x, gate: (x.sin() * (gate == 1)).sum(), randn(4), gate)
    assert not report.findings, report


def test_the_slow_fallback_of_vmap_is_used_in_silence(check, capfd):
    library = torch.library.Library("opvet_silence", "FRAGMENT")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CPU")
    report = check(torch.ops.opvet_silence.twice, torch.ones(3))
    assert "vmap" in report.results[-1].detail
    assert capfd.readouterr().err == ""


def test_a_staircase_beside_a_constant_gradient(check):
    x, divisor = randn(10, 1, 5).detach() * 5, randn(1, 10, 5, seed=1).detach() * 2
    report = check(torch.fmod, *(t.bfloat16().requires_grad_() for t in (x, divisor)))
    assert not report.findings, report


def test_a_backward_that_rounds_with_the_cotangents_size(check):
    x = randn(5, 5).detach()
    x[0] = 10000
    report = check(lambda x: x.logcumsumexp(0), x.requires_grad_())
    assert not report.findings, report


def test_a_rule_that_loses_the_batch(check):
    class Op(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x.sum(-1)

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def vmap(info, in_dims, x):
            return x.sum(-1)[:0], 0

    (finding,) = check(Op, torch.ones(2, 4)).findings
    assert "has shape [0, 2] for a batch of 3" in str(finding.notes)
