"""Forked workers, and collectives."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

import opvet
from opvet._watch.session import Session
from tests.watch.subjects import Square, define, found, note, result_of, scale

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork"),
    pytest.mark.filterwarnings("ignore:This DataLoader"),
]


class Samples(Dataset):
    def __init__(self, faulty):
        self.faulty = faulty

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return Square.apply(scale(torch.rand(3) + index, self.faulty))


def loader(faulty, **options):
    torch.manual_seed(0)
    return DataLoader(Samples(faulty), 2, num_workers=2, multiprocessing_context="fork", **options)


@pytest.mark.parametrize("faulty", [False, True])
def test_workers_findings_and_counts_come_home(faulty):
    expected = torch.cat(list(loader(faulty)))
    with opvet.watch("all", raise_exception=False) as watch:
        scale(torch.ones(1), faulty)  # The workers do not count this one again.
        assert torch.equal(torch.cat(list(loader(faulty))), expected)
    assert [note(finding, "calls") for finding in watch.report.findings] == ["9"] * faulty
    assert result_of(watch.report, "watched::scale").detail.startswith("9 calls")
    assert result_of(watch.report, "Square").detail.startswith("8 calls")


def test_a_worker_that_outlives_the_watch_still_reports():
    batches = loader(True, persistent_workers=True)
    with opvet.watch(raise_exception=False) as watch:
        list(batches)
    assert found(watch.report) == [("undeclared-mutation", "watched::scale", "x")]
    assert watch.report.findings[0].location.function == "Samples.__getitem__"


class Gathers(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad := grad.clone())
        return grad


def train(rank):
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.BatchNorm1d(256))]
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*layers), bucket_cap_mb=0.1, gradient_as_bucket_view=True
    )
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(rank)
    losses = []
    for _ in range(4):
        optimiser.zero_grad(set_to_none=False)
        loss = Gathers.apply(Square.apply(scale(model(torch.randn(8, 256))))).mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def read_during_a_collective(rank):
    """The collective cannot end before rank 0's operator has started, and ends inside it."""

    def kernel(x):
        dist.send(torch.ones(1), 1, group=signals)
        work.wait()
        return x * 2

    signals, x = dist.new_group(), torch.ones(4)
    if rank == 1:
        dist.recv(torch.ones(1), 0, group=signals)
    work = dist.all_reduce(x, async_op=True)
    if rank == 0:
        assert define("awaits(Tensor x) -> Tensor", kernel)(x).tolist() == [4] * 4
    work.wait()


def run_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    expected = train(rank)
    with Session("all") as session:
        assert train(rank) == expected
        assert session.communicators() == {"Gathers"}
        read_during_a_collective(rank)
        assert session.report().findings == []
        scale(torch.ones(2), True)
    assert found(session.report()) == [("undeclared-mutation", "watched::scale", "x")]
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_gloo_available(), reason="this torch has no gloo")
def test_two_ranks(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)
