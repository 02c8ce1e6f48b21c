"""A rank's training batches, and what they weigh in the loss.

    the seed and the epoch --> the order of the rows --> global batches --> a shard for each rank --> its weight

A shard's weight is its share of the whole batch, so each rank must know what every rank's shard weighs. It works that
out by itself, since a call for it would be counted in the strategy's time, and would hold up asynchronous workers.
"""

import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from labkit.training.plan import Plan
from labkit.training.task import CPU, fetch, is_plain, moved, seeded, weight_of
from labkit.training.weights import device_of


class Shard(NamedTuple):
    rows: np.ndarray
    samples: int  # how many of them are this rank's own
    weight: float  # the factor on its loss that makes a plain mean over the ranks right


class Feeder:
    def __init__(self, plan: Plan, rank: int, model: nn.Module) -> None:
        self._plan = plan
        self._task = plan.task
        self._rank = rank
        self._model = model
        self._device = device_of(model)
        self._epoch = 0
        self._seeds_each_fetch = False
        self._owners = None  # of each row, if the task says so
        if plan.task.split_by is not None:
            labels, positions = np.unique(np.asarray(plan.task.split_by), return_inverse=True)
            self._owners = positions * plan.workers // len(labels)
        self._weigh = self._choose_how_to_weigh()

    def shards(self, epoch: int) -> Iterator[Shard]:
        """This rank's rows of each batch. Every strategy sees the same global batches in the same order."""
        plan = self._plan
        self._epoch = epoch
        chance = np.random.default_rng([plan.seed, epoch])  # NumPy slices quicker than torch
        order = chance.integers(2**32, size=plan.rows) if self._task.draws_batches else chance.permutation(plan.rows)
        for start in range(0, plan.rows, plan.batch_size):
            batch = order[start : start + plan.batch_size]
            own = self._rows_of(self._rank, batch)
            if self._weigh is len:
                part = self._weigh(own)
                whole = self._weigh(batch)
            else:
                shards = [self._rows_of(rank, batch) for rank in range(plan.workers)]
                parts = [self._weigh(rows) if len(rows) else 0 for rows in shards]
                part = parts[self._rank]
                whole = sum(parts)
            if part:
                yield Shard(own, len(own), plan.workers if plan.probe.is_sum else plan.workers * part / whole)
            else:  # its loss would be 0 / 0, yet it has to take part: it borrows rows, at a weight of 0
                yield Shard(batch if self._task.weight else batch[:2], len(own), 0 if whole else 1)

    def batch(self, shard: Shard) -> tuple[Any, Any]:
        batch = self._fetch(shard.rows)
        return batch if self._device == CPU else moved(batch, self._device)

    def _rows_of(self, rank: int, batch: np.ndarray) -> np.ndarray:
        if self._owners is not None:
            return batch[self._owners[batch] == rank]
        workers = self._plan.workers
        return batch[math.ceil(len(batch) * rank / workers) : math.ceil(len(batch) * (rank + 1) / workers)]

    def _fetch(self, rows: np.ndarray) -> tuple[Any, Any]:
        if not self._seeds_each_fetch:
            return fetch(self._task, self._task.train, rows, self._model)
        with seeded(zlib.crc32(rows.tobytes() + f"{self._plan.seed} {self._epoch}".encode())):  # alike on every rank
            return fetch(self._task, self._task.train, rows, self._model)

    def _weigh_by_fetching(self, rows: np.ndarray) -> float:
        return weight_of(self._task, self._fetch(rows)[1], len(rows))

    def _choose_how_to_weigh(self) -> Callable[[np.ndarray], float]:
        plan, task = self._plan, self._task
        if task.weight is None or plan.workers == 1 or plan.probe.is_sum:
            return len
        if is_plain(task, task.train):
            return lambda rows: weight_of(task, task.train.tensors[1][rows], len(rows))
        if plan.probe.has_random_weights:  # as with tokens that are masked at random
            self._seeds_each_fetch = True
            return self._weigh_by_fetching
        # Otherwise the ranks share out the rows and weigh each once, before the clock starts.
        table = np.zeros(plan.rows)
        for row in range(self._rank, plan.rows, plan.workers):
            table[row] = self._weigh_by_fetching(np.array([row]))
        total = torch.from_numpy(table).to(self._device)
        dist.all_reduce(total)
        table = total.cpu().numpy()
        return lambda rows: float(table[rows].sum())
