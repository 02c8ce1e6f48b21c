"""What a program does before and after its loop is no mistake, and hides none."""

import pytest
import torch
import torch.distributed as dist
from helpers import outcome, ship_by_value
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

ship_by_value(__name__)


def nothing(*_):
    pass


def train(before=nothing, between=nothing, after=nothing, wrap=DDP, is_split=True, cut=lambda x: x):
    torch.manual_seed(0)
    rows, model = torch.randn(128, 4), wrap(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    before(model, optimizer, rows)
    for x in DataLoader(rows, 8, sampler=DistributedSampler(rows) if is_split else None):
        optimizer.zero_grad()
        model(cut(x)).square().mean().backward()
        between(optimizer)
        optimizer.step()
    after(model)


def sharded(model):
    return fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))


def baseline(model, _, rows):
    for x in DataLoader(rows, 8):
        model(x)


def statistics_and_a_later_head(_, optimizer, rows):
    optimizer.add_param_group({"params": (head := nn.Linear(1, 1)).parameters(), "keeps": head})
    dist.all_gather([torch.empty(2, 4) for _ in range(2)], rows[:2])


def rank_0_loads(model, *_):
    if dist.get_rank() == 0:
        model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})


def rank_0_loads_and_all_score(model):
    rank_0_loads(model)
    dist.all_reduce(model.module(torch.ones(4)).detach())


CASES = {
    "a baseline on every rank": ({"before": baseline}, []),
    "a baseline, and no sampler": ({"before": baseline, "is_split": False}, ["data"]),
    "left in eval mode": ({"before": lambda model, *_: model.eval()}, []),
    "left in eval mode, and no sampler": ({"before": lambda model, *_: model.eval(), "is_split": False}, ["data"]),
    "FSDP on slices": ({"wrap": sharded, "is_split": False, "cut": lambda x: x.chunk(2)[dist.get_rank()]}, []),
    "FSDP, and no sampler": ({"wrap": sharded, "is_split": False}, ["data"]),
    "a gather that is no part of the loop": ({"before": statistics_and_a_later_head}, []),
    "zeroed before the step": ({"between": lambda optimizer: optimizer.zero_grad(set_to_none=False)}, ["gradient"]),
    "rank 0 tests its best weights": ({"after": rank_0_loads}, []),
    "rank 0 exports in half precision": ({"after": lambda model: dist.get_rank() or model.module.half()}, []),
    "rank 0 alone resumes": ({"before": rank_0_loads}, ["drift"]),
    "the ranks score different weights": ({"after": rank_0_loads_and_all_score}, ["drift"]),
}


@pytest.mark.parametrize("name", CASES)
def test_around_the_loop(name, capfd):
    options, kinds = CASES[name]
    assert [finding.kind for finding in outcome(lambda: train(**options)).findings] == kinds
    assert "switched off" not in capfd.readouterr().err
