"""Check how the user asked for ranks, before anything starts."""

import math
import numbers
import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from labkit.common.words import listed
from labkit.watch.findings import FAILURES
from labkit.watch.registry import debugger

MAX_RANKS = 64


@dataclass(frozen=True)
class Options:
    ranks: int
    backend: str | None  # None: the user's code makes the group
    devices: tuple[str, ...]
    threads: int
    watch: bool
    drift_every_step: bool
    ignore: tuple[str, ...] = ()  # kinds of finding
    start_method: str | None = None  # None: LABKIT_START_METHOD's, or the platform's
    # None unless the ranks run a script, which gets the caller's stdin and shares nothing else with it.
    script_variables: tuple[tuple[str, str], ...] | None = None  # for its environment; "{rank}" is filled in


def check_options(
    ranks: int,
    backend: str = "gloo",
    device: str | torch.device | None = None,
    threads: int = 1,
    watch: bool = True,
    drift_every_step: bool = False,
    ignore: Iterable[str] = (),
    name: str = "ranks",
) -> Options:
    ranks = whole_number(name, ranks)
    if ranks > MAX_RANKS:
        raise ValueError(f"{name}={ranks} is over labkit's limit of {MAX_RANKS}. Use fewer, or torchrun on a cluster.")
    if drift_every_step and not watch:
        raise ValueError("drift_every_step is a part of watching: leave watch=True.")
    backend, devices = choose_devices(ranks, backend, device)
    threads = whole_number("threads", threads)
    return Options(ranks, backend, devices, threads, bool(watch), bool(drift_every_step), check_ignore(ignore))


def check_ignore(ignore: object) -> tuple[str, ...]:
    if ignore is None:
        return ()
    kinds = [ignore] if isinstance(ignore, str) else ignore
    if not isinstance(kinds, Iterable):
        raise TypeError(f"ignore must list kinds of finding, such as ['drift']; got {ignore!r}.")
    kinds = tuple(kind.strip().lower() if isinstance(kind, str) else kind for kind in kinds)
    for kind in kinds:
        if kind not in debugger.warnings:
            why = "the ranks cannot go on after it" if kind in FAILURES else "there is no such kind of finding"
            raise ValueError(
                f"Cannot ignore {kind!r}: {why}. These can be ignored: {listed(debugger.warnings, most=20)}."
            )
    return kinds


def choose_devices(ranks: int, backend: str, device: str | torch.device | None) -> tuple[str, tuple[str, ...]]:
    if backend not in ("gloo", "nccl", "auto"):
        raise ValueError(f"Unknown backend {backend!r}. Use 'gloo', 'nccl' (one GPU per rank) or 'auto'.")
    chosen = _parse_device(device)
    if backend == "auto":
        backend = "nccl" if chosen in (None, torch.device("cuda")) and gpus_for_nccl() >= ranks else "gloo"
    if backend == "nccl":
        if chosen not in (None, torch.device("cuda")):
            raise ValueError(f"NCCL gives each rank a GPU of its own, so device='{device}' needs backend='gloo'.")
        gpus = gpus_for_nccl()
        if gpus < ranks:
            has = f"{gpus} that NCCL can use" if gpus else "no GPU that this build of torch can use with NCCL"
            fix = f"ranks={gpus}, or backend='gloo' with device='cuda' to share a GPU" if gpus else "backend='gloo'"
            raise ValueError(f"backend='nccl' needs one GPU per rank ({ranks}), and this machine has {has}. Use {fix}.")
        return backend, tuple(f"cuda:{rank}" for rank in range(ranks))
    if chosen is None or chosen.type == "cpu":
        return backend, ("cpu",) * ranks
    gpus = usable_gpus()
    if (chosen.index or 0) >= gpus:
        has = f"only {gpus}" if gpus else "no GPU that this build of torch can use"
        raise ValueError(f"device='{device}' names a GPU, and this machine has {has}. Leave device out to use the CPU.")
    return backend, (f"cuda:{chosen.index or 0}",) * ranks


def _parse_device(device: str | torch.device | None) -> torch.device | None:
    if device is None:
        return None
    if not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
        raise ValueError(f"Unknown device {device!r}. Use 'cpu', 'cuda' or 'cuda:N'.")
    return torch.device(device)


def gpus_for_nccl() -> int:
    return usable_gpus() if dist.is_nccl_available() else 0


def usable_gpus() -> int:
    """How many GPUs, from the first on, this build of torch has kernels for. device_count() counts any."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return next((gpu for gpu in range(gpus) if not _has_kernels(torch.cuda.get_device_capability(gpu))), gpus)


def _has_kernels(capability: tuple[int, int]) -> bool:
    """Machine code runs on later GPUs of its own generation, and PTX ("compute") on any later GPU."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not builds or any(  # AMD's have other names
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in builds
    )


def whole_number(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, {least} or more; got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be {least} or more; got {value}.")
    return int(value)


def check_timeout(timeout: object) -> float:
    if timeout is None:
        return math.inf
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds, or None; got {timeout!r}.")
    if not float(timeout) > 0:
        raise ValueError(f"timeout must be more than 0 seconds, or None for no limit; got {timeout}.")
    return float(timeout)


def check_function(fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"Expected a function to run, got {type(fn).__name__}. Pass the function itself, uncalled.")


def usable_cores() -> int:
    """The cores that this process may run on, within a container's quota."""
    from joblib import cpu_count

    return cpu_count()
