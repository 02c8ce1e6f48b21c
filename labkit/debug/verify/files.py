"""Send a process's changes to files to a scratch folder, while it goes on seeing the user's files and its own changes.

The scratch folder stands for `/`, and at first it is a link to it. To change /data/out/last.pt, each folder on the way
is replaced by a real one that holds a link to each entry of the original:

    root/data/out/last.pt      a real file, the process's own
    root/data/out/best.pt  ->  /data/out/best.pt
    root/usr               ->  /usr

So a link is something unchanged, and removing or renaming one leaves the original alone. This file calls `posix`
wherever it needs the functions of `os` as they were.
"""

import builtins
import contextlib
import enum
import fcntl
import io
import os
import posix
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from labkit.common.patches import on_import, replace, wrap
from labkit.debug.verify import torch_internals


class Use(enum.Enum):
    READ = enum.auto()
    ENTRY = enum.auto()  # the name is made, moved or removed
    CHANGE = enum.auto()  # the contents are needed, and will be changed
    OVERWRITE = enum.auto()


# How each function uses its first arguments. None is for one that is no path.
_OS_FUNCTIONS: dict[str, list[Use | None]] = {
    "stat lstat access listdir scandir chdir listxattr": [Use.READ],
    "mkdir remove unlink": [Use.ENTRY],
    "rmdir chmod utime truncate setxattr": [Use.CHANGE],
    "rename replace": [Use.ENTRY, Use.ENTRY],
    "link": [Use.CHANGE, Use.ENTRY],
    "symlink": [None, Use.ENTRY],
}


class Diversion:
    """Making one diverts this process's writes to `folder`. Processes with the same folder see each other's."""

    def __init__(self, folder: Path, *exempt: object) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._root = f"{folder}/root"
        caches = os.environ.get("HF_HOME"), os.environ.get("XDG_CACHE_HOME"), Path.home() / ".cache"
        self._exempt = tuple(f"{path}/" for path in ("/dev", "/proc", "/sys", *caches, *exempt) if path)
        self._opened: dict[int, str] = {}  # by descriptor, for calls with a dir_fd
        self._lock = os.open(folder / "lock", os.O_CREAT | os.O_RDWR)
        with contextlib.suppress(FileExistsError):
            os.symlink("/", self._root)

        for names, uses in _OS_FUNCTIONS.items():
            for name in filter(vars(os).get, names.split()):
                self._divert(os, name, *uses)
        wrap(os, "open", self._os_open)
        wrap(io, "open", self._open)
        replace(builtins, "open", lambda _: io.open)
        wrap(tempfile, "mkdtemp", self._mkdtemp)
        self._divert(*torch_internals.SAVE, Use.OVERWRITE)
        self._divert(torch, "load", Use.READ)
        if hasattr(torch.jit, "load"):  # torch 2.16 has no TorchScript files
            self._divert(torch.jit, "load", Use.READ)
            self._divert(torch.jit.RecursiveScriptModule, "save", None, Use.OVERWRITE)
            self._divert(torch.jit.ScriptModule, "save", None, Use.OVERWRITE)
        on_import("safetensors", lambda module: self._divert(module, "serialize_file", None, Use.OVERWRITE))
        on_import("safetensors", lambda module: self._divert(module, "safe_open", Use.READ))

    def _divert(self, owner: Any, name: str, *uses: Use | None) -> None:
        def call(function: Callable, *args: Any, **kwargs: Any) -> Any:
            args += tuple(kwargs.pop(key) for key in ("path", "src", "dst", "f") if key in kwargs)
            paths = [self._resolve(path, use, kwargs.get("dir_fd")) for path, use in zip(args, uses)]
            return function(*paths, *args[len(paths) :], **kwargs)

        wrap(owner, name, call)

    def _open(self, original: Callable, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        use = Use.CHANGE if set(mode) & set("ax+") else Use.READ
        return original(self._resolve(file, Use.OVERWRITE if "w" in mode else use), mode, *args, **kwargs)

    def _os_open(self, original: Callable, path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        use = Use.CHANGE if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) else Use.READ
        descriptor = original(self._resolve(path, use, kwargs.get("dir_fd")), flags, *args, **kwargs)
        self._opened[descriptor] = self._absolute(path, kwargs.get("dir_fd"))
        return descriptor

    def _mkdtemp(self, original: Callable, suffix: Any = None, prefix: Any = None, dir: Any = None) -> str:
        """A temporary folder is a real one, which code in C can use too."""
        return original(suffix, prefix, dir or self._folder)

    def _absolute(self, path: Any, dir_fd: Any) -> str:
        joined = os.path.join(self._opened.get(dir_fd, ""), os.fsdecode(path))
        return os.path.abspath(joined).removeprefix(self._root)

    def _resolve(self, path: Any, use: Use | None, dir_fd: int | None = None) -> Any:
        """The path to use in place of this one."""
        if not use or not isinstance(path, str | bytes | os.PathLike) or not path:
            return path
        absolute = self._absolute(path, dir_fd)
        if f"{absolute}/".startswith(self._exempt):
            return path
        fcntl.lockf(self._lock, fcntl.LOCK_EX)
        try:
            found = self._follow(absolute.split("/")[1:], use)
        finally:
            fcntl.lockf(self._lock, fcntl.LOCK_UN)
        return path if found == absolute and use is Use.READ else found

    def _follow(self, parts: list[str], use: Use) -> str:
        here = self._root
        while True:
            original = _target_of(here)
            if original and use is Use.READ:
                return os.path.join(original, *parts)
            if original and (parts or use is not Use.ENTRY):
                _make_own(here, original, keep_contents=use is not Use.OVERWRITE)
            if not parts:
                return here
            here = f"{here}/{parts.pop(0)}"


def _target_of(link: str) -> str:
    """Empty if it is no link."""
    try:
        return os.path.join(os.path.dirname(link), posix.readlink(link))
    except OSError:
        return ""


def _make_own(link: str, original: str, keep_contents: bool) -> None:
    """Put a folder of links, or a copy of a file, in the place of a link."""
    try:
        names = posix.listdir(original)
    except (NotADirectoryError, FileNotFoundError):
        posix.unlink(link)
        if keep_contents and posix.access(original, os.F_OK):
            with io.FileIO(original) as source, io.FileIO(link, "w") as copy:
                shutil.copyfileobj(source, copy)
    else:
        posix.unlink(link)
        posix.mkdir(link)
        for name in names:
            posix.symlink(os.path.join(original, name), f"{link}/{name}")
