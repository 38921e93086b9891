"""What a sharded function takes and returns."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Shard
from torch.testing import assert_close

import opvet
from tests.ranks.kit import P, R, S, check, function, randn, summed
from tests.support.reports import codes


def assert_same_function(ours, theirs, *leaves):
    def answer(fn):
        results = [r for r in torch.utils._pytree.tree_leaves(fn()) if torch.is_tensor(r)]
        loss = sum((r * randn(*r.shape, 1, grad=False)[..., 0]).sum() for r in results)
        return results, torch.autograd.grad(loss, leaves)

    assert_close(answer(ours), answer(theirs))


def test_keywords_several_results_and_uneven_and_empty_shards():
    def stats(x, *, scale, name=None):
        return {"scaled": x * scale, "total": x.sum(0), "name": name}

    placed = {"in_placements": {"x": S, "scale": R}, "out_placements": (S, P, None)}
    scale = randn(3)
    with opvet.sharded(stats, 3, **placed, in_grad_placements={"scale": P}) as op:
        for x in (randn(7, 3), randn(2, 3)):
            assert op(x, scale=scale, name="a")["name"] == "a"
            assert_same_function(*(partial(fn, x, scale=scale) for fn in (op, stats)), x, scale)
        with pytest.raises(TypeError, match="`name` is a tensor, and in_placements has none"):
            op(x, scale=scale, name=x)
        with pytest.raises(ValueError, match=r"`x` is placed as Shard\(0\), and has 0 dimensions"):
            op(x.sum(), scale=scale)
        with pytest.raises(RuntimeError, match=r"on all ranks, at .*test_calls.py:\d+: The size"):
            op(randn(6, 2), scale=scale)
    with pytest.raises(RuntimeError, match="only inside the `with` block"):
        op(x, scale=scale)


def test_a_closures_tensors_and_a_modules_are_inputs_and_unplaced_gradients_are_inferred():
    linear, gain = torch.nn.Linear(3, 4), randn(4)

    def layer(x):
        return linear(x) * gain

    x = randn(6, 3)
    with opvet.sharded(layer, 2, in_placements=(S,), out_placements=(S,)) as op:
        with torch.no_grad():
            gain += 1  # After the ranks have been forked.
        assert_same_function(lambda: op(x), lambda: layer(x), x, gain, linear.weight)
        report = opvet.check(op, (x,), only=["reference"], vary=False)
    assert "the gradient of gain" in report.results[-1].detail
    assert any("`gain` differs between the ranks" in line for line in report.domain)


def test_a_mesh_of_two_dimensions_with_subgroups_and_functional_collectives():
    def matmul(x, weight):
        group = init_device_mesh("cpu", (2, 2)).get_group(1)
        return function(lambda y: funcol.all_reduce(y, "sum", group), torch.clone)(x @ weight)

    placed = {"in_placements": ([S, Shard(1)], [R, S]), "out_placements": [S, R]}
    x, weight = randn(5, 4), randn(4, 3)
    with opvet.sharded(matmul, 4, **placed, in_grad_placements=(None, [P, S])) as op:
        assert_same_function(lambda: op(x, weight), lambda: x @ weight, x, weight)
        report = opvet.check(op, (x, weight), only=["reference"], vary=["ranks"])
    assert "on one rank it raises" in report.results[-1].detail
    assert "could not tell the mesh's new shape" in report.variations[0].detail


def test_a_mean_over_ranks_a_write_and_a_result_on_the_root_alone():
    def step(x, count):
        count += 1
        rows = [torch.empty_like(x) for _ in range(2)] if dist.get_rank() == 1 else None
        dist.gather(x.detach(), rows, 1)
        return x.square().mean(), rows and torch.cat(rows)

    x, count = randn(6, 3), torch.zeros(4)
    placed = {"in_placements": (S, S), "out_placements": (Partial("avg"), R)}
    with opvet.sharded(step, 2, **placed) as op:
        assert_same_function(lambda: op(x, count), lambda: (x.square().mean(), x.detach()), x)
    assert count.tolist() == [1] * 4


def test_random_numbers_are_the_same_on_all_ranks_and_new_in_each_call():
    def dropped(x):
        return torch.nn.functional.dropout(summed(x))

    x = randn(64, grad=False)
    assert codes(check(dropped, (P,), (R,), x, only=["state"])) == []
    with opvet.sharded(dropped, 2, in_placements=(P,), out_placements=(R,)) as op:
        assert not torch.equal(op(x), op(x))
