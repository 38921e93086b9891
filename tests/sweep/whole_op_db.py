"""All of op_db. pytest collects this file only when it is named."""

import pytest

from tests.sweep.pytorch_sweep import sweep

SHARDS = 16


@pytest.mark.parametrize("shard", range(1, SHARDS + 1))
def test_op_db(opvet_device, shard):
    assert sweep(opvet_device, "--shard", f"{shard}/{SHARDS}") == 0
