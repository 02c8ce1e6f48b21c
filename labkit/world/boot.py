"""The script of every interpreter that labkit starts: `boot.py MODULE ARGUMENT...` calls the module's main.

With `python -c` instead, the bottom frame of every rank would pass for a line of the user's.
"""

import gc
import importlib
import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    gc.disable()  # collections only slow the import of torch
    # The labkit that this file belongs to, even if another is installed.
    spec = importlib.util.spec_from_file_location("labkit", Path(__file__).parents[1] / "__init__.py")
    assert spec and spec.loader
    labkit = sys.modules["labkit"] = importlib.util.module_from_spec(spec)
    if sys.argv[1] != "labkit.world.spawning":  # that server needs no torch
        spec.loader.exec_module(labkit)
    gc.enable()
    importlib.import_module(sys.argv[1]).main(*sys.argv[2:])
