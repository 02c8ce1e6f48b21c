"""Where ranks cannot be forked: an interpreter that serves one launch after another, and carries nothing over.

    import torch --> take a snapshot --> be a rank --> restore the snapshot --> tell the server, and wait
                                            ^                  |                            |
                                            |                  +--> exit, if anything       |
                                            |                       is left over            |
                                            +-----------------------------------------------+

The snapshot undoes whatever the run changed in Python. What it cannot undo is measured before and after the run, and
a rank in which any of it differs is not used again. A library that the run imported cannot be unloaded, so that rank
exits too, and lists the modules for later interpreters to import before their snapshot.
"""

import contextlib
import contextvars
import faulthandler
import fcntl
import gc
import importlib
import locale
import multiprocessing.heap
import multiprocessing.resource_sharer
import operator
import os
import resource
import signal
import socket
import sys
import threading
import warnings
import weakref
from collections.abc import Callable

import numpy as np
import psutil
import torch

from labkit.common import patches
from labkit.common.files import close_all
from labkit.common.frames import LABKIT, STDLIB, is_users, package_of
from labkit.watch import hooks
from labkit.world import attach, exiting, outsiders, rank, torch_internals
from labkit.world.snapshot import Snapshot
from labkit.world.wire import Wire

# Others may read RANK as they are imported, as Lightning does, so they must not be imported ahead of a run.
_IMPORTED_AHEAD = {"torch", "numpy", "scipy", "sklearn", "pandas", "matplotlib", "gymnasium", "tqdm", "sympy", "labkit"}
_MOST_GROWTH = 150 << 20  # bytes
_MOST_NEW_FDS = 4  # the work socket, and those by which torch reaches the managers of its shared memory
_TORCH_GETTERS = (
    "is_grad_enabled is_inference_mode_enabled is_anomaly_enabled get_default_dtype get_deterministic_debug_mode "
    "get_float32_matmul_precision get_num_interop_threads cuda.is_initialized"
)
_TORCH_FLAGS = "mkldnn.enabled mkldnn.deterministic cudnn.enabled cudnn.benchmark cudnn.deterministic cudnn.allow_tf32"

_FINALIZERS: dict[weakref.finalize, object] = vars(weakref.finalize)["_registry"]
_audit_hooks = bytearray()  # their names, where no snapshot reaches


class _Baseline:
    """This interpreter as it is before a run."""

    __slots__ = (
        "_environ",
        "_fds",
        "_finalizers",
        "_handlers",
        "_memory",
        "_snapshot",
        "_state",
        "modules",
    )  # so that it is not restored itself

    def __init__(self) -> None:
        self.modules = set(sys.modules)
        self._environ = dict(os.environ)
        self._finalizers = set(_FINALIZERS)
        self._handlers = {signum: signal.getsignal(signum) for signum in signal.valid_signals() - {exiting.WAKE}}
        self._state = _state()
        self._snapshot = Snapshot()
        self._memory = psutil.Process().memory_info().rss
        self._fds = psutil.Process().num_fds()

    def restore(self) -> bool:
        """Whether nothing is left of the run."""
        for signum, handler in self._handlers.items():  # a loader with workers sets one
            if handler is not None and signal.getsignal(signum) != handler:
                signal.signal(signum, handler)
        if _state() != self._state:
            return False
        rank.set_environ(self._environ)
        for finalizer in _FINALIZERS.keys() - self._finalizers:  # the snapshot would only forget them
            pending = finalizer.detach()
            if pending:
                _, function, args, kwargs = pending
                function(*args, **kwargs)
        # multiprocessing never closes the memory behind a Value or a Barrier that it has unpickled.
        arenas = [thing for thing in gc.get_objects() if type(thing) is multiprocessing.heap.Arena]
        self._snapshot.restore()
        while arenas:
            os.close(arenas.pop().fd)  # type: ignore[attr-defined]
        gc.collect()
        process = psutil.Process()
        return (
            process.memory_info().rss <= self._memory + _MOST_GROWTH and process.num_fds() <= self._fds + _MOST_NEW_FDS
        )


