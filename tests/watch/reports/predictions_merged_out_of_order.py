"""The sampler deals out rows in turn, but the gathered results are merged batch by batch, so they meet the wrong
labels.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANKS = 2
KIND = "silent"


def collect(results, size):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, results)  # <- here
    return torch.vstack([item for turn in zip(*parts) for item in turn])[:size]  # <- here


def main():
    torch.manual_seed(0)
    model, x = nn.Linear(4, 3).eval(), torch.randn(64, 4)
    labels = model(x).argmax(1)
    data = TensorDataset(x)
    loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data, shuffle=False))
    results = []
    with torch.no_grad():
        for (inputs,) in loader:
            results.append(model(inputs))  # <- here
    return (collect(results, len(data)).argmax(1) == labels).float().mean().item()  # should be 1.0
