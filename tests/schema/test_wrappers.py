import pytest
import torch
from torch.utils._pytree import tree_map_only

import opvet

aten = torch.ops.aten


class Boxed(torch.Tensor):
    """Holds `.elem`. Some of its operators break their schemas."""

    def __new__(cls, elem):
        box = torch.Tensor._make_wrapper_subclass(cls, elem.shape, elem.stride(), dtype=elem.dtype)
        box.elem = elem
        return box

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*tree_map_only(cls, lambda box: box.elem, args), **kwargs or {})
        if func is aten.mul.Tensor:
            args[0].elem = result
        elif func is aten.div.Tensor:
            args[0].elem = args[0].elem + 1
        elif func is aten.atan2.default:
            args[1].elem.add_(1)
        elif func is aten.var_mean.correction:
            result = (result[1], result[1])
        return tree_map_only(torch.Tensor, cls, result)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (torch.mul, "Argument input is not defined to alias output but was aliasing"),
        (torch.div, "Argument input is not defined as mutable but was mutated"),
        (lambda x, y: torch.var_mean(x), "Outputs 0 and 1 alias unexpectedly"),
    ],
)
def test_faults_behind_elem(either_mode, op, message):
    x, y = Boxed(torch.rand(3)), Boxed(torch.rand(3))
    with either_mode() as mode:
        x = (x.sin() + y).view(3)
        with pytest.raises(RuntimeError, match=message):
            op(x, y)
    assert mode.aliasing == [("aten::view", "input", "output_0")]


def test_a_write_into_the_elem_of_an_elem():
    x, y = Boxed(torch.rand(3)), Boxed(Boxed(torch.rand(3)))
    with pytest.raises(RuntimeError, match="other is not defined as mut"), opvet.SchemaCheckMode():
        torch.atan2(x, y)


class Scaled(torch.Tensor):
    """Stands for `(high + low) * scale`, and has only unary operators, which `kernel` does."""

    def __new__(cls, high, low, scale, kernel=None):
        self = torch.Tensor._make_wrapper_subclass(cls, high.shape, dtype=high.dtype)
        self.high, self.low, self.scale, self.kernel = high, low, scale, kernel
        return self

    def __tensor_flatten__(self):
        return ["scale", "high", "low"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return cls(*args[0].kernel(args[0]))


def _scaled(kernel=None):
    return Scaled(torch.rand(3), torch.rand(3), torch.tensor(2.0), kernel)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda x: (-x.high, x.low, x.scale + 0), "alias output"),
        (lambda x: (-x.high, x.low.neg_() + 0, x.scale + 0), "was mutated"),
        (lambda x: (x.high + 0, x.low + 0, x.scale.neg_()), "was mutated"),
    ],
)
def test_faults_behind_tensor_flatten(kernel, message):
    x = _scaled(kernel)
    with pytest.raises(RuntimeError, match=message), opvet.SchemaCheckMode():
        x.neg()


def test_a_scale_that_is_handed_on_is_no_alias():
    x = _scaled(lambda x: (-x.high, -x.low, x.scale))
    with opvet.SchemaCheckMode() as mode:
        y = x.neg()
    assert (mode.ops, mode.mutated, mode.aliasing) == (["aten::neg"], [], [])
    assert not opvet.is_alias_of(x, y)


def test_the_queries_look_into_wrappers():
    x, scaled = torch.rand(3), _scaled()
    assert opvet.is_alias_of(Boxed(Boxed(x)), x[1:])
    assert not opvet.is_alias_of(Boxed(x), Boxed(x.clone()))
    assert opvet.overlaps([scaled], Boxed(scaled.low))
