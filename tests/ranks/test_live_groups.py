"""`check` in a process that is itself a rank. Its group is a fake one, and sends nothing."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import opvet
from tests.ranks.kit import R, S, function, randn, summed
from tests.support.reports import check, codes, row


@pytest.fixture
def mesh():
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_plain_check_stops_before_a_collective_is_sent(mesh, phase):
    sent = []

    def reduced(x, group=None):
        sent.append(x := summed(x, group=group))
        return x

    fn = function(*(reduced if phase == one else torch.clone for one in ("forward", "backward")))
    with pytest.raises(ValueError, match=r"`all_reduce` at .*kit.py.* of 2 ranks.*opvet.sharded"):
        opvet.check(fn, (randn(4, 3),))
    assert not sent
    alone = dist.new_group([0])
    assert (
        check(lambda x: reduced(x, alone), randn(4, 3, grad=False), only=["mutation"]).ok and sent
    )


@pytest.mark.parametrize("slope", [2, 3])
def test_dtensors_get_a_verdict(mesh, slope):
    weight = DTensor.from_local(randn(3, grad=False), mesh, [R]).requires_grad_()
    double = function(lambda x: x * 2, lambda grad: grad * slope)

    def layer(x):
        return double(x * x * weight).redistribute(mesh, [R])

    x = DTensor.from_local(randn(3, 3, grad=False), mesh, [S]).requires_grad_()
    report = check(layer, x, only=["reference"], reference=lambda x: x * x * weight * 2)
    assert codes(report) == [("error", "reference-mismatch")] * (slope == 3)
    assert slope == 3 or "the gradient of weight" in row(report, "reference").detail
    assert "`x`: the other ranks' shards are made up" in report.domain[-1]
    assert dist.get_backend() == "fake" and x.grad is None


def test_a_saved_dtensor_is_not_taken_for_an_unversioned_tensor(mesh):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    x = DTensor.from_local(randn(3, 3, grad=False), mesh, [S]).requires_grad_()
    report = check(Square, x, only=["backward"])
    assert codes(report) == []
    assert any("the version check: a DTensor" in result.detail for result in report.results)
