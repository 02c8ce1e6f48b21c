"""`labkit run`: a stand-in for torchrun on one machine."""

import argparse
import contextlib
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from labkit import shipping
from labkit.common.notices import notice
from labkit.common.words import PARENT
from labkit.debug.scripts import parent, rehearsal, summary
from labkit.debug.scripts.flags import SIGNALS, Script, add_flags, read_flags
from labkit.debug.scripts.following import Workers
from labkit.watch.findings import Finding
from labkit.watch.record import Record
from labkit.world.forkserver import fork_server
from labkit.world.launch import GRACE, Launch
from labkit.world.relay import Relay
from labkit.world.result import Result
from labkit.world.supervisor import Supervisor


def add_commands(commands: argparse._SubParsersAction) -> None:
    # With abbreviations, a flag of the script's such as --n would be refused as ambiguous.
    run = commands.add_parser("run", help="run a script as torchrun does, and watch it", allow_abbrev=False)
    run.set_defaults(command=_run)
    add_flags(run)


def _run(flags: argparse.Namespace) -> int:
    script = read_flags(flags)
    if script.gpus:
        notice(rehearsal.notice(script.gpus))
    result, status = run_script(script)
    if status == 128 + signal.SIGPIPE:
        return status
    summary.conclude(result, flags, sys.stderr)
    if status > 128:
        notice("not checked: the rest of the script, and whether its replicas end equal, because it was stopped.")
    if script.gpus:
        notice(rehearsal.LIMITS)
    return status or int(flags.strict and bool(result.findings))


def _no_set_up() -> None:
    pass


def run_script(
    script: Script,
    set_up: Callable[[], object] = _no_set_up,
    relay: Relay | None = None,
    on_tick: Callable[[], None] = lambda: None,
) -> tuple[Result, int]:
    """Run a script to its end. Gives the result, and 0, 1 after a failure, or 128 plus the signal that ended it.

    `set_up` is pickled, and called before the user's code in each rank and each worker, even one that is a fork.
    `on_tick` is called ten times a second, and may raise to stop the ranks. Any thread may call this function,
    but only the main thread gives notices and passes signals on.
    """
    flags, options = script.flags, script.options
    is_main = threading.current_thread() is threading.main_thread()
    fork_server(options.start_method)
    arguments = flags.script, flags.arguments, flags.module, script.gpus, pickle.dumps(set_up)
    with (
        shipping.pack_call(parent.run_script, arguments, range(options.ranks)) as call,
        Launch(options, relay or Relay(limited=False), script.timeout) as launch,
        _passing_signals_on() if is_main else contextlib.nullcontext(),
    ):
        supervisor = Supervisor(launch, call)
        supervisor.hangs.is_quiet = not is_main
        workers = Workers(supervisor)

        def look() -> Finding | None:
            on_tick()
            return workers.look()

        try:
            failure = workers.blame(supervisor.wait(script.timeout, look))
            ending_signal, status = signal.SIGTERM, int(failure is not None)
        except SystemExit as error:  # the relay's, once nobody reads the output, as after `| head`
            return Result([], [], Record(watched=False)), int(error.code or 1)
        except _Signalled as signalled:
            failure = None
            ending_signal, status = signalled.signum, 128 + signalled.signum
            notice(str(supervisor.whereabouts("", f"{ending_signal.name} is passed on to the ranks, which are here.")))
        warnings, record = workers.warnings_and_record()
        # The whole grace is for a script that may be saving a checkpoint in a handler of its own.
        has_handler = any(launch.ask(supervisor.running, ("has handler", ending_signal), 0.5).values())
        launch.stop(ending_signal, flags.shutdown_timeout if has_handler else min(flags.shutdown_timeout, GRACE))
    findings = [rehearsal.advise(found, bool(script.gpus)) for found in [failure, *warnings] if found]
    ranks = len(record.lifetimes.keys() - {PARENT}) or options.ranks
    return Result([None] * ranks, findings, record), status


class _Signalled(BaseException):
    def __init__(self, signum: int) -> None:
        self.signum = signal.Signals(signum)


@contextlib.contextmanager
def _passing_signals_on() -> Iterator[None]:
    """The first signal goes on to the ranks. A second one kills them."""

    def first(signum: int, _: object) -> NoReturn:
        for other in before:
            signal.signal(other, lambda signum, _: sys.exit(128 + signum))
        raise _Signalled(signum)

    heeded = [signum for signum in SIGNALS if signum != signal.SIGHUP or signal.getsignal(signum) != signal.SIG_IGN]
    before = {signum: signal.signal(signum, first) for signum in heeded}
    try:
        yield
    finally:
        for signum, handler in before.items():
            signal.signal(signum, handler)
