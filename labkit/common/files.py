"""Write a file so that a reader, or a crash, sees all of the old contents or all of the new."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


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
