"""The parent evaluates between Hogwild rounds, which starts its OpenMP threads; the next forked workers hang."""

import torch
import torch.multiprocessing as mp
from torch import nn

RANKS = 2
KIND = "deadlock"
SCRIPT = True


def train(seed, model):
    torch.manual_seed(seed)
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(20):
        x = torch.randn(1024, 64)
        opt.zero_grad()
        nn.functional.mse_loss(model(x), x[:, :1]).backward()  # <- here
        opt.step()


if __name__ == "__main__":
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)).share_memory()
    context = mp.get_context("fork")  # <- here
    for turn in range(2):
        workers = [context.Process(target=train, args=(turn * RANKS + rank, model)) for rank in range(RANKS)]
        for worker in workers:
            worker.start()  # <- here
        for worker in workers:
            worker.join()
        with torch.no_grad():
            x = torch.randn(2048, 64)
            loss = nn.functional.mse_loss(model(x), x[:, :1])  # <- here
            print("round", turn, "loss", round(loss.item(), 1), flush=True)
