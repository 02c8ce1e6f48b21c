"""A shared tensor that costs memory only where it is touched."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from labkit.common.files import anonymous_file
from labkit.shipping.torch_internals import map_shared, without_subclasses
from labkit.world.options import whole_number

_MOST_BYTES = 1 << 46  # half of what a 64-bit process can address


def shared_table(rows: int, dim: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A zero-filled `rows` x `dim` tensor in shared memory, at once. Only the pages read or written take memory.

    Whatever reads every row (a sum, a clone, saving it, returning it from a rank) touches every page.
    """
    rows = whole_number("rows", rows)
    dim = whole_number("dim", dim)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch dtype such as torch.float32; got {dtype!r}.")
    size = rows * dim * dtype.itemsize
    try:
        if size > _MOST_BYTES:
            raise OverflowError("it would not fit in the address space")
        storage = shared_storage(size)
    except (OSError, OverflowError, RuntimeError) as error:
        message = f"Cannot map a table of {rows:,} x {dim} ({size / 1e9:,.1f} GB): {error}. Use fewer rows or columns."
        raise MemoryError(message) from None
    return torch.empty(0, dtype=dtype).set_(storage, 0, (rows, dim), (dim, 1)).as_subclass(SharedTable)


def shared_storage(size: int) -> torch.UntypedStorage:
    """In an anonymous file, which does not count against /dev/shm: a container's 64 MB there cannot cause a SIGBUS."""
    return map_shared(anonymous_file(size), size)


def check_ids(ids: Tensor, rows: int, noun: str = "row") -> None:
    outside = ids[(ids < 0) | (ids >= rows)]
    if len(outside):
        raise IndexError(
            f"Id {int(outside[0])} is out of range for {rows:,} {noun}s. Use ids from 0 to {rows - 1}, "
            "or make the table larger."
        ) from None


class SharedTable(Tensor):
    """Names the id where torch says only "index out of range in self". What is computed from it is a plain tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        with without_subclasses():
            try:
                result = func(*args, **kwargs)
            except IndexError as error:
                if "index out of range in self" in str(error):
                    _name_the_id([*args, *kwargs.values()])
                raise
        return result.as_subclass(cls) if func is Tensor.detach else result  # as nn.Parameter demands

    def __deepcopy__(self, memo: dict) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if protocol == torch.serialization.DEFAULT_PROTOCOL:  # torch.save: the file must load without labkit
            return self._plain().__reduce_ex__(protocol)
        return _from_plain, (self._plain(),)

    def _plain(self) -> Tensor:
        values = nn.Parameter(self.data, requires_grad=False) if isinstance(self, nn.Parameter) else self.data
        return values.requires_grad_(self.requires_grad)


def _from_plain(values: Tensor) -> Tensor:
    """torch's own way to unpickle a subclass would give a parameter that is not a leaf, which no optimizer takes."""
    table: Tensor = values.detach().as_subclass(SharedTable)
    table = nn.Parameter(table, requires_grad=False) if isinstance(values, nn.Parameter) else table
    return table.requires_grad_(values.requires_grad)


def _name_the_id(arguments: list[Any]) -> None:
    tensors = [value for value in arguments if isinstance(value, Tensor)]
    table = next(tensor for tensor in tensors if isinstance(tensor, SharedTable))
    for ids in tensors:
        if ids is not table and ids.dtype in (torch.int32, torch.int64):
            check_ids(ids, len(table))
