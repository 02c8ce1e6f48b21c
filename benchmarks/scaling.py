"""Ten times the work should cost at most about ten times the time and the memory."""

import dataclasses
import io
import time
import tracemalloc
from collections.abc import Callable

import psutil
import torch
import torch.distributed as dist
from timing import Row, medians, timed
from torch.utils.data import TensorDataset

import labkit


def steps(scale: int) -> None:
    labkit.train("hogwild", labkit.tasks.digits(lr=0.1), epochs=40 * scale, progress=False).plot().savefig(io.BytesIO())


def make_calls(count: int) -> float:
    value = torch.zeros(1)
    for _ in range(count):
        dist.all_reduce(value)
    return psutil.Process().memory_full_info().uss


def calls(scale: int) -> None:
    labkit.run(make_calls, 1000 * scale).timeline().savefig(io.BytesIO())


def dataset(scale: int) -> None:
    digits = labkit.tasks.digits()
    rows = TensorDataset(*(torch.cat([tensor] * 20 * scale) for tensor in digits.train.tensors))
    labkit.train("hogwild", dataclasses.replace(digits, train=rows), epochs=1, progress=False)


def returned_bytes(scale: int) -> None:
    labkit.run(lambda: torch.ones(5_000_000 * scale))


def peak_bytes(work: Callable[[int], None], scale: int) -> int:
    """In this process, as Python and NumPy allocate it. Tensors arrive through such buffers."""
    tracemalloc.start()
    work(scale)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def measure() -> list[Row]:
    results = []
    for work in (steps, calls, dataset, returned_bytes):
        name = work.__name__.replace("_", " ")
        work(1)
        small, large = medians(3, timed(lambda work=work: work(1)), timed(lambda work=work: work(10)))
        results.append((f"10x the {name}: time", large / small, "<= 11"))
        results.append((f"10x the {name}: peak memory", peak_bytes(work, 10) / peak_bytes(work, 1), "<= 11"))

    tenth, million = (labkit.run(make_calls, count, ranks=1) for count in (100_000, 1_000_000))
    results.append(
        ("a rank's memory after 1,000,000 calls over 100,000", million.values[0] / tenth.values[0], "<= 1.1")
    )
    start = time.perf_counter()
    million.timeline().savefig(io.BytesIO())
    return [*results, ("seconds to draw the timeline of a full record", time.perf_counter() - start, "<= 2")]
