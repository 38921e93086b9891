"""The hooks on autograd.Function change nothing else, and leave no trace."""

import contextlib
import gc
import inspect
import weakref

import pytest
import torch
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction

from tests.hooks.helpers import Cube, Square, activation, heard, hidden_writes, kinds


def test_an_exception_passes_through_and_emits_nothing():
    with heard() as calls:
        with pytest.raises(TypeError):
            Square.apply(torch.ones(2), "two")
        Square.apply(torch.ones(2))
    assert kinds(calls) == ["Square.forward"]


def test_methods_can_still_be_called_by_hand():
    class Stub:
        def save_for_backward(self, *tensors):
            self.saved_tensors = tensors

    with heard():
        stub, x = Stub(), torch.ones(2)
        assert torch.equal(Square.forward(stub, x, scale=3.0), x * 3)
        assert torch.equal(Square.backward(stub, x)[0], x * 6)
        assert torch.equal(Cube.forward(x=x * 2), x * 8)
        assert list(inspect.signature(Cube.forward).parameters) == ["x", "write"]
        result = Square.apply(activation())
        assert Square.backward(result.grad_fn, grad=torch.ones(4))[0].tolist() == [2, 4, 6, 8]


def test_a_backward_whose_forward_was_not_seen():
    y = Square.apply(activation())
    with heard() as calls:
        y.sum().backward()
    assert kinds(calls) == ["Square.backward"]
    assert calls[0].arguments is None


def test_listeners_nest():
    with heard() as outer:
        with heard() as inner:
            Square.apply(activation())
        Cube.apply(activation())
    assert (kinds(inner), kinds(outer)) == (["Square.forward"], ["Square.forward", "Cube.forward"])


def test_removal_leaves_every_class_as_it_was():
    classes = (Function, BackwardCFunction, Square, Cube)
    before = [dict(vars(cls)) for cls in classes]
    with pytest.raises(KeyError), heard() as calls:

        class Late(Square):
            @staticmethod
            def forward(ctx, x):
                return x + 1

        class Borrows(Function):
            forward = staticmethod(Square.forward)

        Late.apply(activation())
        Borrows.apply(activation())
        raise KeyError
    Borrows.apply(Late.apply(activation()))
    assert kinds(calls) == ["Late.forward", "Borrows.forward"]
    assert [dict(vars(cls)) for cls in classes] == before
    assert type(vars(Late)["forward"]) is staticmethod


def test_a_method_that_the_program_replaces_stays_replaced():
    class Patched(Function):
        @staticmethod
        def forward(ctx, x):
            return x + 1

    with heard():
        Patched.forward = staticmethod(lambda ctx, x: x + 2)
    assert Patched.apply(torch.zeros(())) == 2


def test_a_function_that_was_defined_meanwhile_can_die():
    with heard():

        class Brief(Function):
            @staticmethod
            def forward(ctx, x):
                return x + 1

        Brief.apply(torch.ones(2))
        alive = weakref.ref(Brief)
        del Brief
        gc.collect()
        assert alive() is None


@pytest.mark.parametrize("breaks", [False, True])
def test_torch_compile_sees_the_same_graphs(breaks):
    class Traced(Function):
        @staticmethod
        def forward(ctx, x):
            y = x.sin()
            if breaks:
                torch._dynamo.graph_break()
            ctx.save_for_backward(x)
            return y * 2

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0].cos()

    def graphs(*scopes):
        found = []

        def backend(graph, inputs):
            found.append([node.op for node in graph.graph.nodes])
            return graph

        torch.compiler.reset()
        step = torch.compile(lambda x: Traced.apply(x + 1).exp(), backend=backend)
        for scope in scopes:
            with scope():
                step(activation()).sum().backward()
        return found

    plain = contextlib.nullcontext
    assert graphs(heard, heard, plain) == graphs(plain, heard, heard) == graphs(plain)


def test_boxed_gradients():
    if not hasattr(BackwardCFunction, "apply_boxed"):
        pytest.skip("this torch has no boxed gradients")

    class Boxed(Function):
        boxed_grads_call = True

        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grads):
            return grads.pop() * 2

    x = activation()
    with heard() as calls:
        assert torch.autograd.grad(Boxed.apply(x).sum(), x)[0].tolist() == [2] * 4
    assert hidden_writes(calls) == []
