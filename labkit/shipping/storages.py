"""How the memory of tensors and arrays travels: by descriptor exactly when it is shared, and otherwise as a copy.

A copy holds only the addresses that some tensor or array covers, so one row costs one row. Those that overlap get
one storage, so views, tied weights and `torch.from_numpy` stay together.
"""

import contextlib
import ctypes
import functools
import glob
import io
import mmap
import os
import pickle
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from labkit.world.protocol import close_all

_SMALL = 1 << 16  # bytes of a storage that is not worth trimming
_CHUNK = 1 << 22
_SHARED_MAPPING = re.compile(r"^(\w+)-(\w+) r([w-]).s (\w+) \S+ (\d+) +(.*)$", re.MULTILINE)

Place = tuple[torch.UntypedStorage, int, bool]  # where a view begins, and whether its gaps were left out


class Rebuilt:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable, *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple:
        return self._reduced


class _View(NamedTuple):
    start: int
    end: int
    address: int  # of its first element
    value: Any


class Cargo:
    """What goes with a pickle, outside it: memory to copy, and descriptors."""

    def __init__(self, to_ranks: bool) -> None:
        self.to_ranks = to_ranks
        self.fds: list[int] = []
        self.shapes: set[tuple[int, ...]] = set()
        self.unshareable: list[Any] = []  # in shared memory that no other process can open
        self._views: list[_View] = []
        self._files: dict[tuple, Rebuilt] = {}

    def __reduce__(self) -> tuple:
        return delivery, ()

    def attach(self, fd: int) -> "_Attached":
        return self.DupFd(self.duplicate_for_child(fd))

    # These two let multiprocessing take this for a process that is starting.
    def duplicate_for_child(self, fd: int) -> int:
        self.fds.append(os.dup(fd))
        return len(self.fds) - 1

    def DupFd(self, index: int) -> "_Attached":
        return _Attached(self, index)

    def close(self) -> None:
        close_all(self.fds)

    def reduce_tensor(self, tensor: torch.Tensor) -> Rebuilt:
        """Its values alone: `tensor` is plain and detached."""
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if not is_dense or not tensor.is_cpu or tensor.is_conj() or tensor.is_neg() or not tensor.numel():
            rebuild, arguments = tensor.__reduce_ex__(5)[:2]
            return Rebuilt(rebuild, *arguments)  # type: ignore[arg-type]
        self.shapes.add(tuple(tensor.shape))
        storage, address = tensor.untyped_storage(), tensor.data_ptr()
        if self.to_ranks and storage.is_shared():
            place: Any = storage, address - storage.data_ptr(), False
        elif storage.resizable() or not (place := self._mapped(tensor, address)):
            start, end = _extent(address, tensor.shape, [step * tensor.itemsize for step in tensor.stride()], tensor)
            if storage.nbytes() <= max(_SMALL, 2 * (end - start)):
                start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
            place = self._copied(_View(start, end, address, tensor))
        return Rebuilt(_tensor, place, tensor.dtype, tuple(tensor.shape), tensor.stride())

    def reduce_array(self, array: np.ndarray) -> tuple:
        self.shapes.add(array.shape)
        address, root = array.ctypes.data, array
        while isinstance(root.base, np.ndarray):
            root = root.base
        mapped = None if root.flags.owndata else self._mapped(array, address, root)
        place = mapped or self._copied(_View(*_extent(address, array.shape, array.strides, array), address, array))
        layout = place, array.dtype, array.shape, array.strides, array.flags.writeable
        if mapped and isinstance(array, np.memmap):
            return _memmap, (layout, array.filename, array.offset, array.mode)
        return _array, layout

    def reduce_storage(self, storage: torch.UntypedStorage) -> tuple:
        size = storage.nbytes()
        if storage.device.type == "meta":
            return functools.partial(torch.UntypedStorage, device="meta"), (size,)
        if self.to_ranks and size and storage.device.type == "cpu" and storage.is_shared():
            if storage.filename:
                return _from_file, (storage.filename, size)
            try:
                if (fd := storage._get_shared_fd()) >= 0:  # type: ignore[attr-defined]
                    return _from_descriptor, (self.attach(fd), size)
            except RuntimeError:  # shared under torch's file_system strategy
                return torch.UntypedStorage._new_shared_filename_cpu, storage._share_filename_cpu_()
        on_cpu = storage.cpu()
        start = on_cpu.data_ptr() if size else 0
        place = self._copied(_View(start, start + size, start, on_cpu))
        return _storage, (place, size, str(storage.device) if self.to_ranks else "cpu")

    def _copied(self, view: _View) -> Rebuilt:
        self._views.append(view)
        return Rebuilt(Delivery.place, self, len(self._views) - 1)

    def _mapped(self, value: Any, address: int, root: Any = None) -> Rebuilt | None:
        """Its place in a file that is mapped as shared, such as a memmap's. Values that come back are copies."""
        if not self.to_ranks:
            return None
        if isinstance(root, np.memmap) and root.mode != "c" and os.path.exists(root.filename or ""):
            return self._in_file(str(root.filename), root.mode != "r", root.offset + address - root.ctypes.data)
        for start, end, access, offset, inode, name in self._shared_mappings:
            if int(start, 16) <= address < int(end, 16):
                if path := name if os.path.isfile(name) else _find_open_file(name, int(inode)):
                    return self._in_file(path, access == "w", int(offset, 16) + address - int(start, 16))
                self.unshareable.append(value)
        return None

    @functools.cached_property
    def _shared_mappings(self) -> list[tuple[str, ...]]:
        maps = Path("/proc/self/maps")
        return _SHARED_MAPPING.findall(os.fsdecode(maps.read_bytes())) if maps.exists() else []

    def _in_file(self, path: str, is_writable: bool, offset: int) -> Rebuilt:
        if (path, is_writable) not in self._files:
            with open(path, "r+b" if is_writable else "rb") as file:
                self._files[path, is_writable] = Rebuilt(_map_file, self.attach(file.fileno()), is_writable)
        return Rebuilt(tuple, (self._files[path, is_writable], offset, False))

    def write(self, file: Any) -> None:
        """A table of places, and then the bytes of each storage."""
        pieces: list[tuple[int, Any]] = []  # a storage's size; and its address, or the view whose values it takes
        places = {}
        for group, end in self._overlapping():
            views = [self._views[index] for index in group]
            start = min(view.start for view in views)
            if self._is_mostly_gaps(views, end - start):
                for index, view in zip(group, views):
                    places[index] = len(pieces), 0, True
                    pieces.append((view.value.nbytes, view.value))
            else:
                places |= {index: (len(pieces), view.address - start, False) for index, view in zip(group, views)}
                pieces.append((end - start, start))
        pickle.dump(([size for size, _ in pieces], places), file)
        for size, source in pieces:
            if isinstance(source, int):
                file.write(_memory(source, size))
            elif isinstance(source, np.ndarray):
                file.write(source.tobytes())
            else:
                dense = source.contiguous()
                file.write(_memory(dense.data_ptr(), size))

    def _overlapping(self) -> Iterator[tuple[list[int], int]]:
        """The views that share memory, and where it ends; in an order that does not depend on their addresses."""
        groups: list[list[int]] = []
        ends: list[int] = []
        for index, view in sorted(enumerate(self._views), key=lambda item: item[1].start):
            if ends and view.start < ends[-1]:
                groups[-1].append(index)
                ends[-1] = max(ends[-1], view.end)
            else:
                groups.append([index])
                ends.append(view.end)
        return iter(sorted(zip(map(sorted, groups), ends)))

    def _is_mostly_gaps(self, views: list[_View], size: int) -> bool:
        """As a column is. A tensor keeps its strides on the way out, since collectives treat strides differently."""
        kinds = (np.ndarray,) if self.to_ranks else (np.ndarray, torch.Tensor)
        if size <= _SMALL or (self.to_ranks and len(views) > 1):
            return False
        return all(isinstance(view.value, kinds) for view in views) and size > 2 * sum(v.value.nbytes for v in views)


