"""Keep gloo's threads from pre-empting the rank, which makes a small call several times quicker on few cores."""

import os
from collections.abc import Callable
from typing import Any

from labkit.common import patches
from labkit.common.frames import Role, declare
from labkit.watch.torch_internals import MAKE_GROUP

declare(__file__, Role.HOOK)


def calm_gloo() -> None:
    """Start the threads of every later gloo group under SCHED_BATCH, whether the rank is watched or not.

    gloo's I/O thread wakes, pre-empts the thread that holds a connection's mutex, and spins on that mutex for the rest
    of its time slice. Under SCHED_BATCH, which a thread inherits from the one that starts it, it waits its turn.
    """
    if hasattr(os, "SCHED_BATCH") and hasattr(*MAKE_GROUP):
        patches.wrap(*MAKE_GROUP, _make_calmly)


def _make_calmly(make: Callable, *args: Any, **kwargs: Any) -> Any:
    is_ours = "nccl" not in str(args[3:4]) and _reschedule(os.SCHED_OTHER, os.SCHED_BATCH)
    try:
        return make(*args, **kwargs)
    finally:
        if is_ours:
            _reschedule(os.SCHED_BATCH, os.SCHED_OTHER)


def _reschedule(old: int, new: int) -> bool:
    """This thread alone, unless the user has chosen another policy or the system refuses."""
    try:
        if is_old := os.sched_getscheduler(0) == old:
            os.sched_setscheduler(0, new, os.sched_param(0))
    except OSError:
        return False
    return is_old
