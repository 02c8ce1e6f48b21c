"""The ledger of training, and the checks that read it. To add a check, put a subclass of `Check` in a new file here.

    in each process    torch --listeners--> Ledger --steps--> each Check --> notes
                       recorder --calls--> Ledger, and each Check
    outside them       all the notes --> each Check's `findings` --> Findings, and facts for the closing lines

check.py says what a check is, and unwaited.py is the shortest. running.py does the two halves of the sketch.
"""

import importlib
import pkgutil

from labkit.debug.checks.check import Check

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")

WARNINGS = tuple(check.kind for check in Check.__subclasses__() if check.warns)