class Delivery:
    """A cargo that has arrived."""

    def __init__(self, file: Any, fds: list[int]) -> None:
        self.fds = fds
        sizes, self._places = pickle.load(file)
        self.storages = [torch.UntypedStorage(size) for size in sizes]
        for storage in self.storages:
            file.readinto(memory_of(storage))

    def place(self, index: int) -> Place:
        number, offset, is_compact = self._places[index]
        return self.storages[number], offset, is_compact


def delivery() -> Delivery:
    """Stands in a pickle for its cargo. The unpickler supplies its own in place of this function."""
    raise pickle.UnpicklingError("This pickle can only be loaded as part of its parcel.")


class _Attached(NamedTuple):
    """A parcel's n-th descriptor, in the form that multiprocessing expects."""

    cargo: Any
    number: int

    def detach(self) -> int:
        return os.dup(self.cargo.fds[self.number])


class Reader(io.RawIOBase):
    """Leaves the file's offset alone, as every rank reads it. An only reader frees the file's memory as it goes."""

    is_only_reader = False

    def __init__(self, fd: int) -> None:
        self._fd, self._position, self._freed = fd, 0, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._fd, [memoryview(buffer)[:_CHUNK]], self._position)
        self._position += count
        if self.is_only_reader and hasattr(mmap, "MADV_REMOVE") and self._position - self._freed >= _CHUNK:
            with contextlib.suppress(OSError), mmap.mmap(self._fd, _CHUNK, offset=self._freed) as done:
                done.madvise(mmap.MADV_REMOVE)
            self._freed += _CHUNK
        return count


