"""Worker 0 scores and saves the shared model while the others still step it, so the saved weights never had that
score.
"""

import tempfile

import torch
import torch.multiprocessing as mp
from torch import nn

RANKS = 2
KIND = "race"
SCRIPT = True


@torch.no_grad()
def evaluate(model):
    batches = torch.randn(200, 32, 4, generator=torch.Generator().manual_seed(99))
    return sum(nn.functional.mse_loss(model(x), 3 * x[:, :1]).item() for x in batches) / len(batches)


def work(rank, model, path, barrier):
    torch.manual_seed(rank)
    opt, best = torch.optim.SGD(model.parameters(), lr=0.0003), float("inf")
    barrier.wait()
    for _ in range(3):
        for _ in range(200 + 400 * rank):  # shards of unequal length
            x = torch.randn(8, 4)
            opt.zero_grad()
            nn.functional.mse_loss(model(x), 3 * x[:, :1]).backward()
            opt.step()  # <- here
        if rank == 0 and (score := evaluate(model)) < best:  # <- here
            best = score
            torch.save({"score": score, "weights": model.state_dict()}, path)  # <- here


if __name__ == "__main__":
    model = nn.Linear(4, 1).share_memory()
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(work, args=(model, f"{folder}/best.pt", mp.get_context("spawn").Barrier(RANKS)), nprocs=RANKS)
        saved = torch.load(f"{folder}/best.pt")
    model.load_state_dict(saved["weights"])
    print("recorded", round(saved["score"], 4), "true", round(evaluate(model), 4))  # should be equal
