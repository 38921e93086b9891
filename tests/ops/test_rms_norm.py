import random

import pytest
import torch
from torch.autograd import forward_ad

from csrc.ops.rms_norm import reference
from csrc.ops.rms_norm.ops import rms_norm, rms_norm_backward
from tests.ops.helpers import LAYOUTS, assert_equal, assert_near, in_float64, randn, with_layout

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
EPS = 1e-6


def make_inputs(shape, device, dtype=torch.float32, weight_dtype=None):
    x = randn(shape, dtype, device)
    weight = randn(shape[-1:], weight_dtype or dtype, device)
    return x.requires_grad_(), weight.requires_grad_()


def torchs_rms_norm(x, weight, eps=EPS):
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)


def result_and_gradients(fn, inputs, cotangent):
    y = fn(*inputs)
    return y, *torch.autograd.grad(y, inputs, cotangent.to(y.dtype))


def assert_matches_torch(inputs):
    cotangent = torch.randn_like(inputs[0])
    actual = result_and_gradients(rms_norm, inputs, cotangent)
    assert_near(actual, result_and_gradients(torchs_rms_norm, in_float64(inputs), cotangent))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(7,), (16, 256), (17, 257), (2, 3, 5, 33), (3, 4099)], ids=str)
def test_result_and_gradients_match_torch(opvet_device, dtype, shape):
    assert_matches_torch(make_inputs(shape, opvet_device, dtype))


@pytest.mark.parametrize("seed", range(20))
def test_random_sizes_dtypes_and_layouts_match_torch(opvet_device, seed):
    rng = random.Random(seed)
    shape = (rng.randint(1, 70), rng.randint(2, 600))
    inputs = make_inputs(shape, opvet_device, rng.choice(DTYPES), rng.choice(DTYPES))
    assert_matches_torch([with_layout(tensor, rng.choice(list(LAYOUTS))) for tensor in inputs])


def test_eps_keeps_a_zero_row_finite(opvet_device):
    x, weight = make_inputs((3, 8), opvet_device)
    x.detach()[1] = 0
    assert_matches_torch((x, weight))
    assert_near([rms_norm(x, weight, 0.5)], [torchs_rms_norm(*in_float64((x, weight)), 0.5)])


