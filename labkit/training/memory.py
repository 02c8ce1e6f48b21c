"""The most memory that training has held in this process, or on its GPU, without what labkit and imports take.

A GPU's allocator knows its own peak. On the CPU, what malloc has handed out is sampled in a few steps, and the
system's high-water mark adds the large blocks that came and went between the samples. The resident size alone will
not do: it counts freed blocks too, which can treble it. Without glibc the CPU's peak is NaN.
"""

import contextlib
import ctypes
import gc
import math
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from labkit.watch.record import ROW_TYPE
from labkit.watch.recorder import current_recorder
from labkit.watch.ring import CAPACITY

_LARGE_BLOCK = 32 << 20  # malloc gives such a block back at once; a smaller fall may be free room that it has trimmed


class _Heap(ctypes.Structure):
    """glibc's struct mallinfo2."""

    _fields_ = [("counts", ctypes.c_size_t * 10)]


_mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
if _mallinfo:
    _mallinfo.restype = _Heap


class PeakMemory:
    def __init__(self, device: torch.device) -> None:
        self.bytes = 0.0
        self._device = device
        self._is_on_gpu = device.type == "cuda"
        self._least = math.inf
        gc.collect()
        self.restart()
        self._baseline = self._held()  # what is not training's
        self._shared = _system_sizes()[0]

    def leave_out(self, size: float) -> None:
        """So many bytes of the CPU's memory are labkit's."""
        if not self._is_on_gpu:
            self._baseline += size

    @contextlib.contextmanager
    def leaving_out(self) -> Iterator[None]:
        """Neither what this block keeps nor what it uses in passing is training's."""
        self.sample_between_steps()
        held = self._held() - self._baseline
        try:
            yield
        finally:
            self._baseline = self._held() - held
            self.restart()

    def sample(self) -> None:
        held = torch.cuda.max_memory_allocated(self._device) if self._is_on_gpu else self._held()
        self.bytes = max(held - self._baseline, self.bytes)
        self._least = min(held - self._baseline, self._least)

    def sample_between_steps(self) -> None:
        shared, passed = _system_sizes()
        self.leave_out(self._shared - shared)  # malloc does not know of shared memory, which counts too
        self._shared = shared
        self.sample()
        if passed >= _LARGE_BLOCK and not self._is_on_gpu:
            self.bytes = max(self.bytes, self._least + passed)

    def restart(self) -> None:
        """Have the GPU and the system forget their high-water marks."""
        if self._is_on_gpu:
            torch.cuda.reset_peak_memory_stats(self._device)
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")

    def begin(self) -> None:
        """Training begins, so what setting it up needed in passing is forgotten."""
        self.bytes = 0.0
        self._least = math.inf
        self.restart()

    def _held(self) -> float:
        if self._is_on_gpu:
            return torch.cuda.memory_allocated(self._device)
        if not _mallinfo:
            return math.nan
        counts = _mallinfo().counts
        return counts[4] + counts[7]  # in blocks that are mapped by themselves, and in the heap


def _system_sizes() -> tuple[int, int]:
    """This process's shared memory without the record of its calls, and how far its resident size has fallen."""
    recorder = current_recorder()
    record = min(recorder.ring.calls_made(), CAPACITY) * ROW_TYPE.itemsize if recorder else 0
    try:
        sizes = dict(re.findall(r"(VmRSS|VmHWM|RssShmem):\s+(\d+) kB", Path("/proc/self/status").read_text()))
        return 1024 * int(sizes["RssShmem"]) - record, 1024 * (int(sizes["VmHWM"]) - int(sizes["VmRSS"]))
    except (OSError, KeyError):
        return 0, 0
