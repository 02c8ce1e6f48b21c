"""What the processes of one run share: counters, locks, a queue, the weights, and room for other tensors."""

import fcntl
import io
import multiprocessing
import pickle
import threading
import time
from typing import Any

import numpy as np
import torch

from labkit.shipping.storages import reduce_typed, reduce_untyped
from labkit.world.table import shared_storage

MOST_CURVE_POINTS = 25
_LINE = 64  # bytes in a cache line
_ROUND = 1 << 36  # on the clocks of Turns, longer than any rank takes between two meetings


class Memory:
    def __init__(self, ranks: int, weights: list[torch.Tensor], repeatable: bool) -> None:
        size = sum(tensor.nbytes + _LINE for tensor in weights)
        sizes = _LINE * ranks, 8 * 3 * (MOST_CURVE_POINTS + 1), size, max(1 << 30, 16 * size)
        pipes = [multiprocessing.Pipe(duplex=False) for _ in range(1 + ranks if repeatable else 1)]
        self.__setstate__(([shared_storage(size) for size in sizes], pipes))

    def __getstate__(self) -> tuple:
        return self._state

    def __setstate__(self, state: tuple) -> None:
        (counters, previews, weights, room), (self.pipe, *self.bells) = self._state = state
        # A counter has a slot for each rank, and a rank has a cache line, so that its writes slow nobody down.
        slots = torch.empty(0, dtype=torch.int64).set_(counters).numpy().data
        self.samples, self.updates_begun, self.updates_done = slots[0::8], slots[1::8], slots[2::8]
        self.started, self.finished, self.stop, self.curve_points = slots[3::8], slots[4::8], slots[5::8], slots[6::8]
        self.clocks = slots[7::8]
        # Rows of samples, seconds and one batch's loss, for curves that grow while the run goes on.
        self.previews = torch.empty(0, dtype=torch.float64).set_(previews).numpy().reshape(-1, 3)
        self.weights, self.room = _Room(weights), _Room(room)
        self.waited = self.communicated = 0.0  # seconds that the locks and the queue have cost this process
        self.bytes_put = 0
        locks = [Lock(self, counters._get_shared_fd(), byte) for byte in range(3 + len(self.samples))]
        self.lock, self.queue_writer, self.queue_reader, *self.gates = locks  # a rank holds its gate while it updates

    def close(self) -> None:
        for reader, writer in (self.pipe, *self.bells):
            reader.close()
            writer.close()
        vars(self).clear()  # the locks refer to this object, and would keep its files open until the next collection


class _Room:
    """Only what is touched takes memory. Processes that take the same shapes in the same order get the same tensors."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage, self._used = storage, 0

    def take(self, like: torch.Tensor) -> torch.Tensor:
        start, end = self._used, self._used + like.nbytes
        if end > (size := self._storage.nbytes()):
            raise MemoryError(f"job.share has room for {size:,} bytes. Use labkit.shared_table for more.")
        self._used = -(-end // _LINE) * _LINE
        strides = torch.empty_like(like, device="meta").stride()
        return torch.empty(0, dtype=like.dtype).set_(self._storage[start:end], 0, like.shape, strides)


class Lock:
    """A byte of a file, which the kernel releases if its holder dies. multiprocessing's lock would stay held."""

    def __init__(self, memory: Memory, fd: int, byte: int) -> None:
        self._memory, self._fd, self._byte = memory, fd, byte
        self._threads, self.depth = threading.RLock(), 0  # the kernel's lock is a whole process's

    def __enter__(self) -> None:
        asked = time.monotonic()
        self._threads.acquire()
        fcntl.lockf(self._fd, fcntl.LOCK_EX, 1, self._byte)
        self.depth += 1
        self._memory.waited += time.monotonic() - asked

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        if not self.depth:
            fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, self._byte)
        self._threads.release()


