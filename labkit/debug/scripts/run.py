"""`labkit run`: a stand-in for torchrun on one machine."""

import argparse
import contextlib
import dataclasses
import os
import pickle
import re
import signal
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from labkit.common.notices import notice
from labkit.common.words import PARENT
from labkit.debug.scripts import rehearsal, summary, workers
from labkit.debug.scripts.following import Follower
from labkit.shipping import packed
from labkit.watch.findings import FAILURES
from labkit.watch.record import Record
from labkit.world.forkserver import fork_server
from labkit.world.options import Options, check_options, check_timeout, usable_cores, usable_gpus, whole_number
from labkit.world.ranks import Ranks
from labkit.world.relay import Relay
from labkit.world.result import Result

_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT
_ONE_MACHINE = "labkit run is for one machine. On several, use `torchrun ... -m labkit record`."
_LABELLED = "labkit labels each rank's output and prints it. Redirect or filter that."
_LOCAL = r"(localhost|127\.0\.0\.1)"
# torchrun's other flags: the values that change nothing here, and why any other is refused.
_TORCHRUN = {
    "nnodes": (r"1(:1)?", _ONE_MACHINE),
    "node-rank": ("0", _ONE_MACHINE),
    **dict.fromkeys(["master-addr", "local-addr"], (_LOCAL, _ONE_MACHINE)),
    "rdzv-endpoint": (rf"{_LOCAL}(:\d+)?", _ONE_MACHINE),
    "rdzv-backend": ("c10d|static", "the ranks meet through a file."),
    "rdzv-conf": ("", "the ranks meet through a file."),
    "max-restarts": ("0", "labkit reports the first failure, and restarts nothing."),
    **dict.fromkeys(["redirects", "tee", "log-dir", "logs-specs", "local-ranks-filter"], ("", _LABELLED)),
    **dict.fromkeys(["duplicate-stdout-filters", "duplicate-stderr-filters"], ("", _LABELLED)),
    "log-line-prefix-template": ("", _LABELLED),
    "print-completion": ("", "it prints a shell's completions for torchrun."),
    **dict.fromkeys(
        ["monitor-interval", "event-log-handler", "numa-binding", "signals-to-handle"],
        ("", "it is a setting of torchrun's agent, and there is none."),
    ),
}
_TORCHRUN_SWITCHES = {
    "no-python": "labkit can watch only a Python script.",
    "run-path": "leave it out, and give the script's path.",
    "virtual-local-rank": "every rank sees all the GPUs.",
}


def add_commands(commands: argparse._SubParsersAction) -> None:
    # With abbreviations, a flag of the script's such as --n would be refused as ambiguous.
    run = commands.add_parser("run", help="run a script as torchrun does, and watch it", allow_abbrev=False)
    run.set_defaults(command=_run)
    add_flags(run)


def add_flags(run: argparse.ArgumentParser) -> None:
    add = run.add_argument
    add("--ranks", *_spellings("nproc-per-node"), default="2", help="default: 2; 1 for a script that starts its own")
    add("--cpu", action="store_true", help="rehearse a script that was written for GPUs on the CPU")
    add("--gpus", type=int, metavar="N", help="rehearse with this many GPUs (default: one per rank, at least 2)")
    add("--timeout", type=float, metavar="SECONDS", help="stop after this long, and say where each rank was")
    add("--threads", type=int, help="torch threads per rank (default: OMP_NUM_THREADS, or 1)")
    add("--no-watch", dest="watch", action="store_false", help="neither record nor check the calls")
    add("--drift-every-step", action="store_true", help="compare DDP replicas after each optimizer step")
    add("--ignore", action="append", default=[], metavar="KIND", help="a kind of finding that is meant")
    add("--strict", action="store_true", help="exit with 1 after any finding")
    summary.add_outputs(run)
    add(*_spellings("start-method"), choices=["fork", "spawn"], help="spawn: fresh interpreters, with own hash seeds")
    grace = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30")
    add(*_spellings("shutdown-timeout"), type=float, default=grace, metavar="SECONDS", help="to end after a signal")
    add("-m", "--module", action="store_true", help="the script is a module, as in python -m")
    add("script")
    add("arguments", nargs=argparse.REMAINDER, help="passed on to the script")

    add("--standalone", action="store_true", help=argparse.SUPPRESS)
    add(*_spellings("master-port"), type=int, help=argparse.SUPPRESS)
    add(*_spellings("rdzv-id"), help=argparse.SUPPRESS)
    add("--role", default="default", help=argparse.SUPPRESS)
    for name in _TORCHRUN:
        add(*_spellings(name), *{"redirects": ["-r"], "tee": ["-t"]}.get(name, []), dest=name, help=argparse.SUPPRESS)
    for name in _TORCHRUN_SWITCHES:
        add(*_spellings(name), dest=name, action="store_true", help=argparse.SUPPRESS)


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]))


def _run(flags: argparse.Namespace) -> int:
    script = read_flags(flags)
    if script.gpus:
        notice(rehearsal.notice(script.gpus))
    result, status = run_script(script)
    summary.conclude(result, flags, sys.stderr)
    return status or int(flags.strict and bool(result.findings))


@dataclasses.dataclass(frozen=True)
class Script:
    """A script and how to run it, once the flags have been checked."""

    flags: argparse.Namespace
    options: Options
    gpus: int  # that a rehearsal shows; 0 if this is no rehearsal


