"""`labkit record` and `labkit report`: watch a job that torchrun runs, on any number of machines."""

import argparse
import atexit
import contextlib
import errno
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from labkit.common.notices import notice
from labkit.debug.recorded.folder import read_folder
from labkit.debug.recorded.writer import Writer
from labkit.debug.scripts import flags, script, summary
from labkit.watch import hooks
from labkit.watch.findings import FAILURES
from labkit.world import exiting
from labkit.world.options import check_ignore
from labkit.world.result import Result


def add_commands(commands: argparse._SubParsersAction) -> None:
    record = commands.add_parser("record", help="under torchrun: run a script, and keep this rank's calls in a folder")
    record.set_defaults(command=_record)
    record.add_argument("--to", type=Path, required=True, metavar="DIR", help="best one that the machines share")
    flags.add_script(record)

    report = commands.add_parser("report", help="say what happened in a recorded job, or is happening")
    report.set_defaults(command=_report)
    report.add_argument("folder", type=Path, metavar="DIR")
    report.add_argument("--attempt", type=int, metavar="N", help="an earlier job or attempt (default: the latest)")
    summary.add_outputs(report)


def _record(options: argparse.Namespace) -> int:
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        raise ValueError(
            "record is for the ranks that torchrun starts, and RANK or WORLD_SIZE is not set. Use "
            f"`torchrun ... -m labkit record --to {options.to} {options.script}`, or `labkit run` on one machine."
        )
    flags.check_script(options)
    ignore = check_ignore(options.ignore)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a handler in Python cannot run while the rank waits in a call
    lacking = hooks.install()
    if lacking:
        notice(f"this torch cannot be watched ({lacking}), so no call is recorded.")
    try:
        writer = Writer(options.to, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), ignore)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(f"Cannot record to {options.to}: {error.strerror}. Name a writable folder.") from None
        notice(f"there is no room in {options.to} ({error.strerror}), so this rank runs unrecorded.")
        writer = None
    try:
        with _noting_the_ending(writer) if writer else contextlib.nullcontext():
            script.run_as_main(options.script, options.arguments, options.module)
    except Exception as error:  # the script's own, so it is printed as Python would, and not as a bad command
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    return 0


@contextlib.contextmanager
def _noting_the_ending(writer: Writer) -> Iterator[None]:
    pid = os.getpid()
    error = None

    def end() -> None:
        if os.getpid() == pid:  # and not a child that the script forked
            writer.end(exiting.ending_of(error))

    atexit.register(end)  # so it comes after the script's threads, and its own exit handlers
    try:
        yield
    except BaseException as raised:
        error = raised
        if isinstance(error, KeyboardInterrupt) or exiting.stopped_by:  # the second, if labkit run is the launcher
            atexit.unregister(end)  # it was stopped, and did not finish
            writer.note_interrupt(error)
        elif exiting.is_failure(error):
            atexit.unregister(end)
            end()
        raise
    finally:
        script.release_frames()


def _report(options: argparse.Namespace) -> int:
    folder = read_folder(options.folder, options.attempt)
    if folder.others:
        print("labkit: the folder holds other attempts too, which --attempt N shows:", *folder.others, sep="\n  ")
    summary.conclude(Result([None] * folder.ranks, folder.findings, folder.record), options, sys.stdout)
    if folder.running:
        print(f"labkit: {folder.running}")
    return int(any(finding.kind in (*FAILURES, "restart") for finding in folder.findings))