def main(server_fd: str, imports_fd: str) -> None:
    server = Wire(int(server_fd))
    imports = int(imports_fd)
    os.set_inheritable(imports, False)
    fcntl.fcntl(imports, fcntl.F_SETFL, os.O_APPEND)
    os.environ["MPLBACKEND"] = "agg"
    patches.wrap(sys, "addaudithook", _add_audit_hook)
    rank.preload()
    hooks.uninstall()  # a run that is not watched must not pay for the hooks
    imported = None
    try:
        while True:
            scratch, _ = server.receive()
            wanted = os.pread(imports, 1 << 24, 0).decode().split()
            if wanted != imported:
                imported = wanted
                baseline = None  # or the new snapshot would hold the old one
                _import(wanted)
                baseline = _Baseline()
            assert baseline
            work = _serve(scratch)
            libraries = [name for name in list(sys.modules) if name not in baseline.modules and _is_library(name)]
            os.write(
                imports, "".join(f"{name} " for name in libraries if name.split(".")[0] in _IMPORTED_AHEAD).encode()
            )
            if libraries or not baseline.restore():
                break
            server.send("ready")
            work.close()  # only now, since the caller then has the server kill every rank that is not ready
    finally:
        exiting.leave()


def _add_audit_hook(add: Callable, hook: Callable) -> None:
    """None can be removed, so labkit's own is added only once, and any other is a change of state."""
    is_ours = str(getattr(hook, "__module__", "")).startswith("labkit.")
    name = f"{hook.__module__}.{hook.__qualname__};".encode() if is_ours else b"?"
    if not is_ours or name not in _audit_hooks:
        _audit_hooks.extend(name)
        add(hook)


def _import(names: list[str]) -> None:
    for name in names:
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            importlib.import_module(name)


def _serve(scratch: str) -> Wire:
    """Be a rank. Then end the threads and close the descriptors of the launch, except for the work socket."""
    link = attach.attach(scratch)
    contextvars.Context().run(rank.serve, link)
    exiting.wind_down()
    rank.leave_groups()
    hooks.uninstall()
    multiprocessing.resource_sharer.stop()
    faulthandler.disable()
    faulthandler.unregister(attach.DUMP_STACK)
    attach.link = None
    link.requests.socket.shutdown(socket.SHUT_RDWR)
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join(1)
    link.requests.close()
    close_all(link.fds)
    return link.work


def _is_library(name: str) -> bool:
    """The user's own Python files and the standard library are simply imported again."""
    filename = str(getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or "")
    if not filename or (filename.startswith(STDLIB) and not package_of(filename)):
        return False
    return filename.startswith(LABKIT) or not (filename.endswith(".py") and is_users(filename))


def _state() -> list[object]:
    """What a run can change outside Python's objects, other than what each rank sets as it starts."""
    process = psutil.Process()
    signals = signal.valid_signals() - {exiting.WAKE}
    limits = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
    return [
        [thread.is_alive() for thread in threading.enumerate()],
        outsiders.have_other_children({process.pid}),
        process.nice(),
        getattr(process, "cpu_affinity", list)(),
        list(map(signal.getsignal, signals)),
        signal.getitimer(signal.ITIMER_REAL),
        list(map(resource.getrlimit, limits)),
        locale.setlocale(locale.LC_ALL),
        [sys.getrecursionlimit(), sys.getswitchinterval(), sys.gettrace(), sys.getprofile(), gc.isenabled()],
        _audit_hooks.count(b"?"),
        np.geterr(),
        [getter() for getter in operator.attrgetter(*_TORCH_GETTERS.split())(torch)],
        operator.attrgetter(*_TORCH_FLAGS.split())(torch.backends),
        [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cpu", "cuda")],
        sys.float_info.min / 2 > 0,  # unless denormal numbers are flushed to zero
        torch_internals.hidden_modes(),
    ]
