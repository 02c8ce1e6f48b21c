"""The optimizer clears the shared model's gradients, but nobody clears the worker's own, so each push is the sum of
all so far.
"""

import torch
import torch.multiprocessing as mp
from torch import nn

RANKS = 2
KIND = "gradient"
SCRIPT = True


def push_and_pull(opt, local, shared, loss):
    opt.zero_grad()  # <- here
    loss.backward()  # <- here
    for mine, theirs in zip(local.parameters(), shared.parameters()):
        theirs._grad = mine.grad
    opt.step()  # <- here
    local.load_state_dict(shared.state_dict())


def work(rank, shared):
    torch.manual_seed(rank)
    local, opt = nn.Linear(4, 1), torch.optim.SGD(shared.parameters(), lr=0.02)
    local.load_state_dict(shared.state_dict())
    for _ in range(150):
        states = torch.randn(8, 4)
        returns = 3 * states[:, :1]
        push_and_pull(opt, local, shared, (local(states) - returns).pow(2).mean())


if __name__ == "__main__":
    torch.manual_seed(0)
    critic = nn.Linear(4, 1).share_memory()
    mp.spawn(work, args=(critic,), nprocs=RANKS)
    states = torch.randn(256, 4)
    print("value error", round((critic(states) - 3 * states[:, :1]).pow(2).mean().item(), 2))  # should be 0.0
