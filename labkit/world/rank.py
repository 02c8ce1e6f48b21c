"""The life of a rank: take on the caller's surroundings, join the group, and do each piece of work that it is sent."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
import types
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from labkit.common import frames
from labkit.shipping import pack_value, unpack_call
from labkit.watch import hooks, recorder
from labkit.watch.agreement import Agreement
from labkit.watch.failures import Failure, capture, is_a_return
from labkit.watch.recorder import current_recorder
from labkit.watch.ring import Ring
from labkit.watch.status import take_ending, take_notes, take_status
from labkit.world import exiting, outsiders
from labkit.world.protocol import Assignment, Finished, Setup, Started, Stopped, Unwatched, Wire, close_all
from labkit.world.rendezvous import OneWorldForAccelerate, replace_tcp_store
from labkit.world.scheduling import calm_gloo

DUMP_STACK = signal.SIGURG  # ignored by default, so harmless before the handler is there


class Link(NamedTuple):
    """A process's ties to its supervisor."""

    work: Wire
    requests: Wire
    setup: Setup


link: Link | None = None
_device = torch.device("cpu")
_last_error: BaseException | None = None  # keeps the failed work's tensors and connections as they were
handlers: dict[str, Callable] = {  # of the supervisor's requests
    "status": lambda: take_status(link.setup.rank if link else 0),
    "notes": take_notes,
    "check": lambda kind, question: (own := current_recorder()) and own.checks.answer(kind, question),
    "threads": lambda: outsiders.has_other_threads(threading.main_thread()),
    "has handler": exiting.has_handler,
    "interrupt": exiting.interrupt,
    "abandon": exiting.abandon,
}


def device() -> torch.device:
    """The device that labkit chose for this rank: its GPU, or the CPU. The CPU outside a rank."""
    return _device


def preload() -> None:
    """Do once, in the fork server, the set-up that each rank would otherwise do on first use.

    Nothing here may start a thread, run backward or look at CUDA, as optimizers do: none of those survives a fork.
    """
    import multiprocessing.synchronize  # noqa: F401

    np.random.seed()
    frames.is_users("/first/use.py")
    getattr(torch._dynamo.trace_rules, "clear_lru_cache", int)()  # as init_process_group does
    torch.set_num_threads(1)
    torch.nn.Linear(2, 2)(torch.ones(2, 2))
    with torch.profiler.record_function("first use"):  # as in every optimizer step
        pass


def main(work_fd: int, requests_fd: int, stdout: int, stderr: int) -> None:
    gc.enable()
    work = Wire(work_fd)
    _redirect_output(stdout, stderr)
    try:
        setup, (agreement, ring, *surroundings) = work.receive()
        connect(Link(work, Wire(requests_fd), setup))
        _adopt(setup, *surroundings)
        _join_group(setup)
        start_watching(agreement, ring)
    except BaseException as error:
        with contextlib.suppress(BaseException):
            work.send(Finished(take_ending(capture(error))))
            while True:
                work.receive()
        os._exit(1)
    try:
        while exiting.stopped_by is None:
            _run(*work.receive(), work=work, exit_is_clean=setup.options.backend is None)
    except EOFError:
        if setup.is_live and exiting.has_handler(signal.SIGTERM):  # its world is being closed
            signal.raise_signal(signal.SIGTERM)
    finally:
        exiting.leave()