def test_float16_squares_do_not_overflow(opvet_device):
    x, weight = make_inputs((4, 64), opvet_device, torch.float16)
    assert_matches_torch(((x.detach() * 1000).requires_grad_(), weight))


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (0,), (2, 0, 8)], ids=str)
def test_empty(opvet_device, shape):
    x, weight = make_inputs(shape, opvet_device)
    actual = result_and_gradients(rms_norm, (x, weight), torch.ones_like(x))
    assert_equal(actual, (torch.zeros_like(x), torch.zeros_like(x), torch.zeros_like(weight)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_changes_no_bit(opvet_device, layout):
    inputs = make_inputs((3, 7, 37), opvet_device)
    cotangent = torch.randn_like(inputs[0])
    *other_inputs, other_cotangent = (with_layout(t, layout) for t in (*inputs, cotangent))
    assert_equal(
        result_and_gradients(rms_norm, other_inputs, other_cotangent),
        result_and_gradients(rms_norm, inputs, cotangent),
    )


def test_expanded_cotangent(opvet_device):
    inputs = make_inputs((5, 9), opvet_device)
    assert_equal(
        torch.autograd.grad(rms_norm(*inputs).sum(), inputs),
        torch.autograd.grad(rms_norm(*inputs), inputs, torch.ones_like(inputs[0])),
    )


@pytest.mark.parametrize("trained", [0, 1])
def test_frozen_input(opvet_device, trained):
    inputs = make_inputs((5, 9), opvet_device)
    expected = torch.autograd.grad(rms_norm(*inputs).sum(), inputs)[trained]
    inputs[1 - trained].requires_grad_(False)
    assert_equal(torch.autograd.grad(rms_norm(*inputs).sum(), inputs[trained])[0], expected)


def test_one_tensor_as_x_and_weight(opvet_device):
    x, cotangent = make_inputs((9,), opvet_device)
    assert_near(
        result_and_gradients(lambda t: rms_norm(t, t), [x], cotangent),
        result_and_gradients(lambda t: torchs_rms_norm(t, t), in_float64([x]), cotangent),
    )


def test_second_order(opvet_device):
    def gradients_of_a_penalty(fn, inputs):
        first = torch.autograd.grad(fn(*inputs).sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)

    inputs = make_inputs((5, 9), opvet_device)
    assert_near(
        gradients_of_a_penalty(rms_norm, inputs),
        gradients_of_a_penalty(reference.rms_norm, in_float64(inputs)),
    )


def test_forward_mode(opvet_device):
    inputs = tuple(t.detach() for t in make_inputs((5, 9), opvet_device))
    tangents = tuple(map(torch.randn_like, inputs))
    exact = torch.autograd.functional.jvp(
        torchs_rms_norm, tuple(in_float64(inputs)), tuple(in_float64(tangents))
    )
    assert_near(torch.func.jvp(rms_norm, inputs, tangents), exact)
    with forward_ad.dual_level():
        y = rms_norm(*map(forward_ad.make_dual, inputs, tangents))
        assert_near(forward_ad.unpack_dual(y), exact)


def test_tangent_of_a_cotangent_passes_through_backward(opvet_device):
    inputs = make_inputs((5, 9), opvet_device)
    y = rms_norm(*inputs)
    cotangent, tangent = torch.randn_like(y), torch.randn_like(y)
    with forward_ad.dual_level():
        gradients = torch.autograd.grad(y, inputs, forward_ad.make_dual(cotangent, tangent))
        actual = [forward_ad.unpack_dual(gradient).tangent for gradient in gradients]
    assert_near(actual, result_and_gradients(torchs_rms_norm, in_float64(inputs), tangent)[1:])


def test_func_grad_is_refused(opvet_device):
    x, weight = make_inputs((5, 9), opvet_device)
    with pytest.raises(RuntimeError, match="functorch"):
        torch.func.grad(lambda x: rms_norm(x, weight).sum())(x)


def test_autocast_mixes_dtypes(opvet_device):
    x, weight = make_inputs((5, 9), opvet_device)
    with torch.autocast(opvet_device.type, torch.bfloat16):
        hidden = x @ torch.eye(9, device=opvet_device)
        y = rms_norm(hidden, weight)
    assert y.dtype == torch.bfloat16
    assert_near([y], [torchs_rms_norm(*in_float64((hidden, weight)))])


def test_inference_mode(opvet_device):
    inputs = make_inputs((5, 9), opvet_device)
    expected = rms_norm(*inputs)
    with torch.inference_mode():
        assert_equal(rms_norm(*inputs), expected)


def test_opcheck(opvet_device):
    inputs = make_inputs((5, 9), opvet_device, torch.bfloat16, torch.float32)
    x, weight = (with_layout(tensor, "transposed") for tensor in inputs)
    torch.library.opcheck(rms_norm, (x, weight))
    torch.library.opcheck(rms_norm_backward, (x.detach() * 2, x.detach(), weight.detach(), EPS))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, w: (x.double(), w), "x must be float32, float16 or bfloat16"),
        (lambda x, w: (x, w.long()), "weight must be float32, float16 or bfloat16"),
        (lambda x, w: (x[0, 0], w), "at least one dimension"),
        (lambda x, w: (x, w[:1]), r"weight must have shape \[9\]"),
        (lambda x, w: (x, w[None]), r"weight must have shape \[9\]"),
        (lambda x, w: (x, w.to("meta")), "on one device"),
        (lambda x, w: (x, w, -1.0), "eps must be 0 or more"),
        (lambda x, w: (x, w, float("nan")), "eps must be 0 or more"),
    ],
)
def test_bad_arguments_are_refused(opvet_device, spoil, message):
    with pytest.raises(RuntimeError, match=message):
        rms_norm(*spoil(*make_inputs((5, 9), opvet_device)))


def test_backward_refuses_a_cotangent_of_another_shape(opvet_device):
    x, weight = (t.detach() for t in make_inputs((5, 9), opvet_device))
    with pytest.raises(RuntimeError, match="grad_y must have the shape of x"):
        rms_norm_backward(x[:4], x, weight, EPS)
