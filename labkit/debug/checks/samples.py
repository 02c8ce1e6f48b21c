"""Look at tensors at every step for a few microseconds, and remember the steps of a long run in bounded memory."""

import ctypes
import zlib
from typing import Any

import torch

from labkit.common.tensors import fingerprint, is_dense
from labkit.common.torch_internals import local_part, sparse_values

_SAMPLE_BYTES = 1024
_MOST_STEPS = 128
_GOLDEN_RATIO = 0.6180339887
_Memory = ctypes.c_char * 2**47


def window(tensor: torch.Tensor) -> memoryview:
    """All of a small tensor's memory, or evenly spaced words of a large one's. Empty unless it is on the CPU.

    It is valid only while the tensor has that memory. Any operator of torch would cost more than reading it.
    """
    tensor = local_part(tensor)
    if not (tensor.is_cpu and is_dense(tensor)) or tensor.is_nested or not tensor.data_ptr():
        return memoryview(b"")
    storage = tensor.untyped_storage()
    # Never beyond the storage, which is smaller than a tensor that was expanded, or freed by FSDP.
    size = max(0, min(tensor.nbytes, storage.data_ptr() + storage.nbytes() - tensor.data_ptr()))
    memory = memoryview(_Memory.from_address(tensor.data_ptr())).cast("B")
    if size <= _SAMPLE_BYTES:
        return memory[:size]
    return memory[: size // 8 * 8].cast("Q")[:: size // _SAMPLE_BYTES | 1]


def sample(tensor: torch.Tensor) -> bytes:
    return window(sparse_values(tensor) if tensor.is_sparse else tensor).tobytes()


def checksum(tensor: torch.Tensor) -> int:
    """Of a sample. On a GPU this waits for the device, so take it only for a step that a History wants."""
    tensor = torch.func.debug_unwrap(tensor)  # under torch.func.grad, it has no memory of its own
    return zlib.crc32(sample(tensor)) or fingerprint(tensor, exact=False)


class History(dict[int, Any]):
    """A value for each step of a short run, and for evenly spread steps of a long one: the same on every rank."""

    def __init__(self, share: float = 1.0) -> None:
        self.share = share  # of the steps after the first few, which it wants

    def wants(self, step: int) -> bool:
        # With a fixed stride, it could meet the same batch in every epoch.
        return step * _GOLDEN_RATIO % 1 < self.share or step <= 16

    def add(self, step: int, value: Any) -> None:
        self[step] = value
        if len(self) > _MOST_STEPS:
            self.share /= 2
            for old in list(self):
                if not self.wants(old):
                    del self[old]
