"""Random Functions and calls, judged by the linter and by the running torch."""

import inspect
import random

import pytest
import torch

import opvet
from opvet._lint.flow import operations
from opvet._lint.rules import unset_attribute


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


def _apply_takes_keywords():
    try:
        _Probe.apply(x=torch.ones(1))
    except TypeError:
        return False
    return True


def _tuple(rng, items):
    """One of the ways to write the tuple of `items`, which are a gradient and then Nones."""
    rest = len(items) - 1
    return rng.choice(
        [
            f"({', '.join(items)},)",
            f"(g,) + (None,) * {rest}",
            f"(g, *[None] * {rest})",
            f"tuple([g] + [None for _ in range({rest})])",
            f"(g, None, None, None, None, None, None)[:{rest + 1}]",
            *["g"] * (rest == 0),
        ]
    )


def _program(rng, keywords):
    names = ["x", "flag", "p", "q"][: rng.randint(2, 4)]
    required = rng.randint(1, len(names))
    parameters = ", ".join(n if i < required else f"{n}=True" for i, n in enumerate(names))
    has_setup = rng.random() < 0.4

    def nearly(count):
        return max(1, count + rng.choice([0] * 10 + [-1, 1]))

    saved, results = rng.randint(1, 3), rng.randint(1, 2)
    keep = f"ctx.flag = flag; ctx.save_for_backward({'x, ' * saved})"
    result = "x * 2" if results == 1 else "x * 2, x * 3"
    if has_setup:
        forward = f"def forward({parameters}): return {result}\n"
        forward += f"    def setup_context(ctx, inputs, output): x, flag, *_ = inputs; {keep}"
    else:
        forward = f"def forward(ctx, {parameters}): {keep}; return {result}"
    gradients = [["g", *[None] * (nearly(nearly(len(names))) - 1)] for _ in range(2)]
    returns = [_tuple(rng, list(map(str, items))) for items in gradients]
    values = [
        "x",
        *(str(rng.random() < 0.5) for _ in range(nearly(rng.randint(required, len(names))) - 1)),
    ]
    if (has_setup or keywords) and rng.random() < 0.3:
        values.append(f"{rng.choice([*names[1:], 'other'])}=False")
    return f"""import torch
class Fn(torch.autograd.Function):
    {forward}
    def backward(ctx, g{"".join(f", h{i}" for i in range(nearly(results) - 1))}):
        {"_, " * nearly(saved)} = ctx.saved_tensors
        ctx.needs_input_grad[{rng.choice([0] * 8 + [1, 2, 3])}]
        if ctx.flag:
            return {returns[0]}
        return {returns[1]}
def run(x):
    return Fn.apply({", ".join(values)})
"""


def _failure(source):
    names = {}
    exec(source, names)
    try:
        result = names["run"](torch.ones(2, requires_grad=True))
        (result[0] if isinstance(result, tuple) else result).sum().backward()
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        return error
    return None


def test_there_is_an_error_exactly_when_torch_raises(write):
    rng, keywords = random.Random(0), _apply_takes_keywords()
    outcomes = []
    for _ in range(300):
        source = _program(rng, keywords)
        failure, report = _failure(source), opvet.lint(write("ops.py", source))
        assert report.ok == (failure is None), f"{source}\n{failure!r}\n{report}"
        outcomes.append(report.ok)
    assert 75 < sum(outcomes) < 225


def test_knows_the_attributes_that_every_ctx_has():
    ctx = _Probe.apply(torch.ones(1, requires_grad=True)).grad_fn
    known = unset_attribute.BUILT_IN
    others = [name for name in dir(ctx) if name not in known]
    assert [name for name in others if not name.startswith(unset_attribute.TORCH_PRIVATE)] == []


@pytest.mark.parametrize(
    "name", sorted(operations.VIEWS | operations.STRIDED_VIEWS | operations.SPLITS)
)
def test_a_view_is_declared_as_one(name):
    if name in ("data", "from_numpy", "numpy", "T"):
        tensor = torch.ones(2, 2)
        views = [tensor.data, tensor.T, torch.from_numpy(tensor.numpy())]
        assert {view.data_ptr() for view in views} == {tensor.data_ptr()}
    else:
        schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
        assert any("(a" in str(schema) for schema in schemas)


def test_what_is_taken_for_one_tensor_is_never_several():
    homes = (torch.Tensor, torch, torch.nn.functional)
    for name in operations.NEW_BY_FUNCTION:
        assert any(hasattr(home, name) for home in homes), name
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}"):
            assert len(schema.returns) == 1, schema
    assert all(inspect.getattr_static(torch.Tensor, name) for name in operations.NEW_BY_METHOD)
