"""The flags of `labkit run`: its own, and torchrun's, which it takes or refuses by name."""

import argparse
import dataclasses
import os
import re
import signal
import uuid
from pathlib import Path

import torch

from labkit.debug.scripts import summary
from labkit.world.options import Options, check_options, check_timeout, usable_cores, usable_gpus, whole_number

SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT  # that are passed on to the ranks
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
        ["monitor-interval", "event-log-handler", "numa-binding", "signals-to-handle", "exit-barrier-timeout"],
        ("", "it is a setting of torchrun's agent, and there is none."),
    ),
}
_TORCHRUN_SWITCHES = {
    "no-python": "labkit can watch only a Python script.",
    "run-path": "leave it out, and give the script's path.",
    "virtual-local-rank": "every rank sees all the GPUs.",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks", *_spellings("nproc-per-node"), default="2", help="default: 2; 1 for a script that starts its own")
    add("--cpu", action="store_true", help="rehearse a script that was written for GPUs on the CPU")
    add("--gpus", type=int, metavar="N", help="rehearse with this many GPUs (default: one per rank, at least 2)")
    add("--timeout", type=float, metavar="SECONDS", help="stop after this long, and say where each rank was")
    add("--threads", type=int, help="torch threads per rank (default: as under torchrun)")
    add("--no-watch", dest="watch", action="store_false", help="neither record nor check the calls")
    add("--drift-every-step", action="store_true", help="compare DDP replicas after each optimizer step")
    add("--strict", action="store_true", help="exit with 1 after any finding")
    summary.add_outputs(parser)
    add(*_spellings("start-method"), choices=["fork", "spawn"], help="default: spawn, unless PYTHONHASHSEED is set")
    grace = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30")
    add(*_spellings("shutdown-timeout"), type=float, default=grace, metavar="SECONDS", help="to end after a signal")
    add_script(parser)

    add("--standalone", action="store_true", help=argparse.SUPPRESS)
    add(*_spellings("master-port"), type=int, help=argparse.SUPPRESS)
    add(*_spellings("rdzv-id"), help=argparse.SUPPRESS)
    add("--role", default="default", help=argparse.SUPPRESS)
    for name in _TORCHRUN:
        add(*_spellings(name), *{"redirects": ["-r"], "tee": ["-t"]}.get(name, []), dest=name, help=argparse.SUPPRESS)
    for name in _TORCHRUN_SWITCHES:
        add(*_spellings(name), dest=name, action="store_true", help=argparse.SUPPRESS)


def add_script(parser: argparse.ArgumentParser) -> None:
    """What `labkit record` takes too."""
    add = parser.add_argument
    add("--ignore", action="extend", type=_words, default=[], metavar="KIND", help="a kind of finding that is meant")
    add("-m", "--module", action="store_true", help="the script is a module, as in python -m")
    add("script")
    add("arguments", nargs=argparse.REMAINDER, help="passed on to the script")


def check_script(flags: argparse.Namespace) -> None:
    if not flags.module and not Path(flags.script).is_file():
        raise FileNotFoundError(f"There is no script at {flags.script}. Give the path of a Python file.")


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]))


@dataclasses.dataclass(frozen=True)
class Script:
    """A script and how to run it, once the flags have been checked."""

    flags: argparse.Namespace
    options: Options
    timeout: float
    gpus: int  # that a rehearsal shows; 0 if this is no rehearsal


def read_flags(flags: argparse.Namespace, ranks: int | None = None) -> Script:
    """Check the flags of `add_flags`. `ranks` takes the place of --ranks."""
    _refuse_what_cannot_apply(flags)
    check_script(flags)
    gpus = 0 if flags.gpus is None else whole_number("--gpus", flags.gpus)
    ranks = ranks or _count_ranks(flags.ranks, gpus or 2 * flags.cpu)
    if flags.cpu and not gpus:
        gpus = max(ranks, 2)
    threads = _count_threads(flags, ranks)
    options = check_options(ranks, "gloo", None, threads, flags.watch, flags.drift_every_step, flags.ignore)
    # Forks share one hash seed, which would hide a bug that torchrun has. With a fixed seed there is none to hide.
    has_fixed_seed = os.environ.get("PYTHONHASHSEED", "").isdecimal()
    options = dataclasses.replace(
        options,
        backend=None,
        start_method=flags.start_method or (None if has_fixed_seed else "spawn"),
        script_variables=tuple(_variables(flags, ranks, gpus).items()),
    )
    return Script(flags, options, check_timeout(flags.timeout), gpus)


def _count_threads(flags: argparse.Namespace, ranks: int) -> int:
    """As under torchrun, a script that runs alone keeps torch's own number."""
    if flags.threads is not None:
        return flags.threads
    from_environment = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if from_environment.isdecimal():
        return max(int(from_environment), 1)
    return torch.get_num_threads() if ranks == 1 else 1


def _refuse_what_cannot_apply(flags: argparse.Namespace) -> None:
    for name, (harmless, why) in _TORCHRUN.items():
        value = vars(flags)[name]
        if value is not None and not re.fullmatch(harmless, value):
            raise ValueError(f"torchrun's --{name} {value} cannot apply: {why}")
    for name, why in _TORCHRUN_SWITCHES.items():
        if vars(flags)[name]:
            raise ValueError(f"torchrun's --{name} cannot apply: {why}")
    if not flags.shutdown_timeout >= 0:
        raise ValueError(f"--shutdown-timeout must be 0 seconds or more; got {flags.shutdown_timeout:g}.")


def _count_ranks(word: str, rehearsed_gpus: int) -> int:
    gpus = word in ("auto", "gpu") and (rehearsed_gpus or usable_gpus())
    if gpus:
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
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(signum.name for signum in SIGNALS),
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }
    if flags.master_port:
        variables["MASTER_PORT"] = str(flags.master_port)
    if flags.threads or (ranks > 1 and not os.environ.get("OMP_NUM_THREADS")):
        variables["OMP_NUM_THREADS"] = str(flags.threads or 1)
    if ranks > 1 and not gpus and not usable_gpus():  # or accelerate would have each rank train alone
        variables["ACCELERATE_USE_CPU"] = "true"
    return variables
