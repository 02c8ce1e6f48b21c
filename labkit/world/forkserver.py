"""The caller's end of the server: start it when needed, replace it when it has died, and ask it for ranks."""

import atexit
import contextlib
import errno
import os
import resource
import subprocess
import sys
import threading
import weakref

from labkit.common.files import anonymous_file
from labkit.common.words import counted
from labkit.world.server import command, remove_openmp_marker
from labkit.world.wire import Wire

# A thread pool that exists before a fork is broken after it, so the server has none.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_MODULES = {"fork": "labkit.world.forking", "spawn": "labkit.world.spawning"}


class ForkServer:
    def __init__(self, method: str) -> None:
        self.method = method
        while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
            pass  # a standard stream is missing, and a socket must not take its number
        os.close(spare)
        self._errors = anonymous_file()
        weakref.finalize(self, os.close, self._errors)
        self._control, theirs = Wire.pair()
        # Not the working folder: a user's types.py there would break the import of torch.
        users = sys.path[:1]
        with contextlib.suppress(FileNotFoundError):
            users.append(os.getcwd())
        path = [entry for entry in sys.path if os.path.isabs(entry) and entry not in users]
        settings = {"PYTHONPATH": os.pathsep.join(path), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}  # no CUDA context
        try:
            self.process = subprocess.Popen(
                command(_MODULES[method], theirs, os.getpid()),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                pass_fds=[theirs],
                cwd="/",
                env=os.environ | _ONE_THREAD | settings,
                start_new_session=True,  # an interrupt is for the caller to handle
            )
        finally:
            os.close(theirs)

    def hand_over(self, connection: int) -> None:
        """One system call, so that no interrupt can leave half a message in the socket that all launches share."""
        with contextlib.suppress(ConnectionError):  # the server has gone, which the caller will see
            self._control.send_fds([connection])

    def last_words(self) -> str:
        return os.pread(self._errors, 1 << 16, 0).decode(errors="replace").strip()

    def stop(self) -> None:
        self._control.close()
        self.process.terminate()
        try:
            self.process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        remove_openmp_marker(self.process.pid)


_servers: dict[tuple, ForkServer] = {}
_lock = threading.Lock()


def start_method() -> str:
    # macOS's system libraries are not safe to use after a fork.
    method = os.environ.get("LABKIT_START_METHOD") or ("fork" if sys.platform == "linux" else "spawn")
    if method not in _MODULES:
        raise ValueError(f"LABKIT_START_METHOD is {method!r}. Set it to 'fork' or 'spawn', or leave it unset.")
    return method


def fork_server(method: str | None = None, instead_of: ForkServer | None = None) -> ForkServer:
    """A running server. It returns at once: a new server goes on loading torch in the background."""
    method = method or start_method()
    key = method, os.environ.get("PYTHONHASHSEED")  # an interpreter cannot change its seed
    with _lock:
        server = _servers.get(key)
        if server is None or server is instead_of or server.process.poll() is not None:
            if server is not None:
                server.stop()
            _raise_open_file_limit()
            server = _servers[key] = ForkServer(method)
        return server


def _raise_open_file_limit() -> None:
    """Every shared tensor costs a descriptor, and the usual soft limit is 256 or 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def with_remedy(error: OSError, ranks: int) -> OSError:
    """An error from starting ranks, reworded to say what to do about it."""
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


@atexit.register
def stop_servers() -> None:
    with _lock:
        while _servers:
            _servers.popitem()[1].stop()


def _forget_parents_servers() -> None:
    global _lock
    _lock = threading.Lock()
    for server in _servers.values():
        server.process.returncode = 0  # not this process's child
    _servers.clear()


os.register_at_fork(after_in_child=_forget_parents_servers)
