"""Where opvet's mode sees more than torch's, or raises less."""

import copy
import weakref

import pytest
import torch
from torch import nn

from opvet import SchemaCheckMode

MUTATED = "Argument x is not defined as mutable but was mutated"
ALIASING = "Argument x is not defined to alias output but was aliasing"


def _flip_a_bit(x):
    values = x if x.layout == torch.strided else x.values()
    values.data.view(-1).view(torch.uint8)[0] ^= 1


KINDS = {
    "float32": lambda x: x,
    "Parameter": nn.Parameter,
    "fp8": lambda x: x.to(torch.float8_e4m3fn),
    "complex": lambda x: x.to(torch.complex64),
    "NaN": lambda x: x * torch.nan,
    "COO": lambda x: x.to_sparse(),
    "CSR": lambda x: x.to_sparse_csr(),
    "BSC": lambda x: x.to_sparse_bsc((2, 2)),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_one_bit_is_seen_in_every_kind_of_tensor(define, kind):
    x = kind(torch.ones(4, 4))
    sound = define("(Tensor x) -> ()", lambda x: _flip_a_bit(x.clone()))
    faulty = define("(Tensor x) -> ()", _flip_a_bit)
    with SchemaCheckMode():
        sound(x)
        with pytest.raises(RuntimeError, match=MUTATED):
            faulty(x)


def test_the_sign_of_a_zero_is_seen(define):
    op = define("(Tensor x) -> Tensor", lambda x: x.neg_() + 1)
    with pytest.raises(RuntimeError, match=MUTATED), SchemaCheckMode():
        op(torch.zeros(3))


@pytest.mark.parametrize(
    ("make", "kernel"),
    [
        (torch.clone, lambda x: torch.from_numpy(x.numpy())),
        (torch.Tensor.to_sparse, lambda x: x._values()),
        (lambda x: x.to("meta"), lambda x: x[1:]),
    ],
    ids=["another storage object", "sparse", "meta"],
)
def test_hidden_aliases(define, make, kernel):
    op, x = define("(Tensor x) -> Tensor", kernel), make(torch.ones(3))
    with pytest.raises(RuntimeError, match=ALIASING), SchemaCheckMode():
        op(x)


def test_tensors_of_one_list_must_not_alias(define):
    op = define("(Tensor x) -> Tensor[]", lambda x: [x + 1] * 2)
    with pytest.raises(RuntimeError, match="Two tensors of output 0 alias"), SchemaCheckMode():
        op(torch.ones(3))


def test_a_write_beside_a_declared_one_in_the_same_storage(define):
    op = define("(Tensor(a!) out, Tensor x) -> ()", lambda out, x: _flip_a_bit(x))
    with pytest.raises(RuntimeError, match=MUTATED), SchemaCheckMode():
        op(*torch.ones(2, 3))


def test_the_error_shows_the_schema(define):
    op = define("(Tensor x) -> ()", _flip_a_bit)
    with pytest.raises(RuntimeError, match=rf"in {op.name()}\(Tensor x\)"), SchemaCheckMode():
        op(torch.ones(3))


def _model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv1d(2, 4, 3),
        nn.BatchNorm1d(4),
        nn.InstanceNorm1d(4, track_running_stats=True),
        nn.Dropout(0.0),
        nn.Flatten(),
        nn.Linear(12, 1),
    )


def _train(model, x):
    optimiser = torch.optim.AdamW(model.parameters(), foreach=True)
    model(x).square().sum().backward()
    optimiser.step()


def test_a_training_step_passes_and_is_unchanged():
    model, x = _model(), torch.randn(3, 2, 5)
    twin = copy.deepcopy(model)
    with SchemaCheckMode() as mode:
        _train(model, x)
    _train(twin, x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert ("aten::native_batch_norm", "running_mean") in mode.mutated
    assert ("aten::_foreach_addcdiv_", "input") in mode.mutated


def test_inference_mode_shows_composite_operators_and_they_pass():
    model, x = _model(), torch.randn(3, 2, 5)
    with torch.inference_mode(), SchemaCheckMode() as mode:
        model(x).to(torch.float32).type_as(x)
    assert {"aten::dropout", "aten::instance_norm"} <= set(mode.ops)


@pytest.mark.filterwarnings("ignore:Sparse", "ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    "program",
    [
        lambda x: torch.fft.fft(x.requires_grad_() * 1j).conj().abs().sum().backward(),
        lambda x: (x.to_sparse().t().coalesce().sin() * 2 @ x).sum(),
        lambda x: torch.sparse_coo_tensor([[0, 1]], x[0, :2], (3,)).coalesce().to_dense(),
        lambda x: (x.to_sparse_csr().relu() @ x).to_sparse_csc().values(),
        lambda x: torch.sparse_csr_tensor([0, 2], [0, 1], x[0, :2]).to_dense(),
        lambda x: x.to_sparse() + x.to_sparse_csr().to_sparse().to_sparse_csr().to_sparse(),
        lambda x: nn.Embedding(4, 2, sparse=True)(torch.tensor([1])).sum().backward(),
        lambda x: torch.nested.nested_tensor([x, x[:2]]).relu().unbind(),
        lambda x: torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged).sin().values(),
        lambda x: x.to("meta").t().sin().add_(1),
        lambda x: torch.func.vmap(torch.func.grad(lambda v: v.sin().sum()))(x),
        lambda x: torch.func.jvp(torch.mul, (x, x + 1), (x, x)),
    ],
)
def test_no_false_alarm(program):
    with SchemaCheckMode() as mode:
        program(torch.randn(4, 4))
    assert mode.ops


def test_modes_nest_and_can_be_entered_again():
    x, outer = torch.ones(2), SchemaCheckMode()
    with outer, SchemaCheckMode() as inner:
        x.neg_()
    with outer:
        x.abs()
    assert (outer.ops, inner.ops) == (["aten::neg_", "aten::abs"], ["aten::neg_"])
    assert outer.mutated == inner.mutated == [("aten::neg_", "input")]


def test_a_subclass_can_extend_the_dispatch():
    class Counting(SchemaCheckMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.last = func
            return super().__torch_dispatch__(func, types, list(args), kwargs)

    with Counting() as mode:
        torch.ones(2).neg_()
    assert (mode.last, mode.mutated) == (torch.ops.aten.neg_.default, [("aten::neg_", "input")])


def test_no_tensor_is_kept():
    x = torch.ones(2)
    with SchemaCheckMode():
        tensors = [weakref.ref(x), weakref.ref(x.t())]
        del x
        assert [tensor() for tensor in tensors] == [None, None]
