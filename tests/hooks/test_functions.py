"""What the hooks on autograd.Function record."""

import threading

import pytest
import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from tests.hooks.helpers import Cube, Square, activation, heard, hidden_writes, kinds

bound_early = Square.apply


@pytest.mark.parametrize("cls", [Square, Cube])
def test_both_styles_are_recorded_and_give_the_same_gradient(cls):
    x = activation()
    (expected,) = torch.autograd.grad(cls.apply(x).sum(), x)
    with heard() as calls:
        (gradient,) = torch.autograd.grad(cls.apply(x).sum(), x)
    assert torch.equal(gradient, expected)
    assert kinds(calls) == [f"{cls.__name__}.forward", f"{cls.__name__}.backward"]
    assert hidden_writes(calls) == []
    assert calls[1].arguments[0].name == "x"
    assert calls[1].gradients[0].shape == (4,)
    assert calls[0].location.path.endswith("helpers.py")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "call", [lambda x: bound_early(x, 1.0, True), lambda x: Cube.apply(x, True)]
)
def test_a_hidden_write_is_recorded(call, mode):
    with heard() as calls, mode():
        call(activation())
    assert hidden_writes(calls) == ["x"]


def test_mark_dirty_declares_a_write_in_both_styles():
    class Old(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

    class New(Function):
        @staticmethod
        def forward(x):
            return x.mul_(2)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.mark_dirty(inputs[0])

    with heard() as calls:
        New.apply(Old.apply(activation()))
    writes = [(w.argument, w.change, w.declared) for c in calls for w in c.effects.writes]
    assert writes == [("x", "values", True)] * 2


@pytest.mark.parametrize(
    ("result", "declared"),
    [(lambda x: x, True), (torch.t, True), (torch.detach, True), (lambda x: x.data, False)],
)
def test_an_alias_is_declared_when_autograd_knows_of_it(result, declared):
    class Returns(Function):
        @staticmethod
        def forward(ctx, x):
            return x + 1, result(x)

    with heard() as calls:
        Returns.apply(activation())
    aliases = [(a.result, a.source, a.declared) for a in calls[0].effects.aliases]
    assert aliases == [("result[1]", "x", declared)]


def test_tensors_in_containers_are_named():
    class Nested(Function):
        @staticmethod
        def forward(ctx, state, *rest):
            state["k"][1].add_(1)
            rest[1].add_(1)
            return rest[0] + 1

    with heard() as calls:
        Nested.apply({"k": [None, torch.ones(2)]}, torch.ones(2), torch.ones(2))
    assert hidden_writes(calls) == ["state['k'][1]", "rest[1]"]


def test_backward_writes_to_its_cotangent_and_saved_tensors():
    class Thrifty(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(None, x.exp())
            return x.exp()

        @staticmethod
        @once_differentiable
        def vjp(ctx, grad):
            return grad.mul_(ctx.saved_tensors[1].mul_(2))

    with heard() as calls:
        Thrifty.apply(activation()).backward(torch.ones(4))
    assert hidden_writes(calls) == ["grad", "saved_tensors[1]"]


def test_a_subclass_is_recorded_once_under_its_own_name():
    class Inherits(Square):
        pass

    class Delegates(Square):
        @staticmethod
        def forward(ctx, x):
            return Square.forward(ctx, x)

    class Mixin:
        @classmethod
        def forward(cls, ctx, x):
            return x * cls.factor

    class Mixed(Mixin, Function):
        factor = 3

    class DelegatesWithoutCtx(Cube):
        @staticmethod
        def forward(x, write=False):
            return Cube.forward(x, write)

    with heard() as calls:
        for cls in (Inherits, Delegates, DelegatesWithoutCtx):
            cls.apply(activation()).sum().backward()
        assert Mixed.apply(torch.ones(())) == 3
    names = [call.name for call in calls]
    assert names == [*["Inherits"] * 2, *["Delegates"] * 2, *["DelegatesWithoutCtx"] * 2, "Mixed"]


def test_a_function_that_calls_another_is_recorded_after_it():
    class Outer(Function):
        @staticmethod
        def forward(x):
            return Cube.apply(x)

        @staticmethod
        def setup_context(ctx, inputs, output):
            Square.apply(output)

    with heard() as calls:
        Outer.apply(activation())
    assert kinds(calls) == ["Cube.forward", "Square.forward", "Outer.forward"]


@pytest.mark.parametrize(
    ("cls", "keywords"), [(Square, {"scale": 2.0, "write": True}), (Cube, {"write": True})]
)
def test_keywords_to_apply_work_as_they_do_unhooked(cls, keywords):
    try:
        expected = cls.apply(activation(), **keywords)
    except TypeError:
        pytest.skip("this torch takes no keywords")
    with heard() as calls:
        assert torch.equal(cls.apply(activation(), **keywords), expected)
    assert hidden_writes(calls) == ["x"]


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant):
    x = torch.arange(4.0, requires_grad=True)
    with heard() as calls:
        checkpoint(
            lambda t: Cube.apply(Square.apply(t)), x, use_reentrant=reentrant
        ).sum().backward()
    assert torch.equal(x.grad, 6 * x**5)
    assert {"Square.backward", "Cube.backward"} <= set(kinds(calls))
    assert hidden_writes(calls) == []


@pytest.mark.parametrize(
    "transform",
    [torch.func.vmap, torch.func.jacrev, lambda f: torch.func.vmap(torch.func.grad(f))],
)
@pytest.mark.parametrize("write", [False, True])
def test_torch_func(transform, write):
    def run():
        return transform(lambda x: Cube.apply(x * 1, write))(torch.arange(4.0))

    expected = run()
    with heard() as calls:
        assert torch.equal(run(), expected)
    assert "Cube.forward" in kinds(calls)
    assert set(hidden_writes(calls)) == ({"x"} if write else set())


def test_second_order():
    with heard() as calls:
        assert torch.autograd.gradgradcheck(Cube.apply, (activation().double(),))
    assert hidden_writes(calls) == []


def test_threads_keep_their_calls_apart():
    inside = threading.Barrier(2, timeout=60)

    class Meets(Function):
        @staticmethod
        def forward(x, write):
            inside.wait()
            return x.add_(write) * 2

        @staticmethod
        def setup_context(ctx, inputs, output):
            inside.wait()

    with heard() as calls:
        thread = threading.Thread(target=Meets.apply, args=(torch.ones(2), 1))
        thread.start()
        Meets.apply(torch.ones(2), 0)
        thread.join()
    assert kinds(calls) == ["Meets.forward"] * 2
    assert hidden_writes(calls) == ["x"]
