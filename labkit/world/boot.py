"""The script of a fork server or a fresh rank: `boot.py MODULE NUMBER...` calls the module's main.

With `python -c` instead, the bottom frame of every rank would pass for a line of the user's.
"""

import gc
import importlib
import sys

if __name__ == "__main__":
    gc.disable()  # collections only slow the import of torch; main turns them on again
    importlib.import_module(sys.argv[1]).main(*map(int, sys.argv[2:]))
