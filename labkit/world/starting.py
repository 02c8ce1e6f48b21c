"""Get a launch's ranks from the server, and say what they take over from the caller."""

import contextlib
import multiprocessing
import os
import secrets
import select
import shutil
import socket
import sys
import tempfile

from labkit.common.frames import shell
from labkit.watch.findings import Finding
from labkit.watch.record import Record
from labkit.watch.torch_internals import LOOPBACK
from labkit.world.forkserver import ForkServer, fork_server
from labkit.world.options import Options
from labkit.world.process import StartTimer
from labkit.world.protocol import Surroundings
from labkit.world.result import Result, WorldError
from labkit.world.server import kill_group
from labkit.world.wire import Wire

_LONGEST_TEMPORARY_FOLDER = 60  # bytes; a socket's path has about 100, and the scratch folder holds sockets


class Allocation:
    """Ranks, their scratch folder and the socket that listens in it. They last until `end`, or the caller's death."""

    def __init__(self, server: ForkServer) -> None:
        self.server = server
        self.scratch = os.path.join(_temporary_folder(), f"labkit-{secrets.token_hex(6)}")
        self.pids: list[int] = []
        self.wire, self._far_end = Wire.pair()

    def start(self, options: Options, timeout: float) -> None:
        """Raises EOFError if the server has died."""
        is_fresh = options.script_variables is not None and self.server.method == "spawn"
        environ = surroundings(options, 0).environ if is_fresh else None
        try:
            self.server.hand_over(self._far_end)
            self.wire.tell((self.scratch, options.ranks, environ))
            self._wait_for_answer(options, timeout)
        finally:
            os.close(self._far_end)  # not sooner: macOS may discard a socket that is closed while it is on its way
        answer, fds = self.wire.receive()
        if isinstance(answer, Exception):
            raise answer
        self.pids = answer
        self.listener = socket.socket(fileno=fds[0])

    def _wait_for_answer(self, options: Options, timeout: float) -> None:
        process = self.server.process
        timer = StartTimer(timeout)
        poll = select.poll()
        poll.register(self.wire, select.POLLIN)
        while not poll.poll(50):
            if process.poll() is not None:
                raise EOFError
            if timer.is_late([process.pid]):
                process.kill()
                process.wait()
                summary = f"Timed out after {timeout:g} s, before any of your code ran: labkit's fork server hung."
                hint = "See whether `python -c 'import torch'` hangs too. The next call starts a new server."
                finding = Finding("timeout", summary, [], hint, details=self.server.last_words())
                raise WorldError(finding, Result([None] * options.ranks, [finding], Record()))

    def end(self) -> None:
        """Have the server kill the ranks, and wait until it has. If it has died, do its work."""
        with contextlib.closing(self.wire):
            self.wire.hang_up()
            if self.pids:
                self.listener.close()
            elif self.server.process.poll() is None:
                return  # it may still be loading torch, and will find that the caller has hung up
            self.wire.socket.settimeout(10)
            with contextlib.suppress(OSError):
                while self.wire.socket.recv(4096):
                    pass
        if os.path.exists(self.scratch):
            for pid in self.pids:
                kill_group(pid)
            shutil.rmtree(self.scratch, ignore_errors=True)


def start_ranks(options: Options, timeout: float) -> Allocation:
    """A server that turns out to be dead is replaced, once."""
    server = None
    for _ in range(2):
        server = fork_server(options.start_method, instead_of=server)
        allocation = Allocation(server)
        try:
            allocation.start(options, timeout)
            return allocation
        except BaseException as error:
            allocation.end()
            if not isinstance(error, EOFError):
                raise
    raise RuntimeError(f"labkit's fork server did not start. Run `labkit doctor`.\n{allocation.server.last_words()}")


def _temporary_folder() -> str:
    folder = os.path.abspath(tempfile.gettempdir())
    return "/tmp" if len(os.fsencode(folder)) > _LONGEST_TEMPORARY_FOLDER and os.access("/tmp", os.W_OK) else folder


def surroundings(options: Options, rank: int) -> Surroundings:
    environ = {"MASTER_PORT": "29500"}  # never opened: the ranks meet in a file
    environ |= {name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC_")}
    environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
    environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(options.ranks))
    environ |= dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], LOOPBACK)
    environ["MASTER_ADDR"] = "127.0.0.1"
    if any(name in environ.get("MPLBACKEND", "inline") for name in ("inline", "ipympl")):
        environ["MPLBACKEND"] = "agg"
    tempdir = None
    if options.script_variables is None:
        environ["OMP_NUM_THREADS"] = str(options.threads)
        tempdir = tempfile.gettempdir()
    else:
        environ |= {name: value.replace("{rank}", str(rank)) for name, value in options.script_variables}
    umask = os.umask(0o077)  # it can only be read by setting it, so for a moment it is the strictest
    os.umask(umask)
    authkey = bytes(multiprocessing.current_process().authkey)
    return Surroundings(environ, sys.path, sys.argv, umask, tempdir, authkey, in_notebook=bool(shell()))
