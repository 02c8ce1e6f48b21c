"""What `train` adds to a loop, and what a second Hogwild worker gains."""

import statistics
import time

import torch
import torch.distributed as dist
from timing import Row
from torch.nn.parallel import DistributedDataParallel

import labkit


def by_hand(task: labkit.Task, epochs: int, shared: torch.nn.Module | None = None, batch_size: int = 64) -> float:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = shared or (DistributedDataParallel(task.model()) if ranks > 1 else task.model())
    optimizer = task.optimizer(model.parameters())
    x, y = task.train.tensors
    task.loss(model(x[:8]), y[:8]).backward()  # `train` keeps a first step off the clock too
    optimizer.step()
    dist.barrier()
    start = time.perf_counter()
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(batch_size):
            rows = batch[rank::ranks]
            optimizer.zero_grad()
            task.loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
    return time.perf_counter() - start


def measure() -> list[Row]:
    task = labkit.tasks.digits(lr=0.1)

    def seconds(strategy: str, **options: int) -> float:
        return labkit.train(strategy, task, progress=False, **options).seconds

    results = []
    for strategy, ranks, epochs in (("single", 1, 30), ("ddp", 2, 8)):
        ratios = [
            seconds(strategy, epochs=epochs) / max(labkit.run(by_hand, task, epochs, ranks=ranks).values)
            for _ in range(15)
        ]
        results.append((f"train({strategy!r}) over the same loop by hand", statistics.median(ratios), "<= 1.10"))

    def plain(ranks: int) -> float:
        return max(labkit.run(by_hand, task, 30, task.model().share_memory(), 32 * ranks, ranks=ranks).values)

    def ours(ranks: int) -> float:
        return seconds("hogwild", ranks=ranks, batch_size=32 * ranks, epochs=30)

    gain, plain_gain = map(statistics.median, zip(*((ours(1) / ours(2), plain(1) / plain(2)) for _ in range(11))))
    return [*results, (f"Hogwild's speed-up, 2 workers over 1 (plain torch: {plain_gain:.2f})", gain, ">= 1.7")]
