"""How ranks meet: through files in the scratch folder, so that nothing listens beyond loopback and no port clashes."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from types import ModuleType
from typing import Any

import torch.distributed as dist

from labkit.common import patches
from labkit.common.frames import Role, declare
from labkit.watch.recorder import current_recorder
from labkit.watch.torch_internals import MAKE_GROUP
from labkit.world import torch_internals

declare(__file__, Role.HOOK)


def prepare(scratch: str) -> None:
    """Change how this process makes its groups from now on, whether it is watched or not."""
    patches.replace(*torch_internals.tcp_store_maker(), lambda _: functools.partial(_file_store, scratch))
    if hasattr(os, "SCHED_BATCH") and hasattr(*MAKE_GROUP):
        patches.wrap(*MAKE_GROUP, _make_with_batch_threads)


def _file_store(
    scratch: str, hostname: str, port: int, rank: int, size: int, timeout: timedelta, *_: Any, **__: Any
) -> dist.Store:
    """torch's store for env:// and tcp:// listens on every interface, whatever MASTER_ADDR says."""
    recorder = current_recorder()
    if recorder:
        recorder.port = port
    store = dist.FileStore(meeting(scratch, f"port-{port}-{size}", rank), -1) if size > 1 else dist.HashStore()
    store.set_timeout(timeout)
    return store


def meeting(scratch: str, place: str, rank: int) -> str:
    """A path that is the same for all who come to this place for the n-th time as their rank, in whatever process."""
    restarts = Path(scratch, "restarts")
    prefix = f"{scratch}/{place}-{restarts.stat().st_size if restarts.exists() else 0}"
    for number in itertools.count():
        try:
            os.mkdir(f"{prefix}-{number}-taken-by-{rank}")
            break
        except FileExistsError:
            continue
    return f"{prefix}-{number}"


def forget_meetings(scratch: str) -> None:
    """After a failure, when some ranks may have come to a meeting that the others never will."""
    with open(f"{scratch}/restarts", "ab") as file:
        file.write(b".")


def _make_with_batch_threads(make: Callable, *args: Any, **kwargs: Any) -> Any:
    """Start gloo's threads under SCHED_BATCH, which makes a small call several times quicker on few cores.

    gloo's I/O thread wakes, pre-empts the thread that holds a connection's mutex, and spins on that mutex for the rest
    of its time slice. Under SCHED_BATCH, which a thread inherits from the one that starts it, it waits its turn.
    """
    is_ours = "nccl" not in str(args[3:4]) and _reschedule(os.SCHED_OTHER, os.SCHED_BATCH)
    try:
        return make(*args, **kwargs)
    finally:
        if is_ours:
            _reschedule(os.SCHED_BATCH, os.SCHED_OTHER)


def _reschedule(old: int, new: int) -> bool:
    """This thread alone, unless the user has chosen another policy or the system refuses."""
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == old:
            os.sched_setscheduler(0, new, os.sched_param(0))
            return True
    return False


def tell_accelerate(is_on_cpu: bool) -> None:
    """On the CPU, accelerate has each rank train alone unless it is told `cpu=True`."""

    def tell(state: ModuleType) -> None:
        if is_on_cpu:
            os.environ.setdefault("ACCELERATE_USE_CPU", "true")
        if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):  # which only Accelerator reads
            patches.wrap(state.PartialState, "__init__", lambda init, own, cpu=True, **rest: init(own, True, **rest))

    patches.on_import("accelerate.state", tell)
