"""labkit.spawn: the user's code makes and destroys its own group, and gets the same findings."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from helpers import diagnose, healthy, ship_by_value, sources
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import labkit

ship_by_value(__name__)


def worker(rank, body, port=lambda rank: 12355, size=2):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(port(rank)))
    dist.init_process_group("gloo", rank=rank, world_size=size)
    try:
        return body(rank)
    finally:
        dist.destroy_process_group()


def train(steps, through_wrapper=True):
    torch.manual_seed(dist.get_rank())
    model = DDP(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        (model if through_wrapper else model.module)(torch.randn(2)).backward()
        optimizer.step()
    return model.module.bias.item()


def test_an_unchanged_worker():
    first, second = healthy(worker, (lambda rank: train(3),), launch=labkit.spawn, nprocs=2, join=True)
    assert first == second


def test_the_callers_model_is_trained_as_under_torchs_spawn():
    def main(rank, model):
        model(torch.ones(2)).backward()
        torch.optim.SGD(model.parameters(), lr=1).step()

    model = nn.Linear(2, 1)
    expected = model.weight.detach() - 1
    healthy(main, (model,), launch=labkit.spawn, nprocs=1)
    assert torch.equal(model.weight, expected)


def test_a_file_rendezvous_and_ranks_in_another_order(tmp_path):
    def main(index):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=1 - index, world_size=2)
        dist.broadcast(value := torch.tensor(index), 0)
        return value.item()

    assert healthy(main, launch=labkit.spawn) == [1, 1]


@pytest.mark.parametrize(
    "kind, body, ranks",
    [
        ("deadlock", lambda rank: train(2 + rank), {1}),
        ("deadlock", lambda rank: rank and dist.barrier(), {1}),
        ("deadlock", lambda rank: rank and dist.recv(torch.ones(1), 0), {1}),
        ("mismatch", lambda rank: dist.all_reduce(torch.ones(1 + rank)), {0, 1}),
        ("drift", lambda rank: train(2, through_wrapper=False), {0, 1}),
        ("error", lambda rank: (1 / rank, dist.barrier()), {0}),
        ("error", lambda rank: dist.barrier() if rank else sys.exit(0), {0}),
    ],
)
def test_findings_survive_destroy_process_group(kind, body, ranks):
    assert set(sources(diagnose(kind, worker, (body,), launch=labkit.spawn))) == ranks


def test_every_rank_may_exit_with_status_0():
    assert healthy(worker, (lambda rank: sys.exit(),), launch=labkit.spawn) == [None, None]


def test_an_exit_elsewhere_is_not_blamed_for_a_mismatch():
    def body(rank):
        group = dist.new_group([0, 1])
        dist.barrier()
        if rank == 2:
            sys.exit(0)
        dist.all_reduce(torch.ones(1 + rank), group=group)

    diagnose("mismatch", worker, (body, lambda rank: 12355, 3), launch=labkit.spawn, nprocs=3)


def test_a_port_for_each_rank():
    finding = diagnose("mismatch", worker, (int, lambda rank: 12355 + rank), launch=labkit.spawn)
    assert "same MASTER_PORT" in finding.hint


def test_a_world_size_larger_than_nprocs():
    finding = diagnose("deadlock", worker, (int, lambda rank: 12355, 3), launch=labkit.spawn)
    assert "Only 2 ranks started" in finding.hint


def test_every_process_claims_rank_0():
    finding = diagnose("mismatch", lambda rank: worker(0, int), launch=labkit.spawn)
    assert "its own rank" in finding.hint


def test_one_rank_never_makes_the_group():
    finding = diagnose("deadlock", lambda rank: rank and worker(rank, int), launch=labkit.spawn)
    assert "Every rank must call init_process_group" in finding.hint


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"args=\(value,\)"):
        labkit.spawn(worker, args=3)
    with pytest.raises(ValueError, match="labkit.World"):
        labkit.spawn(worker, join=False)
    with pytest.raises(ValueError, match="nprocs must be"):
        labkit.spawn(worker, nprocs=0)
