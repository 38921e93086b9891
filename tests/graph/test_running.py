"""A run gives what eager autograd gives, and neither it nor the trace leaves a mark."""

import random

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import opvet
from tests.graph.helpers import assert_matches_eager, leaf, names, raw_sin

both_ways = pytest.mark.parametrize("dynamic", [False, True])


@pytest.mark.parametrize(("dynamic", "dropout"), [(False, 0.0), (False, 0.2), (True, 0.2)])
def test_a_transformer_layer(dynamic, dropout):
    if dynamic and torch.__version__ < "2.13":
        pytest.skip("PyTorch's own code for this layer fixes the sizes")
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=dropout, batch_first=True)
    seed = torch.randn(2, 3, 8)  # With ones, the last norm would hide all that comes before it.
    graph = opvet.backward_graph(layer, (leaf(2, 3, 8),), grad_outputs=[seed], dynamic=dynamic)
    shape = (4, 5, 8) if dynamic else (2, 3, 8)
    seeds = [torch.randn(shape)]
    with torch.no_grad():
        layer.linear1.weight.mul_(2)  # A run reads the parameters as they are then.

    assert_matches_eager(lambda x: graph(x, grad_outputs=seeds), layer, leaf(*shape), seeds=seeds)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer(kind):
    """The CPU's LSTM kernel returns its workspace only in grad mode."""
    layer = kind(3, 4)
    assert_matches_eager(opvet.backward_graph(layer, (leaf(5, 2, 3),)), layer, leaf(5, 2, 3))


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_a_kernel_sees_which_arguments_require_grad():
    """Otherwise this one leaves out the positions of the maxima, which its backward reads."""

    def fn(x):
        return torch.sparse.mm(torch.ones(2, 3).to_sparse_csr(), x, "amax")

    assert_matches_eager(opvet.backward_graph(fn, (leaf(3, 4),)), fn, leaf(3, 4))


STEPS = [
    lambda a, b: a * b,
    lambda a, b: a.tanh() + b.detach(),
    lambda a, b: (a @ b.T).softmax(-1) @ b,
    lambda a, b: torch.cat(a.chunk(2)[::-1]),
    lambda a, b: a.clone().add_(b).relu_(),
    lambda a, b: a.T.reshape(b.shape),
    lambda a, b: functional.dropout(a) - b.mean(0),
    lambda a, b: checkpoint(lambda t: functional.dropout(t).sin(), a, use_reentrant=False),
    lambda a, b: raw_sin().apply(a),
    lambda a, b: torch.where(a > b, a, torch.tensor(0.5)),
]


@hypothesis.settings(max_examples=25)
@hypothesis.given(
    st.lists(
        st.tuples(st.sampled_from(STEPS), st.integers(0), st.integers(0)), min_size=1, max_size=6
    ),
    st.booleans(),
)
def test_random_programs_on_either_layout(steps, transposed):
    def fn(*values):
        for step, i, j in steps:
            values += (step(values[-1 - i % len(values)], values[j % len(values)]),)
        return values[1:]

    graph = opvet.backward_graph(fn, (leaf(4, 3), leaf(4, 3)))
    # A dropout mask follows the layout, so only programs that draw nothing can change it.
    transposed &= "bernoulli_" not in names(graph.forward)
    assert_matches_eager(graph, fn, leaf(3, 4).T if transposed else leaf(4, 3), leaf(4, 3))


@both_ways
def test_a_function_that_takes_a_gradient_is_differentiated_again(dynamic):
    def penalty(x, w):
        (slope,) = torch.autograd.grad((x @ w).tanh().sum(), x, create_graph=True)
        return slope.square().sum()

    graph = opvet.backward_graph(penalty, (leaf(2, 3), leaf(3, 4)), dynamic=dynamic)

    assert "tanh_backward" in names(graph.forward)
    assert_matches_eager(graph, penalty, leaf(5 if dynamic else 2, 3), leaf(3, 4))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(x),
        lambda x: torch.fft.fft(x).conj().imag,
        lambda x: x * torch.tensor([1.0, 2.0, 3.0]).add_(1),
        lambda x: x.flatten().view(3, 2).as_strided((2,), (2,), 1),
        lambda x: functional.embedding(torch.tensor([1, 1]), x, sparse=True),
        lambda x: x.sgn(),
        lambda x: torch.func.jvp(lambda a: a.sin() * x, (x,), (x,))[1],
        lambda x: x,
    ],
)
def test_other_corners_of_pytorch(fn):
    graph = opvet.backward_graph(fn, (leaf(2, 3),))
    for x in (leaf(2, 3), leaf(3, 3)[1:].clone(), leaf(3, 2).T):
        assert_matches_eager(graph, fn, x)


