"""Starting ranks: fresh ones, the very first ones, and live ones."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from unittest import mock

import one_step
import psutil
import torch.distributed as dist
from timing import Row, medians, timed

import labkit
from labkit.world.forkserver import stop_servers


@contextlib.contextmanager
def launcher(method: str) -> Iterator[Callable[[], float]]:
    command = [sys.executable, one_step.__file__, method]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()

        def launch() -> float:
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield launch


def private_megabytes() -> float:
    dist.barrier()
    return psutil.Process().memory_full_info().uss / 1e6


def measure() -> list[Row]:
    fresh = timed(lambda: labkit.run(one_step.step))

    def first_call() -> float:
        stop_servers()
        return fresh()

    with launcher("spawn") as spawn, launcher("fork") as fork:
        spawned, first, warm = medians(5, spawn, first_call, lambda: medians(5, fresh)[0])
        forked, ours = medians(31, fork, fresh)
    with labkit.World(2) as world:
        live_call = timed(lambda: world.run(one_step.step))
        again, live = medians(21, fresh, lambda: medians(5, live_call)[0])
    with mock.patch.dict(os.environ, LABKIT_START_METHOD="spawn"):
        medians(3, fresh)  # which starts the interpreters
        (reused,) = medians(21, fresh)
    stop_servers()
    idle = max(labkit.run(private_megabytes, ranks=16).values)
    return [
        (f"mp.spawn ({spawned:.2f} s) over 2 fresh ranks ({warm:.3f} s)", spawned / warm, ">= 50"),
        (f"2 fresh ranks ({ours:.3f} s) over a bare fork ({forked:.3f} s)", ours / forked, "<= 1"),
        (f"the first call ({first:.2f} s) over mp.spawn", first / spawned, "<= 1"),
        (f"fresh ranks over a call on a live world ({live * 1e3:.1f} ms)", again / live, ">= 8"),
        (f"mp.spawn over 2 reused interpreters ({reused:.3f} s)", spawned / reused, ">= 15"),
        ("MB of private memory in an idle rank, of 16", idle, "<= 25"),
    ]
