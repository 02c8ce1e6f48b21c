"""The scaler looks for overflow before the gradients are averaged, so a rank that saw none steps on its peer's
infinities.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANKS = 2
KIND = "drift"


def average_gradients(model):
    for p in model.parameters():
        dist.all_reduce(p.grad)
        p.grad /= dist.get_world_size()


def main():
    torch.manual_seed(0)
    x = torch.randn(64, 4)
    data = TensorDataset(x, x.sum(1, keepdim=True))
    loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data))
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    opt, scaler = torch.optim.SGD(model.parameters(), lr=0.05), torch.amp.GradScaler("cpu")
    for epoch in range(4):
        loader.sampler.set_epoch(epoch)
        for inputs, targets in loader:
            opt.zero_grad()
            with torch.autocast("cpu", dtype=torch.float16):
                loss = nn.functional.mse_loss(model(inputs), targets)
            scaler.scale(loss).backward()
            scaler.unscale_(opt)  # <- here
            average_gradients(model)  # <- here
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(opt)  # <- here
            scaler.update()
    return round(sum(p.sum().item() for p in model.parameters()), 4), scaler.get_scale()  # should be equal on all ranks