def connect(new: Link) -> None:
    """From now on this process answers requests, can be stopped, and leaves its stack behind if it crashes."""
    global link
    link = new
    stacks = os.open(f"{new.setup.scratch}/stack-{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(stacks)
    faulthandler.register(DUMP_STACK, stacks)
    exiting.allow_interrupts()
    threading.Thread(target=_answer, args=(new.requests,), name="labkit", daemon=True).start()


def _disconnect() -> None:
    """Or a child would keep the sockets open, and hide this process's end."""
    global link
    if link:
        link.work.close()
        link.requests.close()
    link = None


os.register_at_fork(after_in_child=_disconnect)


def _redirect_output(stdout: int, stderr: int) -> None:
    for name, fd, standard in (("stdout", stdout, 1), ("stderr", stderr, 2)):
        os.dup2(fd, standard)
        os.close(fd)
        stream = open(standard, "w", 1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _adopt(setup: Setup, folder: int, stdin: int | None = None) -> None:
    global _device
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))  # leave no core file
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job is born ignoring it
    inherited = dict(os.environ)
    for name in inherited.keys() - setup.environ.keys():
        del os.environ[name]
    os.environ.update(setup.environ.items() - inherited.items())
    os.fchdir(folder)
    os.close(folder)
    if stdin is not None:
        os.dup2(stdin, 0)
        os.close(stdin)
        sys.stdin = sys.__stdin__ = open(0, closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.path[:], sys.argv[:] = setup.path, setup.argv
    for entry in sys.path:  # it may not have existed when the server looked
        if sys.path_importer_cache.get(entry, True) is None:
            del sys.path_importer_cache[entry]
    exiting.forget_inherited()
    exiting.keep_serving_tensors()
    sys.modules["__main__"] = types.ModuleType("__main__")
    dist.set_debug_level_from_env()
    torch.set_num_threads(setup.options.threads)
    remove_openmp_marker(os.getpid())  # now, in case that the server dies first
    torch.default_generator.seed()  # or every fork would draw the same numbers
    np.random.seed()
    multiprocessing.set_start_method(None, force=True)
    if sys.platform == "linux":  # Python 3.14's default takes seconds for each loader. A script may still choose.
        multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")  # type: ignore[attr-defined]
    multiprocessing.current_process().authkey = setup.authkey
    multiprocessing.current_process()._config["tempdir"] = setup.scratch  # type: ignore[attr-defined]
    _device = torch.device(setup.options.devices[setup.rank])
    if _device.type == "cuda":
        torch.cuda.set_device(_device)


def _join_group(setup: Setup) -> None:
    replace_tcp_store(setup.scratch)
    calm_gloo()
    sys.meta_path.insert(0, OneWorldForAccelerate(setup.options.backend == "gloo" and _device.type == "cpu"))
    if backend := setup.options.backend:
        dist.init_process_group(
            backend,
            store=dist.FileStore(f"{setup.scratch}/store", -1),
            rank=setup.rank,
            world_size=setup.options.ranks,
            device_id=_device if backend == "nccl" else None,
        )


def start_watching(agreement: int, ring: int) -> None:
    assert link
    work, setup, options = link.work, link.setup, link.setup.options
    if not options.watch and not setup.is_live:
        hooks.uninstall()
    elif lacking := hooks.install():
        work.send(Unwatched(lacking))
    else:
        recorder.start(
            setup.rank,
            Ring(ring),
            Agreement(agreement) if options.watch else None,
            lambda call: work.send(Stopped(call)),
            checked=options.watch,
            ignore=options.ignore,
            drift_every_step=options.drift_every_step,
        )
    os.close(ring)


def _answer(requests: Wire) -> None:
    """Answers even while the main thread is blocked, and ends the rank if the caller has gone."""
    try:
        while True:
            (number, name, *arguments), fds = requests.receive()
            try:
                answer = handlers[name](*arguments)
            except Exception:  # the rank's other threads are changing what is being read
                answer = None
            requests.send((number, answer))
            close_all(fds)
    finally:
        os.killpg(0, signal.SIGKILL)


def _run(assignment: Assignment, parcel: list[int], work: Wire, exit_is_clean: bool) -> None:
    global _last_error
    pid, is_last = os.getpid(), assignment.is_last
    _last_error, value, clean_exit, fds = None, None, None, []
    try:
        if watching := current_recorder():
            watching.begin()
        work.send(Started(time.monotonic()))
        fn, args = unpack_call(parcel)
        work.send(Started(time.monotonic()))
        try:
            value = fn(*args)
        except SystemExit as error:
            if not exit_is_clean or error.code not in (0, None):
                raise
            clean_exit = early_exit(error)
        if os.getpid() != pid:  # the user forked, and the child has returned here
            os._exit(0)
        if _device.type == "cuda":
            torch.cuda.synchronize()
        if is_last:
            exiting.join_threads()
        ending = take_ending(None, clean_exit, is_last)
        fds = pack_value(value)
        if is_last:  # now, so that the launch can end with a kill, which is quickest
            exiting.finish()
    except BaseException as error:
        if os.getpid() != pid:
            os._exit(1)
        _last_error = error
        ending = take_ending(capture(error), is_last=is_last)
    exiting.flush_output()
    work.send(Finished(ending, takes_more=not is_last), fds)
    close_all(fds)


def early_exit(error: SystemExit) -> Failure | None:
    return None if is_a_return(error) else capture(error)


def remove_openmp_marker(pid: int) -> None:
    """conda's OpenMP keeps a file for each process, which only an orderly exit removes. Nothing needs it."""
    with contextlib.suppress(OSError):
        os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}")
