"""A shared tensor that costs memory only where it is touched."""

import torch

from labkit.world.options import whole_number
from labkit.world.storages import map_shared
from labkit.world.wire import anonymous_file


def shared_table(rows: int, dim: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """A zero-filled `rows` x `dim` tensor in shared memory, at once. Only the pages read or written take memory."""
    rows, dim = whole_number("rows", rows), whole_number("dim", dim)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch dtype such as torch.float32; got {dtype!r}.")
    size = rows * dim * dtype.itemsize
    try:
        storage = shared_storage(size)
    except (OSError, OverflowError, RuntimeError) as error:
        message = f"Cannot map a table of {rows:,} x {dim} ({size / 1e9:,.1f} GB): {error}. Use fewer rows or columns."
        raise MemoryError(message) from None
    return torch.empty(0, dtype=dtype).set_(storage, 0, (rows, dim), (dim, 1))


def shared_storage(size: int) -> torch.UntypedStorage:
    """In an anonymous file, which does not count against /dev/shm: a container's 64 MB there cannot cause a SIGBUS."""
    return map_shared(anonymous_file(size), size)
