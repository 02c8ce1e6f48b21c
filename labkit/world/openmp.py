"""LLVM's OpenMP, which conda's torch uses, keeps a file for each process and removes it only at an orderly exit."""

import contextlib
import os


def remove_marker(pid: int) -> None:
    """The file only serves to detect a second OpenMP in the same process, so a live process can do without it."""
    with contextlib.suppress(OSError):
        os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}")
