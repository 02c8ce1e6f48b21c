"""The processes of one launch, as the caller sees them: their sockets, their output and their end."""

import contextlib
import errno
import math
import multiprocessing
import os
import resource
import secrets
import select
import shutil
import socket
import sys
import tempfile
import time
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

from labkit.common.frames import Place
from labkit.common.words import counted
from labkit.watch.agreement import AGREEMENT_BYTES
from labkit.watch.failures import place_in_dump
from labkit.watch.findings import Finding
from labkit.watch.record import Record
from labkit.watch.ring import RING_BYTES, Ring
from labkit.watch.status import Ending, Status
from labkit.watch.torch_internals import LOOPBACK
from labkit.world.forkserver import ForkServer, fork_server
from labkit.world.options import Options
from labkit.world.protocol import Setup, Wire, anonymous_file, close_all
from labkit.world.result import Result, WorldError
from labkit.world.server import kill_group

_LONGEST_TEMPORARY_FOLDER = 60  # bytes; a socket's path has about 100, and the scratch folder holds sockets
_SLOWEST_START = 120.0  # seconds


class Process:
    """One rank, and what it has said about its present piece of work."""

    def __init__(self, rank: int, owned: contextlib.ExitStack) -> None:
        self.rank, self.pid = rank, 0
        self.far_ends: list[int] = []  # of work, requests, stdout and stderr
        self._handed_over = owned.enter_context(contextlib.ExitStack())
        self._handed_over.callback(close_all, self.far_ends)
        self._memory = anonymous_file(RING_BYTES)
        self._handed_over.callback(os.close, self._memory)
        self.ring = owned.enter_context(contextlib.closing(Ring(self._memory)))
        self.work, self.requests = self._wire(owned), self._wire(owned)
        self.pipes = {stream: self._pipe(owned) for stream in ("stdout", "stderr")}
        self.started: float | None = None
        self.ending: Ending | None = None
        self.parcel: list[int] = []
        self.takes_more = False
        self.exit_status: int | None = None
        self.is_gone = False
        self.asked = self.answered = 0  # requests, counted
        self.answer: Any = None
        self.is_silent = False  # it has left a request unanswered

    def _wire(self, owned: contextlib.ExitStack) -> Wire:
        wire, far_end = Wire.pair()
        self.far_ends.append(far_end)
        return owned.enter_context(contextlib.closing(wire))

    def _pipe(self, owned: contextlib.ExitStack) -> int:
        fd, far_end = os.pipe()
        self.far_ends.append(far_end)
        owned.callback(os.close, fd)
        os.set_blocking(fd, False)
        return fd

    def set_up(self, setup: Setup, agreement: int, *more: int) -> None:
        self.tell(setup, [agreement, self._memory, *more])

    def has_its_ends(self, pid: int) -> None:
        """Not sooner: macOS may discard a socket that is closed here while it is on its way."""
        self.pid = pid
        self._handed_over.close()

    def tell(self, message: object, fds: Iterable[int] = ()) -> None:
        with contextlib.suppress(ConnectionError):  # its death is heard of elsewhere
            self.work.send(message, list(fds))

    def request(self, name: str, *arguments: object, fds: Iterable[int] = ()) -> None:
        self.asked += 1
        with contextlib.suppress(ConnectionError):
            self.requests.send((self.asked, name, *arguments), list(fds))


class Stopwatch:
    """Counts the time for which the caller was running: not while it was suspended, or held up by a pager."""

    def __init__(self) -> None:
        self.seconds, self._last = 0.0, time.monotonic()

    def tick(self, counts: bool = True) -> float:
        before, self._last = self._last, time.monotonic()
        if counts:
            self.seconds += min(self._last - before, 1.0)
        return self.seconds


class StartWatch(Stopwatch):
    """Loading torch may well take longer than the user's timeout, so a start is late only by the time that it idles."""

    def __init__(self) -> None:
        super().__init__()
        self._all = Stopwatch()

    def is_late(self, pids: Iterable[int], timeout: float) -> bool:
        if timeout == math.inf:
            return False
        return self.tick(not any(map(_is_busy, pids))) > max(timeout, 1) or self._all.tick() > timeout + _SLOWEST_START


