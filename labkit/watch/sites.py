"""Find the user's own line in a stack, and name it as the user knows it."""

import functools
import re
import site
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

import torch

Place = tuple[str, int]  # a file name and a line number

TORCH = f"{Path(torch.__file__).parent}/"
LABKIT = f"{Path(__file__).parent.parent}/"
_STDLIB = sysconfig.get_path("stdlib") + "/"
_PACKAGES = (*site.getsitepackages(), site.getusersitepackages())
_LIBRARIES = (TORCH, LABKIT, _STDLIB, *_PACKAGES, "<frozen", "<eval_with_key")


@functools.cache
def is_users(filename: str) -> bool:
    # The strategies are there to be read, so their lines count as the user's.
    return filename.startswith(LABKIT + "strategies/") or not filename.startswith(_LIBRARIES)


def users_place(frame: FrameType) -> Place:
    """The innermost line of user code at or above `frame`, or else of the installed package that is calling torch."""
    for fits in (is_users, _is_a_caller_of_torch):
        caller: FrameType | None = frame
        while caller is not None:
            if fits(caller.f_code.co_filename):
                return caller.f_code.co_filename, caller.f_lineno
            caller = caller.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _is_a_caller_of_torch(filename: str) -> bool:
    is_stdlib = filename.startswith(_STDLIB) and "site-packages" not in filename
    return not is_stdlib and not filename.startswith((TORCH, LABKIT + "watch/", "<"))


def first_users_place(innermost_first: Iterable[Place]) -> Place | None:
    places = list(innermost_first)
    return next((place for place in places if is_users(place[0])), places[0] if places else None)


def shell() -> Any:
    """The running IPython shell, or None."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def label(filename: str) -> str:
    """`Cell In[4]` for a notebook cell, and a short path for a file."""
    if shell() and (cell := shell().compile.format_code_name(filename)):
        return " ".join(cell)
    for package in (TORCH, LABKIT):
        if filename.startswith(package):
            return f"{Path(package).name}/{filename.removeprefix(package)}"
    folders = (*(f"{folder}/" for folder in _PACKAGES), _STDLIB, f"{Path.cwd()}/")
    return next((filename.removeprefix(folder) for folder in folders if filename.startswith(folder)), filename)


def relabel(text: str) -> str:
    """Shorten the file names in a traceback or a warning."""
    text = re.sub(r'File "([^"]+)"(?=, line \d)', lambda match: label(match[1]), text)
    return re.sub(r"^(/\S+\.py)(?=:\d+: \w*Warning)", lambda match: label(match[1]), text)
