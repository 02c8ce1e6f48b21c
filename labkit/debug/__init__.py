"""What serves only users' own programs. The rest of labkit reaches it through `watch/registry.py`.

checks/     the ledger of training, and the checks that read it
verify/     compares the ranks with one process
testing.py  runs a pytest test on ranks
scripts/    `labkit run`, and its rehearsal of GPU code
recorded/   `labkit record` and `labkit report`
"""

import argparse

from labkit.common.frames import Role, declare
from labkit.debug import checks
from labkit.debug.checks import running
from labkit.debug.recorded import commands
from labkit.debug.recorded.folder import read_folder
from labkit.debug.scripts import run
from labkit.debug.verify import Verification, command
from labkit.watch.registry import debugger

declare(__file__, Role.HOOK)


def _add_commands(parsers: argparse._SubParsersAction) -> None:
    run.add_commands(parsers)
    command.add_commands(parsers)
    commands.add_commands(parsers)


debugger.warnings = checks.WARNINGS
debugger.make_checks = running.Checks
debugger.findings = running.findings
debugger.read_folder = read_folder
debugger.load_verification = Verification._from_data
debugger.add_commands = _add_commands
