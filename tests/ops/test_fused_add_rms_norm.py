import pytest
import torch
from torch.autograd import forward_ad

from csrc.ops.rms_norm import reference
from csrc.ops.rms_norm.ops import fused_add_rms_norm, rms_norm
from tests.ops.helpers import LAYOUTS, assert_equal, assert_near, in_float64, randn, with_layout


def make_inputs(shape, device, dtype=torch.float32):
    return [randn(size, dtype, device) for size in (shape, shape, shape[-1:])]


def assert_same_as_unfused(x, residual, weight):
    total = x + residual
    expected = (rms_norm(total, weight), total, weight.clone())
    fused_add_rms_norm(x, residual, weight)
    assert_equal((x, residual, weight), expected)


def two_layers(fused, x, residual, weight):
    x, residual = x.clone(), residual.clone()
    fused(x, residual, weight)
    x = x.sin()
    fused(x, residual, weight)
    return x, residual


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(7,), (17, 257), (2, 3, 33), (0, 8), (3, 0)], ids=str)
def test_has_the_bits_of_an_add_and_a_norm(opvet_device, dtype, shape):
    assert_same_as_unfused(*make_inputs(shape, opvet_device, dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("position", range(3))
def test_any_layout(opvet_device, layout, position):
    inputs = make_inputs((5, 37), opvet_device)
    inputs[position] = with_layout(inputs[position], layout)
    assert_same_as_unfused(*inputs)


def test_lazily_negated_views(opvet_device):
    inputs = [torch.complex(t, t).conj().imag for t in make_inputs((5, 9), opvet_device)]
    assert all(tensor.is_neg() for tensor in inputs)
    assert_same_as_unfused(*inputs)


def test_writes_only_its_own_parts_of_a_shared_buffer(opvet_device):
    buffer = randn((5, 27), torch.float32, opvet_device)
    x, between, residual = buffer.chunk(3, dim=1)
    before = between.clone()
    assert_same_as_unfused(x, residual, buffer[0, 9:18])
    assert_equal(between, before)


@pytest.mark.parametrize("position", [0, 1])
def test_a_backward_that_saved_a_written_argument_raises(opvet_device, position):
    inputs = make_inputs((5, 9), opvet_device)
    loss = (inputs[position] * torch.ones_like(inputs[0], requires_grad=True)).sum()
    fused_add_rms_norm(*inputs)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("trained", [(0, 1, 2), (0,), (1,), (2,)], ids=str)
def test_gradients_through_two_layers(opvet_device, trained):
    inputs = make_inputs((5, 9), opvet_device)
    for position in trained:
        inputs[position].requires_grad_()

    def gradients(fused, inputs):
        x, residual = two_layers(fused, *inputs)
        return torch.autograd.grad((x * residual.cos()).sum(), [inputs[i] for i in trained])

    assert_near(
        gradients(fused_add_rms_norm, inputs),
        gradients(reference.fused_add_rms_norm, in_float64(inputs)),
    )


def test_forward_mode(opvet_device):
    inputs = make_inputs((5, 9), opvet_device)
    tangents = make_inputs((5, 9), opvet_device)

    def result_tangents(fused, inputs, tangents):
        with forward_ad.dual_level():
            results = two_layers(fused, *map(forward_ad.make_dual, inputs, tangents))
            return [forward_ad.unpack_dual(result).tangent for result in results]

    assert_near(
        result_tangents(fused_add_rms_norm, inputs, tangents),
        result_tangents(reference.fused_add_rms_norm, in_float64(inputs), in_float64(tangents)),
    )


def test_inference_mode(opvet_device):
    with torch.inference_mode():
        assert_same_as_unfused(*make_inputs((5, 9), opvet_device))


@pytest.mark.parametrize("training", [False, True])
def test_opcheck(opvet_device, training):
    inputs = [t.requires_grad_(training).clone() for t in make_inputs((5, 9), opvet_device)]
    torch.library.opcheck(fused_add_rms_norm, inputs)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, r, w: (x, x, w), "must not share memory"),
        (lambda x, r, w: (w, r[0], w), "must not share memory"),
        (lambda x, r, w: (x, r[0], w), "residual must have the shape"),
        (lambda x, r, w: (x, r.half(), w), "residual must have the .*dtype"),
        (lambda x, r, w: (x, r, w[:1]), "weight must have"),
        (lambda x, r, w: (x, r, w, -1.0), "eps must be 0 or more"),
        (lambda x, r, w: (x[0].expand(5, 9), r, w), "single memory location"),
        (lambda x, r, w: (x, r[0].expand(5, 9), w), "single memory location"),
    ],
)
def test_a_refused_call_writes_nothing(opvet_device, spoil, message, training):
    inputs = make_inputs((5, 9), opvet_device)
    inputs[2].requires_grad_(training)
    before = [tensor.clone() for tensor in inputs]
    with pytest.raises(RuntimeError, match=message):
        fused_add_rms_norm(*spoil(*inputs))
    assert_equal(inputs, before)


def test_the_kernel_refuses_a_partial_overlap(opvet_device):
    x, _, weight = make_inputs((5, 9), opvet_device)
    with pytest.raises(RuntimeError, match="must not share memory"):
        fused_add_rms_norm(x[1:], x[:-1], weight)


@pytest.mark.parametrize("position", [0, 1])
def test_a_leaf_that_requires_grad_is_refused(opvet_device, position):
    inputs = make_inputs((5, 9), opvet_device)
    before = [tensor.clone() for tensor in inputs]
    inputs[position].requires_grad_()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        fused_add_rms_norm(*inputs)
    assert_equal(inputs, before)
