"""The script of a fork server or a fresh rank: `boot.py MODULE NUMBER...` calls the module's main.

With `python -c` instead, the bottom frame of every rank would pass for a line of the user's.
"""

import gc
import importlib
import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    gc.disable()  # collections only slow the import of torch; main turns them on again
    # The labkit that this file belongs to, even if another is installed.
    spec = importlib.util.spec_from_file_location("labkit", Path(__file__).parents[1] / "__init__.py")
    assert spec and spec.loader
    spec.loader.exec_module(sys.modules.setdefault("labkit", importlib.util.module_from_spec(spec)))
    importlib.import_module(sys.argv[1]).main(*map(int, sys.argv[2:]))
