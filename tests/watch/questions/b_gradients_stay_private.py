"""labkit run --ranks 1. Answer: the weights are shared and the gradients are not, so only worker 0's ever reach a
step.
"""

import torch
import torch.multiprocessing as mp
from torch import nn


def work(worker, common, optimizer):
    own = nn.Linear(3, 1, bias=False)
    for _ in range(30):
        own.load_state_dict(common.state_dict())
        own.zero_grad()
        (own(torch.eye(3)[worker]) - 5).square().sum().backward()  # <- here
        for mine, ours in zip(own.parameters(), common.parameters()):
            ours.grad = mine.grad.clone() if ours.grad is None else ours.grad + mine.grad  # <- here
        if worker == 0:
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    common = nn.Linear(3, 1, bias=False).share_memory()
    nn.init.zeros_(common.weight)
    optimizer = torch.optim.SGD(common.parameters(), lr=0.1)
    workers = [mp.Process(target=work, args=(worker, common, optimizer)) for worker in range(3)]
    for process in workers:
        process.start()
    for process in workers:
        process.join()
    print("each weight should be near 5:", common.weight.tolist())
