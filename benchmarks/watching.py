"""What watching adds to a DDP step. Watched and unwatched launches take turns."""

import ctypes
import statistics
import time

import torch
import torch.distributed as dist
from timing import Row, rows_for
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import labkit

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Or glibc gives the activations back after each step, or not, by the luck of the heap: up to 20% either way."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_TRIM_THRESHOLD, 1 << 30)
        mallopt(M_MMAP_THRESHOLD, 1 << 25)


def seconds_per_step(rows: int, steps: int) -> float:
    keep_freed_memory()
    model = DistributedDataParallel(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    x = torch.randn(rows, 64)
    for step in range(-10, steps):
        if step == 0:
            dist.barrier()
            start = time.perf_counter()
        optimizer.zero_grad()
        model(x).pow(2).mean().backward()
        optimizer.step()
    return (time.perf_counter() - start) / steps


def step_of(rows: int, watch: bool) -> float:
    return max(labkit.run(seconds_per_step, rows, 80, watch=watch).values)


def measure() -> list[Row]:
    results = []
    for wanted, target in ((0.005, "<= 1.10"), (0.002, "<= 1.15")):
        rows = rows_for(wanted, lambda rows: statistics.median(step_of(rows, watch=False) for _ in range(3)))
        pairs = [(step_of(rows, watch=False), step_of(rows, watch=True)) for _ in range(61)]
        base = statistics.median(alone for alone, _ in pairs)
        ratio = statistics.median(seen / alone for alone, seen in pairs)
        results.append((f"a watched DDP step over an unwatched one ({base * 1e3:.1f} ms)", ratio, target))
    return results
