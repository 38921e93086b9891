import pytest
import torch

from opvet import _torch_private
from opvet._model.errors import OpvetError


# Importing op_db takes seconds, and the sweep's tests do it.
@pytest.mark.parametrize("name", sorted(set(_torch_private.NAMES) - {"OP_DB"}))
def test_this_torch_has_it(name):
    assert getattr(_torch_private, name) is not None


@pytest.mark.parametrize("path", ["torch._C:_gone", "torch._gone:name"])
def test_a_moved_name_is_a_clear_error(monkeypatch, path):
    monkeypatch.setitem(_torch_private.NAMES, "moved", path)
    with pytest.raises(OpvetError, match=f"has no {path}, which opvet relies on"):
        _ = _torch_private.moved


def test_a_moved_attribute_is_a_clear_error():
    operator = torch.ops.aten.sin.default
    assert _torch_private.attribute(operator, "_schema").name == "aten::sin"
    with pytest.raises(OpvetError, match=r"has no OpOverload\._gone"):
        _torch_private.attribute(operator, "_gone")
