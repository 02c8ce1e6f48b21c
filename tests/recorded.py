"""Ranks under `labkit record`, as torchrun would start them, but forked from a process that has torch loaded."""

import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import msgspec
import psutil
import torch.distributed as dist
from helpers import alive, eventually

from labkit.common.frames import Place
from labkit.debug.recorded.files import VERSION, Launch, State, capacity
from labkit.debug.recorded.folder import read_folder
from labkit.watch.record import Call, Group, Signature
from labkit.watch.ring import Ring, ring_bytes
from labkit.watch.status import Ending, Status

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
PARENT = """
import atexit, gc, json, os, signal, sys, torch._dynamo
import labkit.watch.hooks
from labkit.cli import main
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
labkit.watch.hooks.install()
atexit._clear()
gc.freeze()
for line in sys.stdin:
    if pid := os.fork():
        print(pid, flush=True)
        continue
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(2, 1)
    folder, environ = json.loads(line)
    os.chdir(folder)
    os.environ.update(environ)
    exec(environ.get("BEFORE", ""))
    torch.seed()
    try:
        main(["record", "--to", "record", "script.py"])
    finally:  # taking torch apart would take seconds
        atexit._run_exitfuncs()
        os._exit(0)
"""
PRELUDE = "import os, signal, sys, time, torch, torch.distributed as dist; rank = int(os.environ['RANK'])\n"


def loopback_store():
    """torchrun's own store listens on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


@contextlib.contextmanager
def forking_parent(folder):
    """Its file is in site-packages, so that its frames are not taken for the script's."""
    (folder / "site-packages").mkdir()
    (folder / "site-packages/parent.py").write_text(PARENT)
    command, environ = [sys.executable, folder / "site-packages/parent.py"], os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environ) as parent:
        yield parent


class Job:
    def __init__(self, parent, folder: Path, script, ranks=2, started=None, before="", restarts=0):
        """`before` is run in each rank before labkit is."""
        (folder / "script.py").write_text(PRELUDE + textwrap.dedent(script))
        self.folder, self.pids, self._store = folder / "record", [], loopback_store()
        environ = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self._store.port), "WORLD_SIZE": str(ranks)}
        environ |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": LOOPBACK, "BEFORE": before}
        environ |= {"TORCHELASTIC_RESTART_COUNT": str(restarts)}
        for rank in started or range(ranks):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            print(json.dumps([str(folder), environ | own]), file=parent.stdin, flush=True)
            self.pids.append(int(parent.stdout.readline()))

    def _is_gone(self):
        """A rank shows as a zombie while its other threads may still be writing."""
        return not any(map(psutil.pid_exists, self.pids))

    def ended(self):
        assert eventually(self._is_gone)
        return read_folder(self.folder)

    def until(self, condition):
        """The first reading that meets the condition, or the one after the job has ended."""

        def is_met():
            time.sleep(0.1)  # reading is work, on the cores that the ranks need
            with contextlib.suppress(FileNotFoundError, ValueError):
                is_over, self.reading = self._is_gone(), read_folder(self.folder)
                return is_over or condition(self.reading)

        assert eventually(is_met)
        return self.reading

    def kill(self, how=signal.SIGKILL):
        for pause_or_end in (signal.SIGSTOP, how, signal.SIGCONT):  # so that none sees another go
            for pid in alive(self.pids):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, pause_or_end)
        assert eventually(self._is_gone)


def generate(path, ranks, calls, absent, behind=1, device="cpu"):
    """The folder of a job that was killed in its last all_reduce, before which rank `absent` had returned."""
    world = Group("0", tuple(range(ranks)), "1/0/0")
    signature = Signature(
        "all_reduce", Place("train.py", 9, "main", "dist.all_reduce(x)"), world, "float32", "SUM", "", device
    )
    launch = Launch("none", "0", str(ranks))
    for rank in range(ranks):
        made, clock = calls - behind * (rank == absent), 1000.0 * rank
        with (path / f"rank-{rank}.1-0.ring").open("w+b") as file:
            file.truncate(ring_bytes(capacity(ranks)))
            ring = Ring(file.fileno(), capacity=capacity(ranks))
        ring.name(rank)
        for seq in range(1, made + 1):
            start = clock + seq + rank / ranks / 2
            end = clock + seq + 0.6 if seq < calls or device != "cpu" else math.nan
            ring.add(Call(rank, signature, size=4, nbytes=16, seq=seq, terms=1, start=start, blocked=start, end=end))
        status = Status(rank, counts={world.key: made}, all_paired=True, taken=clock + calls + 60)
        state = State(
            VERSION, rank, ranks, ring.read().process, launch, -clock, clock, status, job="a", calls_made=made
        )
        state.ending = Ending(clock + calls) if rank == absent else None
        (path / f"rank-{rank}.1-0.state").write_bytes(msgspec.msgpack.encode(state))
        ring.close()
