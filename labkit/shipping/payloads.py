"""A payload is what crosses between two processes: a list of descriptors.

    0      an anonymous file with one or more pickles, of which the last is the value
    1      another with a header, and the memory of the tensors and arrays that are copied
    2...   shared memory, pipes and open files

The header is written last, when pickling has found out what it must say, and is read first.
"""

import contextlib
import io
import mmap
import os
import pickle
from collections.abc import Iterator
from typing import Any

from torch.utils.hooks import RemovableHandle

from labkit.common.files import anonymous_file, close_all
from labkit.shipping.cache import cached_object
from labkit.shipping.naming import cannot_send, globals_used
from labkit.shipping.pickler import Pickler
from labkit.shipping.storages import Delivery

Payload = list[int]

_CHUNK = 4_194_304  # bytes


@contextlib.contextmanager
def writing(kind: type[Pickler], dependencies: Any, roots: dict, header: dict) -> Iterator[tuple[Any, Payload]]:
    """A pickler, and the payload that is whole once the block has ended. The block may add to `roots` and `header`.

    A value that cannot be pickled is named by its path from one of the `roots`.
    """
    payload: Payload = []
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(close_all, payload)
        payload.extend(anonymous_file() for _ in range(2))
        with open(payload[0], "wb", closefd=False) as file:
            pickler = kind(file, dependencies)
            try:
                yield pickler, payload
            except Exception as error:
                if isinstance(error, (MemoryError, Warning)) or getattr(error, "errno", None):
                    raise  # the value is not to blame
                raise cannot_send(error, roots | globals_used(pickler), bool(dependencies)) from None
            finally:
                payload += pickler.attachments.fds
        with open(payload[1], "wb", closefd=False) as file:
            pickle.dump((header, RemovableHandle.next_id), file)
            pickler.attachments.write(file)
        on_failure.pop_all()


class Unpickler(pickle.Unpickler):
    """Reads a payload. One that nobody else reads gives its memory back as it goes."""

    def __init__(self, payload: Payload, is_only_reader: bool) -> None:
        self._pickles, memory = (io.BufferedReader(_Reader(fd, is_only_reader)) for fd in payload[:2])
        super().__init__(self._pickles)
        self.header, hook_ids = pickle.load(memory)
        # Otherwise the next hook made here would take the id, and so the place, of one that has travelled.
        RemovableHandle.next_id = max(RemovableHandle.next_id, hook_ids)
        self._delivery = Delivery(memory, payload[2:])

    def load_value(self) -> Any:
        while self._pickles.peek():
            value = self.load()
        return value

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return (lambda: self._delivery) if found is Delivery else found

    def persistent_load(self, reference: tuple) -> Any:
        return cached_object(reference)


class _Reader(io.RawIOBase):
    """Leaves the file's own offset alone, since all the ranks share it."""

    def __init__(self, fd: int, frees_memory: bool) -> None:
        self._fd = fd
        self._frees_memory = frees_memory and hasattr(mmap, "MADV_REMOVE")
        self._position = 0
        self._freed = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._fd, [memoryview(buffer)[:_CHUNK]], self._position)
        self._position += count
        if self._frees_memory and self._position - self._freed >= _CHUNK:
            with contextlib.suppress(OSError), mmap.mmap(self._fd, _CHUNK, offset=self._freed) as done:
                done.madvise(mmap.MADV_REMOVE)
            self._freed += _CHUNK
        return count
