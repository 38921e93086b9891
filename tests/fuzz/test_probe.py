"""How `--op` learns to call an operator."""

import pytest

from opvet._fuzz.probe import probe
from opvet._model.errors import OpvetError

OPERATORS = "tests.fuzz.operators"


@pytest.mark.parametrize(
    ("name", "call", "writes", "result"),
    [
        (f"{OPERATORS}:undeclared", "ops.undeclared({})", (False,), None),
        (f"{OPERATORS}:declared", "ops.declared({})", (True,), None),
        (f"{OPERATORS}:mixed", "ops.mixed({}, 0.5, {}, flag=False)", (False, True), None),
        (f"{OPERATORS}:wrapper", "ops.wrapper({}, {})", (False, True), "[1]"),
        ("torch:ops.aten.sin_.default", "ops.ops.aten.sin_.default({})", (True,), ""),
    ],
)
def test_the_call_follows_the_schema_or_the_signature(name, call, writes, result):
    operator = probe(name)
    assert (operator.call, operator.writes, operator.result) == (call, writes, result)


def test_sizes_and_shapes_are_tried():
    wrapper, sine = probe(f"{OPERATORS}:wrapper"), probe("torch:ops.aten.sin.default")
    assert (wrapper.any_rows, wrapper.elementwise) == (False, False)
    assert (sine.any_rows, sine.elementwise) == (True, True)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("torch.sin", "takes module:name"),
        ("no_such_module:f", "cannot load .* ModuleNotFoundError"),
        (f"{OPERATORS}:absent", "cannot load .* AttributeError"),
        (f"{OPERATORS}:number", "not callable"),
        (f"{OPERATORS}:tensorless", "takes no tensor"),
        (f"{OPERATORS}:needs_text", "needs a str for `mode`"),
        (f"{OPERATORS}:rejecting", "raised TypeError: bfloat16 only"),
        (f"{OPERATORS}:noisy", "two answers"),
        ("torch:sin", "no signature"),
    ],
)
def test_an_operator_that_cannot_be_woven_in_is_refused(name, words):
    with pytest.raises(OpvetError, match=words):
        probe(name)