class Queue:
    """Like multiprocessing's SimpleQueue, except that tensors travel as copies and so never alias the sender's."""

    def __init__(self, memory: Memory, turns: "Turns", delay: float) -> None:
        self._memory, self._turns, self._delay = memory, turns, delay
        self._reader, self._writer = memory.pipe

    def put(self, item: Any) -> None:
        began, waited = time.monotonic(), self._memory.waited
        _ByValue(data := io.BytesIO(), protocol=5).dump(item)
        if self._delay:
            time.sleep(self._delay)
        self._turns.before_write()
        with self._memory.queue_writer:
            self._writer.send_bytes(data.getbuffer())
        self._turns.after_write()
        self._memory.bytes_put += data.tell()
        self._memory.communicated += time.monotonic() - began - (self._memory.waited - waited)

    def get(self) -> Any:
        self._turns.before_get()
        with self._memory.queue_reader:
            began = time.monotonic()
            self._reader.poll(None)
            arrived = time.monotonic()
            data = self._reader.recv_bytes()
        item = pickle.loads(data)
        self._memory.waited += arrived - began
        self._memory.communicated += time.monotonic() - arrived
        return item


class _ByValue(pickle.Pickler):
    """Several times quicker on small tensors than torch's own pickling, which writes an archive for each."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.TypedStorage:
            return reduce_typed(value)
        return reduce_untyped(value, False, int) if type(value) is torch.UntypedStorage else NotImplemented


class Turns:
    """Makes a run repeatable. Each rank has a made-up clock, and only the rank whose clock is lowest may go on.

    Asynchronous workers take a seeded time for each gradient, as they would on a core each. Workers in step keep
    running side by side, and only queue up for the lock and the queue, unless their forward passes write to
    shared buffers. Until `start`, nobody waits.
    """

    def __init__(self, memory: Memory, rank: int, seed: list[int]) -> None:
        self._memory, self._rank, self._durations = memory, rank, np.random.default_rng(seed)
        self._is_on = self._is_asynchronous = self._shares_buffers = self._has_gradient_to_pay_for = False

    def start(self, asynchronous: bool, shares_buffers: bool) -> None:
        self._is_on, self._is_asynchronous, self._shares_buffers = True, asynchronous, shares_buffers
        self._move_to(0)

    def stop(self) -> None:
        self._move_to(2**63 - 1)
        self._is_on = False

    def begin_step(self) -> None:
        if self._is_asynchronous:
            self.before_update()
            self._wait()
            self._has_gradient_to_pay_for = True
        else:
            self.meet()
            if self._shares_buffers:
                self._wait()

    def before_update(self) -> None:
        if self._has_gradient_to_pay_for and not self._memory.lock.depth:
            self._has_gradient_to_pay_for = False
            self._move_to(self._memory.clocks[self._rank] + int(self._durations.integers(800, 1200)))
            self._wait()

    def before_write(self) -> None:
        if not self._memory.lock.depth:
            self.before_update()
            self._wait()

    def after_write(self) -> None:
        if not (self._is_asynchronous or self._memory.lock.depth):
            self._move_to(self._memory.clocks[self._rank] + 1)

    def before_get(self) -> None:
        if self._is_on and self._is_asynchronous:
            raise ValueError("With repeatable=True one asynchronous worker runs at a time, so none can wait in get().")
        self._move_to(self._memory.clocks[self._rank] // _ROUND * _ROUND + _ROUND // 2)

    def meet(self) -> None:
        """This rank is about to wait for the others, so let them all catch up."""
        self._move_to((self._memory.clocks[self._rank] // _ROUND + 1) * _ROUND)

    def _first(self) -> int:
        clocks = self._memory.clocks.tolist()
        return clocks.index(min(clocks))

    def _move_to(self, clock: int) -> None:
        if self._is_on:
            self._memory.clocks[self._rank] = clock
            while self._memory.bells[self._rank][0].poll():
                self._memory.bells[self._rank][0].recv_bytes()
            self._memory.bells[self._first()][1].send_bytes(b"")

    def _wait(self) -> None:
        while self._is_on and self._first() != self._rank:
            began, (bell, _) = time.monotonic(), self._memory.bells[self._rank]
            if bell.poll(0.1):
                bell.recv_bytes()
            self._memory.waited += time.monotonic() - began
