"""Repaired twin of ema_copied_back_on_rank0."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANKS = 2
KIND = "healthy"


def main():
    torch.manual_seed(0)
    x = torch.randn(64, 4)
    data = TensorDataset(x, x.sum(1, keepdim=True))
    loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data))
    model = DDP(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)))
    opt = torch.optim.SGD(model.parameters(), lr=0.05)
    ema = AveragedModel(model.module, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    for epoch in range(4):
        loader.sampler.set_epoch(epoch)
        for inputs, targets in loader:
            opt.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            opt.step()
            if ema is not None:
                ema.update_parameters(model.module)
        if ema is not None:
            model.module.load_state_dict(ema.module.state_dict())
    return round(sum(p.sum().item() for p in model.parameters()), 4)  # should be equal on all ranks
