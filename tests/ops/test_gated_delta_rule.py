import random

import pytest
import torch
from torch.autograd import forward_ad

from csrc.ops.gated_delta_rule import reference
from csrc.ops.gated_delta_rule.ops import backward_op, forward_op, gated_delta_rule
from tests.ops.helpers import (
    LAYOUTS,
    assert_equal,
    assert_near,
    gated_delta_rule_inputs,
    in_float64,
    with_layout,
)

DTYPES = [torch.float32, torch.bfloat16]
NAMES = ["q", "k", "v", "g", "beta", "initial_state"]
SMALL = (2, 5, 3, 4, 6)  # batch, length, heads, K, V


def call(fn, inputs, scale=None):
    return fn(*inputs[:5], scale, *inputs[5:], output_final_state=True)


def results_and_gradients(fn, inputs, cotangents, scale=None):
    results = call(fn, inputs, scale)
    cotangents = [c.to(result.dtype) for c, result in zip(cotangents, results, strict=True)]
    return *results, *torch.autograd.grad(results, inputs, cotangents)


def make_cotangents(inputs):
    return [torch.randn_like(result) for result in call(gated_delta_rule, inputs)]


def assert_matches_reference(inputs, scale=None):
    cotangents = make_cotangents(inputs)
    assert_near(
        results_and_gradients(gated_delta_rule, inputs, cotangents, scale),
        results_and_gradients(reference.gated_delta_rule, in_float64(inputs), cotangents, scale),
    )


@pytest.mark.parametrize("fn", [gated_delta_rule, reference.gated_delta_rule])
def test_a_key_is_written_decayed_and_overwritten(opvet_device, fn):
    def tokens(values):
        return torch.tensor(values, device=opvet_device)[None, :, None]

    q = tokens([[1.0, 0.0]] * 3)
    k = tokens([[1.0, 0.0], [0.0, 1.0], [1.0, 0.0]])
    v = tokens([[8.0], [3.0], [2.0]])
    out, state = fn(q, k, v, tokens([1, 0.5, 1]).log(), tokens([1, 1, 0.5]), 10.0, None, True)
    # The first key holds 8, decays to 4, then moves halfway to 2.
    torch.testing.assert_close(out, tokens([[80.0], [40.0], [30.0]]))
    torch.testing.assert_close(state.flatten().tolist(), [3.0, 3.0])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "sizes",
    [SMALL, (1, 1, 1, 1, 1), (2, 16, 2, 64, 64), (1, 67, 2, 33, 70), (1, 3, 1, 259, 257)],
    ids=str,
)
def test_results_and_gradients_match_the_reference(opvet_device, dtype, sizes):
    assert_matches_reference(gated_delta_rule_inputs(sizes, opvet_device, dtype))


@pytest.mark.parametrize("seed", range(20))
def test_random_sizes_dtypes_and_layouts_match_the_reference(opvet_device, seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, most) for most in (3, 30, 3, 70, 70)]
    inputs = gated_delta_rule_inputs(sizes, opvet_device, rng.choice(DTYPES), rng.choice(DTYPES))
    inputs = [with_layout(tensor, rng.choice(list(LAYOUTS))) for tensor in inputs]
    assert_matches_reference(inputs[: rng.choice([5, 6])], rng.choice([None, 0.3]))


def test_a_log_decay_of_minus_infinity_clears_the_state(opvet_device):
    inputs = gated_delta_rule_inputs(SMALL, opvet_device)
    inputs[3].detach()[:, 2] = -torch.inf
    assert_matches_reference(inputs)


def test_a_sequence_can_be_continued_from_its_final_state(opvet_device):
    *tokens, state = inputs = gated_delta_rule_inputs(SMALL, opvet_device)
    head, state = call(gated_delta_rule, [t[:, :2] for t in tokens] + [state])
    tail, state = call(gated_delta_rule, [t[:, 2:] for t in tokens] + [state])
    assert_equal((torch.cat([head, tail], 1), state), call(gated_delta_rule, inputs))


def test_without_either_state(opvet_device):
    inputs = gated_delta_rule_inputs(SMALL, opvet_device)[:5]
    exact_inputs = in_float64(inputs)
    out, state = gated_delta_rule(*inputs)
    exact, _ = reference.gated_delta_rule(*exact_inputs)
    assert state is None
    # The cotangent of a sum is expanded, with strides of 0.
    assert_near(
        torch.autograd.grad(out.sum(), inputs), torch.autograd.grad(exact.sum(), exact_inputs)
    )


@pytest.mark.parametrize("dimension", range(5))
def test_empty(opvet_device, dimension):
    sizes = [0 if i == dimension else size for i, size in enumerate(SMALL)]
    inputs = gated_delta_rule_inputs(sizes, opvet_device)
    cotangents = make_cotangents(inputs)
    out, state, *gradients = results_and_gradients(gated_delta_rule, inputs, cotangents)
    assert_equal((out, state), (torch.zeros_like(inputs[2]), inputs[5]))
    assert_equal(gradients, [*map(torch.zeros_like, inputs[:5]), cotangents[1]])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_changes_no_bit(opvet_device, layout):
    inputs = gated_delta_rule_inputs((2, 5, 3, 35, 37), opvet_device)
    cotangents = make_cotangents(inputs)
    others = [[with_layout(t, layout) for t in tensors] for tensors in (inputs, cotangents)]
    assert_equal(
        results_and_gradients(gated_delta_rule, *others),
        results_and_gradients(gated_delta_rule, inputs, cotangents),
    )


