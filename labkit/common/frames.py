"""Find the user's own lines in a stack, and name them as the user knows them."""

import contextlib
import enum
import functools
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

TORCH = f"{Path(torch.__file__).parent}/"
LABKIT = f"{Path(__file__).parent.parent}/"
STDLIB = sysconfig.get_path("stdlib") + "/"
_COMMAND = sysconfig.get_path("scripts") + "/labkit"
# These are somebody else's code even when they run from a checkout.
_FRAMEWORKS = {
    "accelerate",
    "deepspeed",
    "ignite",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
    "transformers",
}


MOST_FRAMES = 64  # of the user's that are kept, from the innermost on

Line = tuple[str, int, str]  # a file, the number of a line in it, and the function that it is in


class Role(enum.Enum):
    """What a file of labkit's is to a stack. One that declares none is simply labkit's own."""

    EXAMPLE = enum.auto()  # it is there to be read, so reports point at its lines as at the user's
    HOOK = enum.auto()  # it only stands between the user's code and what that code calls
    COPIER = enum.auto()  # it moves and copies the user's tensors, which is never the user's mistake


_roles: dict[str, Role] = {}  # by the beginning of a file's name


def declare(filename: str, role: Role) -> None:
    """A module calls this with its `__file__`. A package's `__init__.py` speaks for the whole package."""
    _roles[filename.removesuffix("__init__.py")] = role
    role_of.cache_clear()
    is_users.cache_clear()


@functools.cache
def role_of(filename: str) -> Role | None:
    return _roles.get(max(filter(filename.startswith, _roles), key=len, default=""))


class Place(NamedTuple):
    """A line of code and the way to it. It has its text, so that it can be shown where the file is not at hand."""

    filename: str = ""
    lineno: int = 0
    function: str = ""
    line: str = ""
    callers: tuple[tuple[str, int, str, str], ...] = ()  # the same four of the user's other frames, outermost first


@functools.lru_cache(maxsize=4096)
def _place_at(lines: tuple[Line, ...]) -> Place:
    """`lines` is a stack, innermost first."""
    texts = [(*line, linecache.getline(line[0], line[1]).rstrip()[:500]) for line in lines]
    return Place(*texts[0], callers=tuple(reversed(texts[1:])))


def line_of(frame: FrameType) -> Line:
    return frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name


def place_of(*frames: FrameType) -> Place:
    """The place of these frames, which come innermost first."""
    return _place_at(tuple(map(line_of, frames)))


@functools.cache
def package_of(filename: str) -> str:
    """The installed package that a file belongs to, wherever that is installed. Empty for any other file."""
    if installed := re.search(r".*/(?:site|dist)-packages/([^/.]+)", filename):
        return installed[1]
    top = Path(filename)
    for folder in top.parents if top.is_absolute() else ():
        if os.path.exists(folder / "__init__.py"):
            top = folder
    if top.name in _FRAMEWORKS:
        return top.name
    with contextlib.suppress(OSError):
        for listing in top.parent.glob("*.dist-info/RECORD") if top.is_absolute() else ():  # pip install --target
            if f"\n{Path(filename).relative_to(top.parent)}," in "\n" + listing.read_text(errors="replace"):
                return top.stem
    return ""


@functools.cache
def is_users(filename: str) -> bool:
    if filename.startswith(LABKIT):
        return role_of(filename) is Role.EXAMPLE
    return not (filename.startswith((TORCH, STDLIB, _COMMAND, "<frozen", "<eval_with_key")) or package_of(filename))


def walk(frame: FrameType | None) -> Iterator[FrameType]:
    """This frame and then its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_frames(frames: Iterable[FrameType]) -> list[FrameType]:
    """The user's frames among these. If there are none, the first frame of the package that is calling torch."""
    stack = [frame for frame in frames if not _is_launcher(frame)]
    own = [frame for frame in stack if is_users(frame.f_code.co_filename)]
    return own[:MOST_FRAMES] or [frame for frame in stack if _is_a_caller_of_torch(frame.f_code.co_filename)][:1]


def users_place(frame: FrameType | None = None) -> Place:
    """Where the user's code is, at or above `frame`."""
    frame = frame or sys._getframe(1)
    return place_of(*users_frames(walk(frame)) or [frame])


def _is_launcher(frame: FrameType) -> bool:
    """Whether it is the `python -c` with which multiprocessing spawns a process."""
    return frame.f_back is None and "spawn_main" in frame.f_code.co_names


def _is_a_caller_of_torch(filename: str) -> bool:
    is_stdlib = filename.startswith(STDLIB) and not package_of(filename)
    return not (is_stdlib or filename.startswith((TORCH, "<")) or role_of(filename) is Role.HOOK)


def users_place_in(lines: Iterable[Line]) -> Place | None:
    """As `users_place`, for a stack that was written down, innermost first."""
    stack = list(lines)
    # Generated code, such as a dataclass's __init__, has no line to show.
    own = [line for line in stack if is_users(line[0]) and line[0] != "<string>"]
    own = own or [line for line in stack if line[0] == "<string>" and line[1] > 1] or stack[:1]
    return _place_at(tuple(own[:MOST_FRAMES])) if own else None


def shell() -> Any:
    """The running IPython shell, or None."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def label(filename: str) -> str:
    """`Cell In[4]` for a notebook cell, and a short path for a file."""
    if cell := _cell_number(filename):
        return f"Cell In[{cell}]"
    for package in (TORCH, LABKIT):
        if filename.startswith(package):
            return f"{Path(package).name}/{filename.removeprefix(package)}"
    if package_name := package_of(filename):
        return filename[filename.rfind(f"/{package_name}/") + 1 :]
    with contextlib.suppress(OSError):  # the working folder may have been deleted
        filename = filename.removeprefix(f"{Path.cwd()}/")
    return filename.removeprefix(STDLIB)


def _cell_number(filename: str) -> str:
    if not shell():
        return ""
    if known := getattr(shell().compile, "_filename_map", {}).get(filename):
        return str(known)
    if filename not in getattr(linecache, "_ipython_cache", ()):
        return ""
    # IPython 7 keeps no numbers, so look for the cell's text.
    text, history = "".join(linecache.getlines(filename)).strip(), shell().history_manager
    cells = reversed(list(enumerate(zip(history.input_hist_raw, history.input_hist_parsed))))
    return next((str(number) for number, forms in cells if any(form.strip().endswith(text) for form in forms)), "")


def relabel(text: str) -> str:
    """Shorten the file names in a traceback or a warning."""
    text = re.sub(r'File "([^"]+)"(?=, line \d)', lambda match: label(match[1]), text)
    return re.sub(r"^(/\S+\.py)(?=:\d+: \w*Warning)", lambda match: label(match[1]), text)