def _extent(address: int, shape: Any, strides: Any, value: Any) -> tuple[int, int]:
    reaches = [(count - 1) * step for count, step in zip(shape, strides)]
    backwards = sum(reach for reach in reaches if reach < 0)
    return address + backwards, address + sum(reaches) - backwards + value.itemsize


def _memory(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address) if size else (ctypes.c_char * 0)()


def memory_of(storage: torch.UntypedStorage) -> Any:
    memory = _memory(storage.data_ptr(), storage.nbytes())
    memory.owner = storage
    return memory


def _find_open_file(name: str, inode: int) -> str | None:
    for path in glob.glob("/proc/self/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(path) == name and os.stat(path).st_ino == inode and os.path.isfile(path):
                return path
    return None


def _tensor(place: Place, dtype: torch.dtype, shape: tuple, strides: tuple) -> torch.Tensor:
    storage, offset, is_compact = place
    if misalignment := offset % dtype.itemsize:
        storage = storage[misalignment:]
    empty = torch.empty(0, dtype=dtype, device="cpu")
    return empty.set_(storage, offset // dtype.itemsize, shape, () if is_compact else strides)


def _array(place: Place, dtype: np.dtype, shape: tuple, strides: tuple, is_writable: bool) -> np.ndarray:
    storage, offset, is_compact = place
    memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    array = np.ndarray(shape, dtype, memory, offset, None if is_compact else strides)
    array.flags.writeable = is_writable
    return array


def _memmap(layout: tuple, filename: Any, offset: int, mode: Any) -> np.ndarray:
    array = _array(*layout).view(np.memmap)
    vars(array).update(_mmap=layout[0][0].mapping, filename=filename, offset=offset, mode=mode)
    return array


def _storage(place: Place, size: int, device: str) -> Any:
    storage, offset, _ = place
    storage = storage if storage.nbytes() == size else storage[offset : offset + size]
    return storage if device == "cpu" else storage.to(device=torch.device(device))


def _map_file(attached: _Attached, is_writable: bool) -> torch.UntypedStorage:
    with open(attached.detach(), "rb") as file, warnings.catch_warnings(action="ignore"):  # "not writable"
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_WRITE if is_writable else mmap.ACCESS_READ)
        storage = torch.frombuffer(mapping, dtype=torch.uint8).untyped_storage()
    storage.mapping = mapping  # type: ignore[attr-defined]
    return storage


def _from_file(filename: str, size: int) -> Any:
    return torch.UntypedStorage.from_file(filename, shared=True, nbytes=size)


def _from_descriptor(attached: _Attached, size: int) -> torch.UntypedStorage:
    return map_shared(attached.detach(), size)


def map_shared(fd: int, size: int) -> torch.UntypedStorage:
    """A shared storage over an open file. Closes the descriptor: torch keeps a duplicate."""
    try:
        return torch.UntypedStorage._new_shared_fd_cpu(fd, size)  # type: ignore[attr-defined]
    finally:
        os.close(fd)


def reduce_typed(storage: torch.TypedStorage) -> tuple:
    return typed, (storage._untyped_storage, storage.dtype)


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def reduce_untyped(storage: torch.UntypedStorage, *_: object) -> tuple:
    """For a pickle with no cargo: a copy on the CPU."""
    return _from_bytes, (pickle.PickleBuffer(memory_of(storage.cpu())),)


def _from_bytes(data: bytearray) -> torch.UntypedStorage:
    return torch.frombuffer(data, dtype=torch.uint8).clone().untyped_storage() if data else torch.UntypedStorage()
