"""labkit run --ranks 1. No mistake, and no finding. Answer: all step one memory, and so many evaluations overlapped
another's steps.
"""

import time

import torch
import torch.multiprocessing as mp
from torch import nn


def work(worker, model, start):
    torch.manual_seed(worker)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    start.wait()
    for epoch in range(3):
        for _ in range(20 + 15 * worker):
            x = torch.randn(16, 4)
            optimizer.zero_grad()
            (model(x) - x[:, :1]).square().mean().backward()
            optimizer.step()
            time.sleep(0.002)
        error = 0.0
        with torch.no_grad():
            for x in torch.linspace(-1, 1, 400).view(10, 10, 4):
                error += (model(x) - x[:, :1]).square().mean().item()
                time.sleep(0.004)
        print(f"epoch {epoch}: error {error:.3f}")


if __name__ == "__main__":
    mp.spawn(work, args=(nn.Linear(4, 1).share_memory(), mp.get_context("spawn").Barrier(2)), nprocs=2)
