import pytest

from tests.sweep.pytorch_sweep import sweep

pytest.importorskip("expecttest", reason="op_db needs it")

# A view, a kink, a domain, an in-place buffer update, a random operator and a known fault.
OPERATORS = "diagonal,topk,acos,nn.functional.batch_norm,nn.functional.dropout,as_strided_scatter"


def test_a_few_operators(opvet_device, capsys):
    assert sweep(opvet_device, "--op", OPERATORS, "--samples", "1") == 0
    (row,) = (
        line for line in capsys.readouterr().out.splitlines() if "alias       float32" in line
    )
    assert row.split()[2] == "6"
