"""Files that are replaced whole or not at all, and files in memory that leave no name behind."""

import contextlib
import ctypes
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

_MFD_CLOEXEC = 1
# From the C library, because conda's Python is built without os.memfd_create.
_memfd_create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)


@contextlib.contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, with its permissions, if the block ends without an error.

    Unless it is `durable`, it is not flushed to the disk first, which is quicker but may not survive a power cut.
    """
    path = path.resolve()  # a link stays a link
    draft = path.with_name(f".labkit-{secrets.token_hex(8)}")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def anonymous_file(size: int = 0) -> int:
    """A file in memory that has no name, so that nothing can be left behind."""
    if _memfd_create:
        fd: int = _memfd_create(b"labkit", _MFD_CLOEXEC)
        if fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    else:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    os.ftruncate(fd, size)
    return fd


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)