def test_assigning_to_data_is_followed():
    def fn(x):
        y = x * 1
        y.data = x.detach().exp()
        return y * y

    assert_matches_eager(opvet.backward_graph(fn, (leaf(3),)), fn, leaf(3))


def test_the_casts_of_autocast_are_in_the_graph_and_no_others():
    def fn(a, b):
        with torch.autocast("cpu", torch.bfloat16):
            return a @ b

    args = (leaf(2, 3), leaf(3, 4))
    assert_matches_eager(opvet.backward_graph(fn, args), fn, *args)
    plain = opvet.backward_graph(torch.mm, args)
    with torch.autocast("cpu", torch.bfloat16):
        assert plain(*args)[0][0].dtype == torch.float32


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_grad_mode_of_the_caller_does_not_matter(mode):
    x = leaf(3)
    with mode():
        _, gradients = opvet.backward_graph(torch.sin, (x,))(x)
    torch.testing.assert_close(gradients, [x.cos()])


def test_keywords_default_to_those_of_the_trace():
    def fn(x, *, w, power):
        return x * w**power

    x, w = leaf(3), leaf(3)
    graph = opvet.backward_graph(fn, (x,), {"w": w, "power": 2})

    torch.testing.assert_close(graph(x)[0], [x * w**2])
    assert_matches_eager(graph, fn, x, w=leaf(3), power=2)


def test_an_argument_may_come_by_position_or_by_name():
    def fn(x, a, b):
        return x * a - b

    graph = opvet.backward_graph(fn, (leaf(3),), {"b": leaf(3), "a": leaf(3)})
    x, a, b = leaf(3), leaf(3), leaf(3)

    assert [value.name for value in graph.inputs] == ["x", "b", "a"]
    for run in (graph(x, a, b), graph(a=a, x=x, b=b)):
        torch.testing.assert_close(run, ([fn(x, a, b)], [a, -torch.ones(3), x]))
    with pytest.raises(TypeError, match="got `a` both by position and by name"):
        graph(x, a, a=a)


def test_captured_tensors_and_modules_are_read_at_each_run():
    scale, norm = torch.ones(3), nn.BatchNorm1d(3).eval()

    def fn(x):
        return norm(x) * scale

    graph = opvet.backward_graph(fn, (leaf(2, 3),))
    scale.mul_(3)
    norm.running_mean.add_(1)
    assert_matches_eager(graph, fn, leaf(2, 3))


@both_ways
def test_a_generator_goes_on_unless_the_function_seeds_it(dynamic):
    class Noise(nn.Module):
        lasting, reseeded = torch.Generator(), torch.Generator()

        def forward(self, x):
            fresh = torch.Generator().manual_seed(5)
            generators = (self.lasting, self.reseeded.manual_seed(6), fresh)
            return [x * torch.rand(3, generator=generator) for generator in generators]

    noise, x = Noise(), leaf(3)
    before = noise.lasting.get_state()
    graph = opvet.backward_graph(noise, (x,), dynamic=dynamic)
    assert torch.equal(noise.lasting.get_state(), before)
    runs = [graph(x)[0] for _ in range(2)]
    noise.lasting.set_state(before)
    torch.testing.assert_close(runs, [noise(x) for _ in range(2)])


def test_a_compiled_function_shows_its_ops():
    def fn(x):
        return x.sin() * 2

    graph = opvet.backward_graph(torch.compile(fn), (leaf(3),))
    assert names(graph.forward) == ["sin", "mul"]
    assert_matches_eager(graph, fn, leaf(3))


@both_ways
@pytest.mark.parametrize("fails", [False, True])
def test_no_trace_is_left(dynamic, fails):
    counter, outside, methods = torch.zeros(3), leaf(3), dict(vars(torch.Tensor))

    class Busy(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(3)

        def forward(self, x):
            random.random()
            counter.add_(1)
            y = functional.dropout(self.norm(x.mul_(2))) * outside
            if fails:
                raise KeyError("late")
            return y

    model, x, seed = Busy(), leaf(4, 3), torch.randn(4, 3)
    mine = [x, seed, counter, outside, *model.parameters(), *model.buffers()]

    def state():
        return [(t.detach().clone(), t._version, t.grad, t.data_ptr()) for t in mine]

    before, generator, python = state(), torch.get_rng_state(), random.getstate()
    if fails:
        with pytest.raises(KeyError, match="late"):
            opvet.backward_graph(model, (x,), dynamic=dynamic)
    else:
        graph = opvet.backward_graph(model, (x,), grad_outputs=[seed], dynamic=dynamic)
    assert not any(map(torch._C._is_cow_tensor, mine))
    assert torch.equal(torch.get_rng_state(), generator)
    assert random.getstate() == python
    assert dict(vars(torch.Tensor)) == methods
    if not fails:
        graph(x)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
