"""What the processes of one run share: counters, locks, a queue, and room for tensors.

The locks are byte ranges of an anonymous file, which the kernel releases when their holder dies. multiprocessing's
locks would stay held, and would leave a named semaphore and a tracker process behind.
"""

import fcntl
import functools
import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from labkit.world.table import shared_storage

SAMPLES, UPDATES_BEGUN, UPDATES_DONE, FINISHED = range(4)  # a counter of each for every rank
STARTED, STOP, CURVE_POINTS = range(3)  # for the run as a whole
USER_LOCK, QUEUE_WRITER, QUEUE_READER, _FIRST_GATE = range(4)
MOST_CURVE_POINTS = 25
_LINE = 8  # counters per cache line, so that a rank's writes do not slow the others down
_ALIGNMENT = 64


class Memory:
    def __init__(self, ranks: int, model_bytes: int) -> None:
        self.ranks = ranks
        self._counters = shared_storage(8 * _LINE * (ranks + 1))
        self._previews = shared_storage(8 * 3 * (MOST_CURVE_POINTS + 1))
        self._room = shared_storage(max(1 << 30, 16 * model_bytes))  # only what is touched takes memory
        self._used = 0
        self.queue_ends = multiprocessing.Pipe(duplex=False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("counts", "previews")}

    @functools.cached_property
    def counts(self) -> memoryview:
        return torch.empty(0, dtype=torch.int64).set_(self._counters).numpy().data

    @functools.cached_property
    def previews(self) -> Any:
        """Rows of samples, seconds and the loss of one batch, for curves that grow while a run goes on."""
        return torch.empty(0, dtype=torch.float64).set_(self._previews).numpy().reshape(-1, 3)

    def add(self, counter: int, rank: int, amount: int = 1) -> None:
        self.counts[(rank + 1) * _LINE + counter] += amount

    def own(self, counter: int, rank: int) -> int:
        return self.counts[(rank + 1) * _LINE + counter]

    def total(self, counter: int) -> int:
        return sum(self.counts[_LINE + counter :: _LINE])

    def allocate_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """Processes that allocate the same shapes in the same order get the same memory."""
        start, end = self._used, self._used + tensor.nbytes
        if end > self._room.nbytes():
            raise MemoryError(
                f"job.share has room for {self._room.nbytes():,} bytes. Use labkit.shared_table for more."
            )
        self._used = -(-end // _ALIGNMENT) * _ALIGNMENT
        strides = torch.empty_like(tensor, device="meta").stride()
        return torch.empty(0, dtype=tensor.dtype).set_(self._room[start:end], 0, tensor.shape, strides)

    def acquire(self, lock: int) -> None:
        fcntl.lockf(self._counters._get_shared_fd(), fcntl.LOCK_EX, 1, lock)  # type: ignore[attr-defined]

    def release(self, lock: int) -> None:
        fcntl.lockf(self._counters._get_shared_fd(), fcntl.LOCK_UN, 1, lock)  # type: ignore[attr-defined]

    @staticmethod
    def gate(rank: int) -> int:
        """The lock that a rank holds while it updates the weights. Ranks do not hold each other up."""
        return _FIRST_GATE + rank

    @contextmanager
    def no_updates(self) -> Iterator[None]:
        for rank in range(self.ranks):
            self.acquire(self.gate(rank))
        try:
            yield
        finally:
            for rank in range(self.ranks):
                self.release(self.gate(rank))

    def close(self) -> None:
        for end in self.queue_ends:
            end.close()