def read_flags(flags: argparse.Namespace, ranks: int | None = None) -> Script:
    """Check the flags of `add_flags`. `ranks` takes the place of --ranks."""
    _refuse_what_cannot_apply(flags)
    if not flags.module and not Path(flags.script).is_file():
        raise FileNotFoundError(f"There is no script at {flags.script}. Give the path of a Python file.")
    is_rehearsal = flags.cpu or flags.gpus is not None
    gpus = None if flags.gpus is None else whole_number("--gpus", flags.gpus)
    ranks = ranks or _count_ranks(flags.ranks, (gpus or 2) if is_rehearsal else None)
    gpus = (gpus or max(ranks, 2)) if is_rehearsal else 0
    own_threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    threads = flags.threads if flags.threads is not None else max(int(own_threads), 1) if own_threads.isdecimal() else 1
    ignore = ",".join(flags.ignore).replace(",", " ").split()
    options = check_options(ranks, "gloo", None, threads, flags.watch, flags.drift_every_step, ignore)
    check_timeout(flags.timeout)
    return Script(flags, dataclasses.replace(options, backend=None, start_method=flags.start_method), gpus)


def run_script(
    script: Script,
    set_up: Callable[[], object] = int,
    relay: Relay | None = None,
    on_tick: Callable[[], None] = lambda: None,
) -> tuple[Result, int]:
    """Run a script to its end. Gives the result, and 0, 1 after a failure, or 128 plus the signal that ended it.

    `set_up` is pickled, and called before the user's code in each process that is watched. `on_tick` is called ten
    times a second, and may raise to stop the ranks. Any thread may call this; the main thread also passes signals on.
    """
    flags, options, gpus = script.flags, script.options, script.gpus
    ranks, timeout = options.ranks, check_timeout(flags.timeout)
    fork_server(options.start_method)
    arguments = flags.script, flags.arguments, flags.module, gpus, pickle.dumps(set_up)
    is_main = threading.current_thread() is threading.main_thread()
    with (
        packed(workers.run_script, arguments, range(ranks)) as parcels,
        contextlib.closing(Ranks(options, timeout, _variables(flags, ranks, gpus), stdin=0)) as started,
        Follower(started, relay or Relay(limited=False)) as follower,
        _passing_signals_on() if is_main else contextlib.nullcontext(),
    ):
        try:
            result, _ = follower.perform(parcels, is_last=True, timeout=timeout, on_tick=on_tick)
            follower.stop_patiently(signal.SIGTERM, flags.shutdown_timeout)
            status = int(any(finding.kind in FAILURES for finding in result.findings))
        except SystemExit as error:  # the relay's, once nobody reads the output, as after `| head`
            return Result([], [], Record(watched=False)), int(error.code or 1)
        except _Signalled as signalled:
            result, status = follower.interrupted(signalled.signum), 128 + signalled.signum
            follower.stop_patiently(signalled.signum, flags.shutdown_timeout)
    findings = [rehearsal.advise(finding, bool(gpus)) for finding in result.findings]
    ranks = len(result._record.lifetimes.keys() - {PARENT}) or ranks
    return Result([None] * ranks, findings, result._record), status


def _refuse_what_cannot_apply(flags: argparse.Namespace) -> None:
    for name, (harmless, why) in _TORCHRUN.items():
        if (value := vars(flags)[name]) is not None and not re.fullmatch(harmless, value):
            raise ValueError(f"torchrun's --{name} {value} cannot apply: {why}")
    for name, why in _TORCHRUN_SWITCHES.items():
        if vars(flags)[name]:
            raise ValueError(f"torchrun's --{name} cannot apply: {why}")
    if not flags.shutdown_timeout >= 0:
        raise ValueError(f"--shutdown-timeout must be 0 seconds or more; got {flags.shutdown_timeout:g}.")


def _count_ranks(word: str, rehearsed_gpus: int | None) -> int:
    if word in ("auto", "gpu") and (gpus := rehearsed_gpus or usable_gpus()):
        return gpus
    if word == "gpu":
        raise ValueError("--nproc-per-node gpu: this machine has no GPU that torch can use. Rehearse with --gpus N.")
    if word in ("auto", "cpu"):
        return usable_cores()
    try:
        return int(word)
    except ValueError:
        raise ValueError(f"--ranks must be a whole number, auto, cpu or gpu; got {word!r}.") from None


def _variables(flags: argparse.Namespace, ranks: int, gpus: int) -> dict[str, str]:
    """The rest of those that torchrun sets. Every rank of labkit's has RANK, WORLD_SIZE and the like."""
    variables = {
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": flags.role,
        "ROLE_RANK": "{rank}",
        "ROLE_WORLD_SIZE": str(ranks),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_RUN_ID": flags.rdzv_id or str(uuid.uuid4()),
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCHELASTIC_ERROR_FILE": "",
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(signum.name for signum in _SIGNALS),
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }
    if flags.master_port:
        variables["MASTER_PORT"] = str(flags.master_port)
    if flags.threads is None and os.environ.get("OMP_NUM_THREADS"):
        variables["OMP_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"]
    if ranks > 1 and not gpus and not usable_gpus():  # or accelerate would have each rank train alone
        variables["ACCELERATE_USE_CPU"] = "true"
    return variables


class _Signalled(BaseException):
    def __init__(self, signum: int) -> None:
        self.signum = signum


@contextlib.contextmanager
def _passing_signals_on() -> Iterator[None]:
    """The first signal goes on to the ranks. A second one kills them."""

    def first(signum: int, _: object) -> NoReturn:
        for other in before:
            signal.signal(other, lambda signum, _: sys.exit(128 + signum))
        raise _Signalled(signum)

    heeded = [signum for signum in _SIGNALS if signum != signal.SIGHUP or signal.getsignal(signum) != signal.SIG_IGN]
    before = {signum: signal.signal(signum, first) for signum in heeded}
    try:
        yield
    finally:
        for signum, handler in before.items():
            signal.signal(signum, handler)
