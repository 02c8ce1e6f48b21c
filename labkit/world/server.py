"""The server: a clean process that starts ranks, and outlives the caller for long enough to clean up after it.

    caller                                         server
    hands over a new socket for each launch  --->
    sends (scratch, count, environ) on it    --->  makes the scratch folder and the socket in it, and starts the ranks
                                             <---  their pids, with that socket; or the error
                                             <---  (pid, exit status) as each one ends
    hangs up, or dies                        --->  kills the ranks and removes the folder

`forking` and `spawning` are the two ways to start a rank. This file and `spawning` never import torch.
"""

import abc
import contextlib
import os
import resource
import selectors
import shutil
import signal
import socket
import sys
from dataclasses import dataclass, field

from labkit.world.wire import Wire

SOCKET = "supervisor"  # its name in the scratch folder


@dataclass
class _Launch:
    caller: Wire
    listener: socket.socket = field(default_factory=lambda: socket.socket(socket.AF_UNIX))
    scratch: str = ""
    running: list[int] = field(default_factory=list)  # pids


class Server(abc.ABC):
    def __init__(self, control: str) -> None:
        self.launches: list[_Launch] = []
        self._control = Wire(int(control))
        self._selector = selectors.PollSelector()
        self._child_ended, self._wake = socket.socketpair()

    @abc.abstractmethod
    def start_rank(self, scratch: str, environ: dict[str, str] | None) -> int:
        """Have a process attach to this launch, and give its pid. Only a script's rank comes with an `environ`."""

    @abc.abstractmethod
    def idle(self) -> None:
        """Called twice a second while nothing happens."""

    def take_back(self, pid: int) -> bool:
        """Whether this rank stays alive after its launch."""
        return False

    def serve(self, parent: int) -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))  # leave no core file
        self._wake.setblocking(False)
        signal.set_wakeup_fd(self._wake.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job is born ignoring it
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        self._selector.register(self._child_ended, selectors.EVENT_READ, self._report_exits)
        self._selector.register(self._control, selectors.EVENT_READ, self._start)
        try:
            while os.getppid() == parent:  # a process that the parent forked may be keeping its sockets open
                events = self._selector.select(timeout=0.5)
                for key, _ in events:
                    key.data()
                if not events:
                    self.idle()
        except EOFError:
            pass
        finally:
            for launch in list(self.launches):
                self._end(launch)

    def stop_serving_in_child(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for inherited in (self._control, self._child_ended, self._wake):
            inherited.close()
        for launch in self.launches:
            launch.caller.close()
            launch.listener.close()

    def _start(self) -> None:
        launch = _Launch(Wire(*self._control.receive_fds(1)))
        self.launches.append(launch)
        self._selector.register(launch.caller, selectors.EVENT_READ, lambda: self._end(launch))
        try:
            (launch.scratch, count, environ), _ = launch.caller.receive()
            os.mkdir(launch.scratch, 0o700)
            launch.listener.bind(f"{launch.scratch}/{SOCKET}")
            launch.listener.listen()
            for _ in range(count):
                launch.running.append(self.start_rank(launch.scratch, environ))
            launch.caller.tell(launch.running, [launch.listener.fileno()])
        except (OSError, EOFError) as error:
            launch.caller.tell(error)

    def _report_exits(self) -> None:
        self._child_ended.recv(4096)
        for launch in self.launches:
            for pid in list(launch.running):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    kill_group(pid)  # its loader workers
                    remove_openmp_marker(pid)
                    launch.running.remove(pid)
                    launch.caller.tell((pid, os.waitstatus_to_exitcode(status)))

    def _end(self, launch: _Launch) -> None:
        kill_and_wait([pid for pid in launch.running if not self.take_back(pid)])
        shutil.rmtree(launch.scratch, ignore_errors=True)
        self.launches.remove(launch)
        self._selector.unregister(launch.caller)
        launch.listener.close()
        launch.caller.close()


def command(module: str, *arguments: object) -> list[str]:
    """The command line of an interpreter that calls this module's `main` with these arguments, as strings."""
    boot = os.path.join(os.path.dirname(__file__), "boot.py")
    return [sys.executable, "-P", boot, module, *map(str, arguments)]


def kill_and_wait(children: list[int]) -> None:
    # Stop them all first, or the survivors would start to complain about the dead.
    for ending in (signal.SIGSTOP, signal.SIGKILL):
        for pid in children:
            kill_group(pid, ending)
    for pid in children:
        os.kill(pid, signal.SIGKILL)  # in case that it has left its group
        os.waitpid(pid, 0)
        remove_openmp_marker(pid)


def kill_group(pid: int, ending: signal.Signals = signal.SIGKILL) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, ending)


def remove_openmp_marker(pid: int) -> None:
    """conda's OpenMP keeps a file for each process, which only an orderly exit removes. Nothing needs it."""
    with contextlib.suppress(OSError):
        os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}")
