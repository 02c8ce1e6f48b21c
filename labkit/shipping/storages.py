"""How the memory of tensors and arrays travels: by descriptor if it is shared, and otherwise as a copy.

    tensor or array --> Attachments --+-- shared memory, or a mapped file --> a descriptor -------+--> Delivery
                                      +-- private memory --> a range of addresses --> its bytes --+

The pickle holds only each value's location, shape and strides. A copy holds only the addresses that some tensor or
array covers, so one row costs one row. Ranges that overlap become one storage, so views, tied weights and
`torch.from_numpy` stay together.
"""

import ctypes
import functools
import mmap
import os
import pickle
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from labkit.shipping.rebuilding import Rebuilt
from labkit.shipping.torch_internals import reduce_shared

_SMALL = 65_536  # bytes of a storage that is not worth trimming
_SHARED_MAPPING = re.compile(r"(?m)^(\w+)-(\w+) r([w-]).s (\w+) \S+ (\d+) +(.*)$")  # a line of /proc/self/maps

# A location is a storage, the offset in bytes of a value's first element, and whether the value's gaps were left out.
Location = tuple[UntypedStorage, int, bool]


class _Range(NamedTuple):
    """The private memory that one value covers."""

    start: int
    end: int
    address: int  # of its first element
    value: Any


class Attachments:
    """What goes along with a pickle: memory to copy, and descriptors, which whoever made this must close."""

    def __init__(self, to_ranks: bool) -> None:
        self.to_ranks = to_ranks
        self.fds: list[int] = []
        self.ranges: list[_Range] = []
        self.computed: list[Tensor] = []  # their graphs stay behind
        self.unshareable: list = []  # in shared memory that no other process can open
        self._files: dict[tuple, Rebuilt] = {}

    def __reduce__(self) -> tuple:
        return Delivery, ()  # the unpickler supplies its own

    def attach(self, fd: int) -> "_Descriptor":
        return self.DupFd(self.duplicate_for_child(fd))

    # These two are multiprocessing's interface to a process that is starting. Its locks and queues call them.
    def duplicate_for_child(self, fd: int) -> int:
        self.fds.append(os.dup(fd))
        return len(self.fds) - 1

    def DupFd(self, number: int) -> "_Descriptor":
        return _Descriptor(self, number)

    def reduce_values(self, tensor: Tensor) -> Rebuilt:
        """The elements of a tensor that is plain and detached."""
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            rebuild, arguments, *_ = tensor.__reduce_ex__(5)
            return Rebuilt(rebuild, *arguments)  # type: ignore[arg-type]
        tensor = tensor.resolve_conj().resolve_neg() if tensor.numel() else tensor.new_empty(tensor.shape)
        storage = tensor.untyped_storage()
        location: Any = None
        if not tensor.is_cpu or not tensor.numel() or (self.to_ranks and storage.is_shared()):
            location = storage, tensor.storage_offset() * tensor.itemsize, False
        elif not storage.resizable():  # the memory is somebody else's, such as numpy's
            location = self._mapped(tensor, tensor.data_ptr())
        if not location:
            start, end = _extent(tensor, tensor.data_ptr(), [step * tensor.itemsize for step in tensor.stride()])
            if storage.nbytes() <= max(_SMALL, 2 * (end - start)):
                start = storage.data_ptr()
                end = start + storage.nbytes()
            location = self._copied(start, end, tensor.data_ptr(), tensor)
        return Rebuilt(_tensor, location, tensor.dtype, tuple(tensor.shape), tensor.stride())

    def reduce_array(self, array: np.ndarray) -> tuple:
        address = array.ctypes.data
        root = root_of(array)
        if self.to_ranks and isinstance(root, np.memmap) and root.mode != "c" and os.path.exists(root.filename or ""):
            mapped = self._in_file(root.filename, root.mode != "r", root.offset + address - root.ctypes.data)
        else:
            mapped = not root.flags.owndata and self._mapped(array, address)
        location = mapped or self._copied(*_extent(array, address, array.strides), address, array)
        layout = location, array.dtype, array.shape, array.strides, array.flags.writeable
        if mapped and isinstance(array, np.memmap):
            return _memmap, (layout, array.filename, array.offset, array.mode)
        return _array, layout

    def reduce_storage(self, storage: Any) -> tuple:
        size = storage.nbytes()
        device = storage.device.type
        if device == "meta":
            return functools.partial(UntypedStorage, device=device), (size,)
        if self.to_ranks and size and device == "cpu" and storage.is_shared():
            if storage.filename:
                return functools.partial(UntypedStorage.from_file, nbytes=size), (storage.filename, True)
            return reduce_shared(storage, self.attach)
        on_cpu = storage.cpu()
        start = on_cpu.data_ptr()
        return _storage, (self._copied(start, start + size, start, on_cpu), size, self.to_ranks and storage.device)

    def _copied(self, *fields: Any) -> Rebuilt:
        self.ranges.append(_Range(*fields))
        return Rebuilt(Delivery.locate, self, len(self.ranges) - 1)

    def _mapped(self, value: Any, address: int) -> Any:
        """The value's location in a file that is mapped as shared, if it has one. What comes back is always a copy."""
        for start, end, access, offset, inode, name in self._shared_mappings:
            if int(start, 16) <= address < int(end, 16):
                for path in name, *Path("/proc/self/fd").iterdir():  # a file with no name may still be open
                    if os.path.isfile(path) and os.stat(path).st_ino == int(inode) and os.path.realpath(path) == name:
                        return self._in_file(path, access == "w", int(offset, 16) + address - int(start, 16))
                self.unshareable.append(value)
        return None

    @functools.cached_property
    def _shared_mappings(self) -> list:
        maps = Path("/proc/self/maps")
        return _SHARED_MAPPING.findall(os.fsdecode(maps.read_bytes())) if self.to_ranks and maps.exists() else []

    def _in_file(self, path: Any, is_writable: bool, offset: int) -> Any:
        key = os.stat(path).st_ino, os.path.realpath(path), is_writable
        if key not in self._files:
            with open(path, "r+b" if is_writable else "rb") as file:
                self._files[key] = Rebuilt(_map_file, self.attach(file.fileno()), is_writable)
        return self._files[key], offset, False

    def write(self, file: Any) -> None:
        """A table of locations, and then the bytes of each storage."""
        blocks: list = []
        locations = {}
        for group in self._overlapping():
            start = min(each.start for each in group.values())
            size = max(each.end for each in group.values()) - start
            if self._is_mostly_gaps([each.value for each in group.values()], size):
                for index, each in group.items():
                    locations[index] = len(blocks), 0, True
                    blocks.append(_without_gaps(each.value))
            else:
                locations |= {index: (len(blocks), each.address - start, False) for index, each in group.items()}
                blocks.append(_memory(start, size))
        pickle.dump((list(map(len, blocks)), locations), file)
        for block in blocks:
            file.write(block)

    def _overlapping(self) -> list[dict[int, _Range]]:
        """The groups of ranges that share memory, by index, in an order that does not depend on their addresses."""
        groups: list[dict] = []
        end = 0
        for index, each in sorted(enumerate(self.ranges), key=lambda item: item[1].start):
            if each.start >= end:
                groups.append({})
            groups[-1][index] = each
            end = max(end, each.end)
        return sorted(groups, key=min)

    def _is_mostly_gaps(self, values: list, size: int) -> bool:
        """As a column is. A tensor keeps its strides on the way out, since collectives treat strides differently."""
        kinds = np.ndarray if self.to_ranks else (np.ndarray, Tensor)
        if size <= _SMALL or (self.to_ranks and len(values) > 1):
            return False
        return all(isinstance(value, kinds) for value in values) and size > 2 * sum(value.nbytes for value in values)


