"""Repaired twin of patience_reset_on_rank0_only."""

import copy

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANKS = 2
KIND = "healthy"


def main():
    torch.manual_seed(0)
    x = torch.randn(96, 4)
    y = x.sum(1, keepdim=True)
    data = TensorDataset(x[:64], y[:64])
    loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data))
    model = DDP(nn.Linear(4, 1))
    opt = torch.optim.SGD(model.parameters(), lr=0.02)
    best, best_state, stale = float("inf"), None, 0
    for epoch in range(8):
        loader.sampler.set_epoch(epoch)
        for inputs, targets in loader:
            opt.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            opt.step()
        with torch.no_grad():
            score = nn.functional.mse_loss(model(x[64:]), y[64:]).item()
        stale += 1
        if score < best:
            best, best_state, stale = score, copy.deepcopy(model.module.state_dict()), 0
        if stale >= 3:
            break
    return epoch, best_state is not None  # should be epoch 7 on all ranks
