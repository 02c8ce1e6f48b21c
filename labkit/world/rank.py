"""The life of a rank: attach, take on the caller's surroundings, join the group, and do each piece of work."""

import contextlib
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import types

import numpy as np
import torch
import torch.distributed as dist

from labkit import shipping
from labkit.common import frames
from labkit.common.files import close_all
from labkit.watch import hooks, recorder, status
from labkit.world import attach, cells, exiting, rendezvous, torch_internals
from labkit.world.attach import Link
from labkit.world.protocol import Finished, Rejoin, Setup, Started

_device = torch.device("cpu")
_last_error: BaseException | None = None  # keeps the failed work's tensors and connections as they were


def device() -> torch.device:
    """The device that labkit chose for this rank: its GPU, or the CPU. The CPU outside a rank."""
    return _device


def main(scratch: str) -> None:
    link = attach.attach(scratch)
    try:
        serve(link)
    finally:
        exiting.leave()


def serve(link: Link) -> None:
    """Do what the supervisor sends, until it hangs up."""
    try:
        _adopt(link.setup, *link.fds[1:])
        _join_group(link, f"{link.setup.scratch}/store")
    except BaseException as error:
        attach.tell(Finished(exiting.ending_of(error)))
        with contextlib.suppress(EOFError):
            while True:
                link.work.receive()
        os._exit(1)
    with contextlib.suppress(EOFError):
        while True:
            message, payload = link.work.receive()
            if isinstance(message, Rejoin):
                _rejoin(link, message.store)
            else:
                _work(link, payload, message.is_last)
    if link.setup.is_live and exiting.has_handler(signal.SIGTERM):  # its world is being closed
        signal.raise_signal(signal.SIGTERM)


def _adopt(setup: Setup, folder: int, stdin: int | None = None) -> None:
    global _device
    callers = setup.surroundings
    set_environ(callers.environ)
    time.tzset()
    os.umask(callers.umask)
    tempfile.tempdir = callers.tempdir
    os.fchdir(folder)
    for name, standard in (("stdout", 1), ("stderr", 2)):
        stream = open(standard, "w", 1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    if stdin is not None:
        os.dup2(stdin, 0)
        sys.stdin = sys.__stdin__ = open(0, closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.path[:] = callers.path
    sys.argv[:] = callers.argv
    for entry in sys.path:  # it may not have existed when the server looked
        if sys.path_importer_cache.get(entry, True) is None:
            del sys.path_importer_cache[entry]
    sys.modules["__main__"] = types.ModuleType("__main__")
    exiting.forget_inherited()
    exiting.keep_serving_tensors()
    if callers.in_notebook:
        cells.act_as_notebook()

    multiprocessing.set_start_method(None, force=True)
    if sys.platform == "linux":  # Python 3.14's default takes seconds for each loader. A script may still choose.
        multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")  # type: ignore[attr-defined]
    multiprocessing.current_process().authkey = callers.authkey
    multiprocessing.current_process()._config["tempdir"] = setup.scratch  # type: ignore[attr-defined]

    dist.set_debug_level_from_env()
    torch.set_num_threads(setup.options.threads)
    torch.default_generator.seed()  # or every rank would draw the same numbers
    np.random.seed()
    random.seed()
    _device = torch.device(setup.options.devices[setup.rank])
    if _device.type == "cuda":
        torch.cuda.set_device(_device)
    rendezvous.prepare(setup.scratch)
    rendezvous.tell_accelerate(is_on_cpu=setup.options.backend == "gloo" and _device.type == "cpu")


def set_environ(wanted: dict[str, str]) -> None:
    inherited = dict(os.environ)
    for name in inherited.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted.items() - inherited.items())


def _join_group(link: Link, store: str) -> None:
    options = link.setup.options
    if options.backend:
        dist.init_process_group(
            options.backend,
            store=dist.FileStore(store, -1),
            rank=link.setup.rank,
            world_size=options.ranks,
            device_id=_device if options.backend == "nccl" else None,
        )
    attach.start_watching(link)


def _work(link: Link, call: shipping.Payload, is_last: bool) -> None:
    global _last_error
    _last_error = None
    pid = os.getpid()
    value: shipping.Payload = []
    may_exit = link.setup.options.backend is None  # as a script or a process of torch's spawn may
    try:
        with exiting.interruptible():
            returned, early_exit = _call(call, may_exit)
            if os.getpid() != pid:  # the user forked, and the child has returned here
                os._exit(0)
            if _device.type == "cuda":
                torch.cuda.synchronize()
            if is_last:
                exiting.join_threads()
            ending = exiting.ending_of(early_exit, is_last)
            value = shipping.pack_value(returned)
            if is_last:  # now, so that the launch can end with a kill, which is quickest
                exiting.finish()
    except BaseException as error:
        if os.getpid() != pid:
            os._exit(1)
        _last_error = error
        ending = exiting.ending_of(error, is_last, may_exit=False)
    exiting.flush_output()
    attach.tell(Finished(ending, takes_more=not is_last), *value)
    close_all(value)


def _call(call: shipping.Payload, may_exit: bool) -> tuple[object, SystemExit | None]:
    """What the function returned, or else its exit with status 0."""
    watching = recorder.current_recorder()
    if watching:
        watching.begin()
    attach.tell(Started(time.monotonic()))
    fn, args = shipping.unpack_call(call)
    attach.tell(Started(time.monotonic(), has_unpacked=True))
    try:
        return status.call_keeping_frame(fn, args), None
    except SystemExit as error:
        if exiting.is_failure(error, may_exit):
            raise
        return None, error


def _rejoin(link: Link, store: str) -> None:
    exiting.stopped_by = None
    leave_groups()
    _join_group(link, store)
    attach.tell(Finished(exiting.ending_of(None, is_last=False), takes_more=True))


def leave_groups() -> None:
    global _last_error
    _last_error = None
    recorder.stop()
    if dist.is_initialized():
        dist.destroy_process_group()


def preload() -> None:
    """Do once the set-up that each rank would otherwise do on first use.

    Nothing here may start a thread, run backward or look at CUDA, as optimizers do: none of those survives a fork.
    """
    import multiprocessing.synchronize  # noqa: F401

    torch_internals.load_compiler()
    hooks.install()
    np.random.seed()
    frames.is_users("/first/use.py")
    torch.set_num_threads(1)
    torch.nn.Linear(2, 2)(torch.ones(2, 2))
    with torch.profiler.record_function("first use"):  # as in every optimizer step
        pass
    shipping.preload()