class Delivery:
    """Attachments that have arrived."""

    def __init__(self, file: Any, fds: list[int]) -> None:
        self.fds = fds
        sizes, self._locations = pickle.load(file)
        self._storages = list(map(UntypedStorage, sizes))
        for storage in self._storages:
            file.readinto(_memory(storage.data_ptr(), storage.nbytes()))

    def locate(self, index: int) -> Location:
        number, offset, is_compact = self._locations[index]
        return self._storages[number], offset, is_compact


class _Descriptor(NamedTuple):
    """One of a payload's descriptors, in the form that multiprocessing expects."""

    owner: Any  # the Attachments, which arrive as a Delivery
    number: int

    def detach(self) -> int:
        return os.dup(self.owner.fds[self.number])


def root_of(array: Any) -> Any:
    """The array of which this one is a view."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _extent(value: Any, address: int, strides: Any) -> tuple[int, int]:
    """The first address that the value covers, and the one after its last. An array's strides may be negative."""
    reaches = [(count - 1) * step for count, step in zip(value.shape, strides)]
    backwards = sum(min(reach, 0) for reach in reaches)
    return address + backwards, address + sum(reaches) - backwards + value.itemsize


def _memory(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address) if size else bytearray()


def _without_gaps(value: Any) -> bytes:
    if isinstance(value, Tensor):
        value = value.contiguous()
        return bytes(_memory(value.data_ptr(), value.nbytes))
    return value.tobytes()


# On arrival


def _tensor(location: Location, dtype: torch.dtype, shape: tuple, strides: tuple) -> Tensor:
    storage, offset, is_compact = location
    if misalignment := offset % dtype.itemsize:
        storage = storage[misalignment:]
    empty = torch.empty(0, dtype=dtype, device=storage.device)
    return empty.set_(storage, offset // dtype.itemsize, shape, () if is_compact else strides)


def _array(location: Location, dtype: Any, shape: tuple, strides: tuple, is_writable: bool) -> np.ndarray:
    storage, offset, is_compact = location
    memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    array = np.ndarray(shape, dtype, memory, offset, None if is_compact else strides)
    array.flags.writeable = is_writable
    return array


def _memmap(layout: tuple, filename: Any, offset: int, mode: str) -> np.ndarray:
    array = _array(*layout).view(np.memmap)
    storage = layout[0][0]
    vars(array).update(_mmap=storage.mapping, filename=filename, offset=offset, mode=mode)
    return array


def _storage(location: Location, size: int, device: Any) -> Any:
    storage, offset, _ = location
    if storage.nbytes() != size:
        storage = storage[offset : offset + size]
    return storage.to(device=device) if device else storage


def _map_file(descriptor: _Descriptor, is_writable: bool) -> UntypedStorage:
    with open(descriptor.detach(), "rb") as file, warnings.catch_warnings(action="ignore"):  # "not writable"
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_WRITE if is_writable else mmap.ACCESS_READ)
        storage = torch.frombuffer(mapping, dtype=torch.uint8).untyped_storage()
    storage.mapping = mapping  # type: ignore[attr-defined]
    return storage
