"""labkit run --ranks 1. Answer: each worker trained a private copy, and the model that the parent scores never
changed.
"""

import torch
import torch.multiprocessing as mp
from torch import nn


def work(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(30):
        optimizer.zero_grad()
        (model(torch.randn(8, 3)) - 5).square().mean().backward()
        optimizer.step()  # <- here


if __name__ == "__main__":
    model = nn.Linear(3, 1)  # <- here
    workers = [mp.get_context("fork").Process(target=work, args=(model,)) for _ in range(2)]
    for process in workers:
        process.start()
    for process in workers:
        process.join()
    with torch.no_grad():
        print("should be near 5:", model(torch.zeros(3)).item())  # <- here
