"""In any process of a script's: run the script as Python would."""

import importlib.machinery
import os
import pkgutil
import runpy
import sys
import types
from pathlib import Path

from labkit.common.frames import LABKIT
from labkit.watch.recorder import current_recorder
from labkit.world import exiting


def run_to_the_end(script: str, arguments: list[str], is_module: bool) -> None:
    """Unless the script fails, its threads and exit handlers are a part of the work, since they may make calls."""
    error = None
    try:
        run_as_main(script, arguments, is_module)
    except BaseException as raised:
        error = raised
        raise
    finally:
        release_frames()
        if not exiting.is_failure(error):
            exiting.join_threads()
            exiting.run_exit_handlers()


def release_frames() -> None:
    recorder = current_recorder()
    if recorder:
        recorder.release_frames()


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