def _is_busy(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    return False


class Ranks:
    def __init__(
        self,
        options: Options,
        timeout: float,
        environ: dict[str, str] | None = None,
        is_live: bool = False,
        stdin: int | None = None,
    ) -> None:
        self.options, self._environ, self._is_live, self._stdin = options, environ or {}, is_live, stdin
        # Live ranks count their calls even when unwatched, so that none is left to pair with the next cell's.
        self.counts_calls = options.watch or is_live
        self.drift_reported: set[str] = set()
        self.at_rest: dict[int, Status] = {}  # of live ranks, when each last finished
        self.is_stopped = False
        server = fork_server(options.start_method)
        try:
            self._start(server, timeout)
        except EOFError:  # the server was dead, or died just now
            server = fork_server(options.start_method, instead_of=server)
            try:
                self._start(server, timeout)
            except EOFError:
                raise RuntimeError(
                    f"labkit's fork server did not start. Run `labkit doctor`.\n{server.last_words()}"
                ) from None

    @property
    def is_watched(self) -> bool:
        return self.options.watch and self.counts_calls

    def _start(self, server: ForkServer, timeout: float) -> None:
        self.processes: dict[int, Process] = {}  # by rank
        self.owned = owned = contextlib.ExitStack()
        self.close = weakref.finalize(self, _close, owned, os.getpid())
        pids: list[int] = []
        try:
            self.scratch = os.path.join(_temporary_folder(), f"labkit-{secrets.token_hex(6)}")
            self.agreement = anonymous_file(AGREEMENT_BYTES)
            owned.callback(os.close, self.agreement)
            self.processes = {rank: Process(rank, owned) for rank in range(self.options.ranks)}
            with contextlib.ExitStack() as lent:
                folder = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))  # by descriptor, as it may have no name
                lent.callback(os.close, folder)
                self.leash, far_end = Wire.pair()
                lent.callback(os.close, far_end)
                owned.callback(self.leash.close)
                owned.callback(_let_go, self.leash, pids, self.scratch, server)
                self.leash.send(self.scratch, [fd for process in self.processes.values() for fd in process.far_ends])
                server.request(far_end)
                surroundings = [folder] if self._stdin is None else [folder, self._stdin]
                for process in self.processes.values():
                    pids.append(self._next_pid(server, timeout))
                    process.set_up(self.setup(process.rank), self.agreement, *surroundings)
                    process.has_its_ends(pids[-1])
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise _with_remedy(error, self.options.ranks) from None
            raise

    def _next_pid(self, server: ForkServer, timeout: float) -> int:
        poll, watch = select.poll(), StartWatch()
        poll.register(self.leash, select.POLLIN)
        while not poll.poll(50):
            if server.process.poll() is not None:
                raise EOFError
            if watch.is_late([server.process.pid], timeout):
                server.process.kill()
                server.process.wait()
                summary = f"Timed out after {timeout:g} s, before any of your code ran: labkit's fork server hung."
                hint = "See whether `python -c 'import torch'` hangs too. The next call starts a new server."
                finding = Finding("timeout", summary, [], hint, details=server.last_words())
                raise WorldError(finding, Result([None] * self.options.ranks, [finding], Record()))
        pid, _ = self.leash.receive()
        if isinstance(pid, OSError):
            raise pid
        return pid

    def setup(self, rank: int) -> Setup:
        size = str(self.options.ranks)
        settings = {
            **{"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size},
            **{"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK, "MASTER_ADDR": "127.0.0.1"},
            "OMP_NUM_THREADS": str(self.options.threads),
            **{name: value.replace("{rank}", str(rank)) for name, value in self._environ.items()},
        }
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC_")}
        if any(name in inherited.get("MPLBACKEND", "inline") for name in ("inline", "ipympl")):
            settings["MPLBACKEND"] = "agg"
        variables = {"MASTER_PORT": "29500"} | inherited | settings  # never opened: the rendezvous is a file
        authkey = bytes(multiprocessing.current_process().authkey)
        return Setup(rank, self.options, self.scratch, self._is_live, variables, sys.path, sys.argv, authkey)

    def dumped_place(self, process: Process) -> Place | None:
        """Where it was when faulthandler last wrote its stack."""
        try:
            return place_in_dump(Path(self.scratch, f"stack-{process.pid}").read_text(errors="replace"))
        except OSError:
            return None


def _temporary_folder() -> str:
    folder = os.path.abspath(tempfile.gettempdir())
    return "/tmp" if len(os.fsencode(folder)) > _LONGEST_TEMPORARY_FOLDER and os.access("/tmp", os.W_OK) else folder


def _with_remedy(error: OSError, ranks: int) -> OSError:
    if error.errno in (errno.EMFILE, errno.ENFILE, errno.ETOOMANYREFS):
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        why = f"only {limit} files may be open at once. Raise the limit with `ulimit -n`, or use fewer ranks."
    elif error.errno in (errno.EAGAIN, errno.ENOMEM):
        why = f"the system is out of processes or memory ({error.strerror}). Use fewer ranks."
    elif error.filename or "temporary directory" in str(error):
        why = f"labkit cannot write in the temporary folder ({error}). Set TMPDIR to a folder that you can write in."
    else:
        return error
    return OSError(f"Could not start {counted(ranks, 'rank')}: {why}")


def _close(owned: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # not in a process that the notebook forked
        owned.close()


def _let_go(leash: Wire, pids: list[int], scratch: str, server: ForkServer) -> None:
    """Have the server kill the ranks, and wait until it has. If it has died, do its work."""
    with contextlib.suppress(OSError):
        leash.socket.shutdown(socket.SHUT_WR)
    if not pids and server.process.poll() is None:
        return  # still loading torch; it will find the leash closed
    leash.socket.settimeout(10)
    with contextlib.suppress(OSError):
        while leash.socket.recv(4096):
            pass
    if os.path.exists(scratch):
        for pid in pids:
            kill_group(pid)
        shutil.rmtree(scratch, ignore_errors=True)
