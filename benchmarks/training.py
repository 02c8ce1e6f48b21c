"""Whether `train`'s times are true: what it adds to a loop, and what a second rank gains."""

import dataclasses
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from timing import Row, medians
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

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


def small_convnet() -> labkit.Task:
    def model() -> nn.Module:
        convolutions = nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()
        return nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(512, 10))

    digits = labkit.tasks.digits(lr=0.1)
    train, val = (
        TensorDataset(nn.functional.interpolate(x.view(-1, 1, 8, 8), 16).repeat(2, 1, 1, 1), y.repeat(2))
        for x, y in (digits.train.tensors, digits.val.tensors)
    )
    return dataclasses.replace(digits, model=model, train=train, val=val)


def small_calls(count: int) -> float:
    values = torch.zeros(1000)
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        dist.all_reduce(values)
    return time.perf_counter() - start


def plain_rank(rank: int, folder: str, count: int, asked: Any, seconds: Any) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    while asked.get():
        seconds.put(small_calls(count))
    dist.destroy_process_group()


def gain_on_small_calls(rounds: int, count: int) -> float:
    context = multiprocessing.get_context("spawn")
    asked, seconds = context.SimpleQueue(), context.SimpleQueue()

    def plain() -> float:
        asked.put(True), asked.put(True)
        return max(seconds.get(), seconds.get())

    with tempfile.TemporaryDirectory() as folder:
        ranks = torch.multiprocessing.spawn(plain_rank, (folder, count, asked, seconds), nprocs=2, join=False)
        try:
            theirs, ours = medians(rounds, plain, lambda: max(labkit.run(small_calls, count, watch=False).values))
        finally:
            asked.put(False), asked.put(False)
        while not ranks.join():
            pass
    return theirs / ours


def measure(rounds: int = 7) -> list[Row]:
    digits, convnet = labkit.tasks.digits(lr=0.1), small_convnet()

    def seconds(strategy: str, task: labkit.Task = digits, **options: Any) -> float:
        return labkit.train(strategy, task, progress=False, **options).seconds

    def ratio(first: Callable[[], float], second: Callable[[], float], turns: int = rounds) -> float:
        return statistics.median(first() / second() for _ in range(turns))

    def hand_written(ranks: int, *arguments: Any) -> float:
        return max(labkit.run(by_hand, digits, *arguments, ranks=ranks).values)

    gain = gain_on_small_calls(rounds, 300)
    rows = [("all_reduce of 1,000 floats, unwatched: times faster than plain torch", gain, ">= 3")]
    for strategy, ranks, epochs in (("single", 1, 30), ("ddp", 2, 8)):
        cost = ratio(partial(seconds, strategy, epochs=epochs), partial(hand_written, ranks, epochs))
        rows.append((f"train({strategy!r}) over the same loop by hand, with every check", cost, "<= 1.10"))
    for strategy in ("allreduce", "ddp"):
        cost = ratio(partial(seconds, strategy), partial(seconds, strategy, watch=False), turns=6 * rounds)
        rows.append((f"{strategy} on the digits: by default over watch=False", cost, "<= 1.10"))

    for strategy in ("shared_grads", "zero", "fsdp"):
        cost = ratio(partial(seconds, strategy), partial(seconds, strategy, watch=False), turns=2 * rounds + 1)
        rows.append((f"{strategy} on the digits: by default over watch=False", cost, "<= 1.10"))

    def whole_comparison() -> float:
        start = time.perf_counter()
        runs = labkit.compare(["single", "hogwild", "allreduce", "ddp"], digits, seeds=6, progress=False).runs
        return (time.perf_counter() - start) / sum(run.seconds for same in runs.values() for run in same)

    cost = statistics.median(whole_comparison() for _ in range(min(rounds, 3)))
    rows.append(("24 runs on the digits: the whole compare call over the sum of their seconds", cost, "<= 2"))

    def gains() -> tuple[float, float]:
        plain = [hand_written(ranks, 30, digits.model().share_memory(), 32 * ranks) for ranks in (1, 2)]
        ours = [seconds("hogwild", ranks=ranks, batch_size=32 * ranks, epochs=30) for ranks in (1, 2)]
        return ours[0] / ours[1], plain[0] / plain[1]

    ours, plain = map(statistics.median, zip(*(gains() for _ in range(rounds))))
    rows.append(
        (f"Hogwild's gain from 2 workers ({ours:.2f}) over plain torch's ({plain:.2f})", ours / plain, ">= 0.95")
    )

    on_convnet = partial(seconds, task=convnet, batch_size=128, epochs=1)
    gain = ratio(partial(on_convnet, "single"), partial(on_convnet, "ddp"))
    rows.append(("ddp on a small convnet, 2 ranks: times faster than single", gain, ">= 1.4"))

    def whole_call(epochs: int) -> float:
        start = time.perf_counter()
        training = on_convnet("ddp", epochs=epochs)
        return (time.perf_counter() - start) / training

    epochs = max(1, round(2 / on_convnet("ddp")))
    cost = statistics.median(whole_call(epochs) for _ in range(min(rounds, 3)))
    return [*rows, ("the whole train call on that net, over its 2 s of training", cost, "<= 2")]
