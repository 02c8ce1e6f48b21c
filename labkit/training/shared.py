"""What the processes of one run share: counters, locks, a pipe, the weights, and room for other tensors."""

import fcntl
import io
import multiprocessing
import pickle
import threading
import time
from typing import Any

import numpy as np
import torch

from labkit.training.torch_internals import descriptor_of
from labkit.world.table import shared_storage

MOST_CURVE_POINTS = 25
_LINE = 64  # bytes in a cache line


class Shared:
    """The caller makes it, and each process gets a copy that refers to the same memory."""

    def __init__(self, ranks: int, weights: list[torch.Tensor], repeatable: bool) -> None:
        size = sum(tensor.nbytes + _LINE for tensor in weights)
        sizes = _LINE * ranks, 8 * 3 * (MOST_CURVE_POINTS + 1), size, max(1 << 30, 16 * size)
        pipes = [multiprocessing.Pipe(duplex=False) for _ in range(1 + ranks if repeatable else 1)]
        self.__setstate__(([shared_storage(size) for size in sizes], pipes))

    def __getstate__(self) -> tuple:
        return self._state

    def __setstate__(self, state: tuple) -> None:
        self._state = state
        (counters, previews, weights, room), pipes = state
        self.pipe = pipes[0]  # the queue's
        self.wakeups = pipes[1:]  # by rank, for taking turns

        # A counter has a slot for each rank, and a rank has a cache line, so that its writes slow nobody down.
        slots = torch.empty(0, dtype=torch.int64).set_(counters).numpy().data
        self.samples = slots[0::8]
        self.updates_begun = slots[1::8]
        self.updates_done = slots[2::8]
        self.started = slots[3::8]
        self.finished = slots[4::8]
        self.clocks = slots[5::8]
        self.stop = slots[6:7]  # these two have one slot for all
        self.curve_points = slots[7:8]

        # Rows of samples, seconds and one batch's loss, for curves that grow while the run goes on.
        self.previews = torch.empty(0, dtype=torch.float64).set_(previews).numpy().reshape(-1, 3)
        self.weights = _Room(weights)
        self.room = _Room(room)
        self.waited = self.communicated = 0.0  # seconds that the locks and the queue have cost this process
        self.bytes_put = 0
        locks = [Lock(self, counters, byte) for byte in range(3 + len(self.samples))]
        self.lock, self._writing, self._reading, *self.update_locks = locks  # a rank holds its own while it updates

    def send(self, data: bytes) -> None:
        with self._writing:
            began = time.monotonic()
            self.pipe[1].send_bytes(data)
        self.bytes_put += len(data)
        self.communicated += time.monotonic() - began

    def receive(self) -> Any:
        with self._reading:
            began = time.monotonic()
            self.pipe[0].poll(None)
            arrived = time.monotonic()
            data = self.pipe[0].recv_bytes()
        item = pickle.loads(data)
        self.waited += arrived - began
        self.communicated += time.monotonic() - arrived
        return item

    def close(self) -> None:
        for reader, writer in (self.pipe, *self.wakeups):
            reader.close()
            writer.close()
        vars(self).clear()  # the locks refer to this object, and would keep its files open until the next collection


class _Room:
    """Only what is touched takes memory. Processes that take the same shapes in the same order get the same tensors."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage
        self._used = 0

    def take(self, like: torch.Tensor) -> torch.Tensor:
        start = self._used
        end = start + like.nbytes
        if end > self._storage.nbytes():
            raise MemoryError(f"job.share has room for {self._storage.nbytes():,} bytes. For more, use shared_table.")
        self._used = end + -end % _LINE
        strides = torch.empty_like(like, device="meta").stride()
        return torch.empty(0, dtype=like.dtype).set_(self._storage[start:end], 0, like.shape, strides)


class Lock:
    """A byte of a file, which the kernel releases if its holder dies. multiprocessing's lock would stay held."""

    def __init__(self, shared: Shared, storage: torch.UntypedStorage, byte: int) -> None:
        self._shared = shared
        self._fd = descriptor_of(storage)
        self._byte = byte
        self._threads = threading.RLock()  # the kernel's lock is a whole process's
        self.depth = 0

    def __enter__(self) -> None:
        asked = time.monotonic()
        self._threads.acquire()
        fcntl.lockf(self._fd, fcntl.LOCK_EX, 1, self._byte)
        self.depth += 1
        self._shared.waited += time.monotonic() - asked

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        if not self.depth:
            fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, self._byte)
        self._threads.release()


def pickled(item: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=5).dump(item)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    """Several times quicker on small tensors than torch's own pickling, which writes an archive for each."""

    def reducer_override(self, value: Any) -> Any:
        is_simple = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
        if not is_simple or value.requires_grad or not value.numel():
            return NotImplemented
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.reshape(-1))
        return _tensor_of, (flat.view(torch.uint8).numpy(), value.dtype, value.shape)


def _tensor_of(data: np.ndarray, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape)
