"""In a rank: run a script as Python would, and keep frameworks from misreading torchrun's variables."""

import contextlib
import functools
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from labkit.common.frames import LABKIT

_LIGHTNING = "lightning", "lightning_fabric", "pytorch_lightning"
_from_torchrun: set[str] = set()  # the variables that say "you are a rank", until the script sets them itself


def run_as_main(script: str, arguments: list[str], is_module: bool) -> None:
    """As `python script` or `python -m script` would."""
    sys.argv = [script, *arguments]
    sys.path[0] = folder = os.getcwd() if is_module else str(Path(script).resolve().parent)
    for found in pkgutil.iter_modules([folder]):  # the user's profile.py, say, where torch has loaded Python's
        spec = getattr(sys.modules.get(found.name), "__spec__", None)
        if spec and spec.has_location and not spec.origin.startswith((f"{folder}/{found.name}", LABKIT)):
            for name in [name for name in sys.modules if name.partition(".")[0] == found.name]:
                del sys.modules[name]
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main = types.ModuleType("__main__")
    if is_module:
        runpy._run_module_as_main(script)  # type: ignore[attr-defined]
    else:
        main.__file__ = path = os.path.abspath(script)
        main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def wrap(owner: Any, name: str, wrapper: Callable) -> None:
    """The wrapper is given the original ahead of the arguments."""
    if original := getattr(owner, name, None):
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def mend_frameworks(is_alone: bool) -> None:
    sys.meta_path.insert(0, _Imports())
    if is_alone:
        places = "RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"
        _from_torchrun.update(places)
        wrap(os, "putenv", _on_putenv)


def _on_putenv(putenv: Callable, name: Any, value: Any) -> None:
    _from_torchrun.discard(os.fsdecode(name))
    putenv(name, value)


def _take_torchruns_variables() -> dict[str, str]:
    return {name: os.environ.pop(name) for name in list(_from_torchrun) if name in os.environ}


@contextlib.contextmanager
def as_plain_python() -> Iterator[None]:
    """A script that starts its own workers expects them not to inherit RANK=0 and WORLD_SIZE=1."""
    taken = _take_torchruns_variables()
    try:
        yield
    finally:
        os.environ.update(taken)
        _from_torchrun.update(taken)


class _Imports:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name in _LIGHTNING:  # it would take itself to have been launched, and start no processes
            _take_torchruns_variables()
