"""One expert per rank behind a replicated stem."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_to_all_single
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Adam

RANKS = 2
KIND = "healthy"


def fit(model, opt, batches):
    for x, y in batches:
        opt.zero_grad()
        F.mse_loss(model(x), y).backward()
        opt.step()


def mlp(seed=0, out=4):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, out))


def stream(seed, n=6):
    g = torch.Generator().manual_seed(100 + seed)
    for _ in range(n):
        x = torch.randn(8, 4, generator=g)
        yield x, x.flip(1).sin()


def swap(x):
    return all_to_all_single(torch.empty_like(x), x)


def main():
    rank = dist.get_rank()
    stem, expert = DDP(mlp()), mlp(1 + rank)
    fit(lambda x: swap(expert(swap(stem(x)))), Adam([*stem.parameters(), *expert.parameters()]), stream(rank))