def test_inputs_and_cotangents_are_left_alone(opvet_device):
    inputs = gated_delta_rule_inputs(SMALL, opvet_device)
    cotangents = make_cotangents(inputs)
    before = [tensor.clone() for tensor in inputs + cotangents]
    results_and_gradients(gated_delta_rule, inputs, cotangents)
    assert_equal(inputs + cotangents, before)


@pytest.mark.parametrize("trained", range(6), ids=NAMES)
def test_only_one_input_trained(opvet_device, trained):
    inputs = gated_delta_rule_inputs(SMALL, opvet_device)
    cotangents = make_cotangents(inputs)
    expected = results_and_gradients(gated_delta_rule, inputs, cotangents)[2 + trained]
    inputs = [t.detach().requires_grad_(i == trained) for i, t in enumerate(inputs)]
    (actual,) = torch.autograd.grad(call(gated_delta_rule, inputs), inputs[trained], cotangents)
    assert_equal(actual, expected)


def test_one_tensor_as_q_and_k(opvet_device):
    _, k, *others = gated_delta_rule_inputs(SMALL, opvet_device)
    cotangents = make_cotangents([k, k, *others])

    def gradient(fn, k, *others):
        return results_and_gradients(fn, [k, k, *others], cotangents)[2]

    exact = gradient(reference.gated_delta_rule, *in_float64([k, *others]))
    assert_near([gradient(gated_delta_rule, k, *others)], [exact])


@pytest.mark.filterwarnings("ignore:There is a performance drop")  # vmap loops over the operator.
def test_vmap_of_grad_matches_a_loop(opvet_device):
    q, *others = (t.detach() for t in gated_delta_rule_inputs(SMALL, opvet_device))
    gradient = torch.func.grad(lambda q: call(gated_delta_rule, [q, *others])[0].square().sum())
    queries = torch.stack([q, q.flip(1)])
    assert_equal(torch.func.vmap(gradient)(queries), torch.stack([*map(gradient, queries)]))


def test_second_order_raises_even_with_a_constant_cotangent(opvet_device):
    q, k, *_ = inputs = gated_delta_rule_inputs(SMALL, opvet_device)
    out, _ = call(gated_delta_rule, inputs)
    (grad_q,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="gated_delta_rule_backward is not implemented"):
        torch.autograd.grad((grad_q * k).sum(), k)


@pytest.mark.parametrize("fn", [gated_delta_rule, forward_op])
def test_forward_mode_raises(opvet_device, fn):
    q, *others = (t.detach() for t in gated_delta_rule_inputs(SMALL, opvet_device)[:5])
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=r"forward (mode )?AD"):
        fn(forward_ad.make_dual(q, q), *others, None, None)


@pytest.mark.parametrize("with_state", [False, True])
def test_opcheck(opvet_device, with_state):
    inputs = gated_delta_rule_inputs(SMALL, opvet_device, torch.bfloat16)
    inputs = [with_layout(tensor.detach(), "transposed") for tensor in inputs]
    args = (*inputs[:5], *((0.5, inputs[5]) if with_state else (None, None)))
    torch.library.opcheck(forward_op, args)
    torch.library.opcheck(backward_op, (*make_cotangents(inputs), *args))


def test_compiles_as_one_graph(opvet_device):
    inputs = gated_delta_rule_inputs(SMALL, opvet_device)
    cotangents = make_cotangents(inputs)
    compiled = torch.compile(gated_delta_rule, backend="aot_eager", fullgraph=True)
    assert_equal(
        results_and_gradients(compiled, inputs, cotangents),
        results_and_gradients(gated_delta_rule, inputs, cotangents),
    )


@pytest.mark.parametrize("position", range(6), ids=NAMES)
@pytest.mark.parametrize("spoil", [torch.Tensor.double, lambda t: t[0]], ids=["dtype", "shape"])
def test_a_bad_argument_is_refused_by_name(opvet_device, position, spoil):
    inputs = gated_delta_rule_inputs(SMALL, opvet_device)
    inputs[position] = spoil(inputs[position])
    with pytest.raises(RuntimeError, match=f"^{NAMES[position]} must"):
        call(gated_delta_rule, inputs)


def test_a_meta_argument_among_real_ones_is_refused(opvet_device):
    *tokens, state = gated_delta_rule_inputs(SMALL, opvet_device)
    with pytest.raises(RuntimeError, match="on one device"):
        call(gated_delta_rule, [*tokens, state.to("meta")])


@pytest.mark.parametrize(("position", "name"), [(0, "grad_out"), (1, "grad_final_state")])
def test_backward_refuses_a_cotangent_of_another_shape(opvet_device, position, name):
    inputs = gated_delta_rule_inputs(SMALL, opvet_device)
    cotangents = make_cotangents(inputs)
    cotangents[position] = cotangents[position][:1]
    with pytest.raises(RuntimeError, match=f"^{name} must have shape"):
        backward_op(*cotangents, *inputs[:5], None, None)
