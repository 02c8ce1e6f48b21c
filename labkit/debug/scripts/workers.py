"""Bring the workers that a script starts under the same watch as any rank.

For each worker, the script's process asks the supervisor for the sockets and pipes that any rank has, and hands them
on: by fork, in what multiprocessing sends to a spawned child ahead of all else, or on a subprocess's command line.
`following.py` is the supervisor's side of this.
"""

import contextlib
import functools
import gc
import importlib.machinery
import inspect
import json
import multiprocessing.popen_fork
import multiprocessing.reduction
import multiprocessing.spawn
import os
import pickle
import select
import shutil
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.multiprocessing.spawn import _wrap as spawn_target

from labkit.common.frames import LABKIT, is_users
from labkit.common.words import PARENT
from labkit.debug.scripts import script
from labkit.debug.scripts.messages import Dismissed, Handled, Joined, Launched, Notes, StartsWorkers, Wanted
from labkit.debug.scripts.script import wrap
from labkit.watch.agreement import digest
from labkit.watch.failures import Failure, capture
from labkit.watch.recorder import current_recorder
from labkit.watch.status import take_ending, take_notes
from labkit.world import exiting, rank
from labkit.world.protocol import Finished, Started, Wire, close_all
from labkit.world.rendezvous import meeting, replace_tcp_store
from labkit.world.scheduling import calm_gloo
from labkit.world.server import command

_PLUMBING = "multiprocessing", "torch.multiprocessing", "concurrent.", "threading", "labkit.", "contextlib"

_gpus = 0  # that the rehearsal shows
_scratch = ""
_script_pid = 0
_parents_pipes: list[int] = []  # inodes
_workers: dict[int, Any] = {}  # by pid
_statuses: dict[int, int] = {}  # of those that have been waited for
_starting = threading.local()  # `worker`: the descriptors for the process that this thread is starting, if any
_asking = threading.RLock()
_has_joined = _has_started_workers = _has_ended = False


def run_script(name: str, arguments: list[str], is_module: bool, gpus: int, set_up: bytes) -> None:
    """The work of each rank of `labkit run`."""
    global _script_pid
    assert rank.link
    setup, _script_pid = rank.link.setup, os.getpid()
    _parents_pipes.extend(os.fstat(fd).st_ino for fd in (1, 2))
    _prepare(setup.scratch, gpus)
    script.mend_frameworks(is_alone=setup.options.ranks == 1)
    wrap(dist.distributed_c10d, "_new_process_group_helper", _join if setup.options.ranks == 1 else _note_join)
    if setup.options.ranks == 1:
        wrap(subprocess.Popen, "__init__", _start_command)
        wrap(subprocess.Popen, "send_signal", _dismiss)
        wrap(multiprocessing.popen_fork.Popen, "_send_signal", _dismiss)
        BaseProcess.exitcode = property(functools.partial(_exit_code, vars(BaseProcess)["exitcode"].fget))  # type: ignore[assignment, method-assign]
        rank.handlers["exit status"] = lambda pid: _workers[pid].poll() if pid in _workers else _statuses[pid]
    Path(setup.scratch, f"set-up-{setup.rank}").write_bytes(set_up)
    pickle.loads(set_up)()
    try:
        _run_out(name, arguments, is_module)
    finally:
        if _has_started_workers and not _has_joined:
            _tell(StartsWorkers())
        for worker in list(_workers.values()) if exiting.stopped_by else ():
            if isinstance(worker, subprocess.Popen):
                worker.wait()  # or it would be killed, half way through its own ending, with this process's group


def _run_out(name: str, arguments: list[str], is_module: bool) -> None:
    """Threads and exit handlers are a part of the work, since they may make calls."""
    has_failed = True
    try:
        script.run_as_main(name, arguments, is_module)
        has_failed = False
    except SystemExit as error:
        has_failed = error.code not in (0, None)
        raise
    finally:
        if not has_failed:
            exiting.join_threads()
            exiting.run_exit_handlers()


def _prepare(scratch: str, gpus: int) -> None:
    """What every Python process of the script's needs, whether it is followed or not."""
    global _scratch, _gpus
    _scratch, _gpus = scratch, gpus
    replace_tcp_store(scratch)
    wrap(BaseProcess, "start", _start_process)
    wrap(BaseProcess, "_bootstrap", _bootstrap)
    wrap(multiprocessing.spawn, "get_preparation_data", _preparation)
    if gpus:
        from labkit.debug.scripts import rehearsal

        rehearsal.rehearse(gpus)


def _tell(message: object, *fds: int) -> None:
    if rank.link:
        rank.link.work.send(message, fds)


# In the parent


def _follows() -> bool:
    """The children of a process that is in a group already are its helpers."""
    return os.getpid() == _script_pid and not dist.is_initialized()


@contextlib.contextmanager
def _enlisting(number: int | None) -> Iterator[tuple[list[int], Callable[[Any], None]]]:
    """The worker's descriptors, and a function to call with it once it runs."""
    assert rank.link
    with _asking:
        for pid, worker in list(_workers.items()):
            if worker.returncode is not None:
                _statuses[pid] = _workers.pop(pid).returncode
        if (recorder := current_recorder()) and not _has_joined:
            recorder.rank = PARENT
        _tell(Wanted(number, set(_workers), _gpus, _parents_pipes))
        fds: list[int] = []
        started: list[Any] = []
        with contextlib.suppress(EOFError):  # the run is being stopped
            _, fds = rank.link.work.receive()
        try:
            yield fds, started.append
        finally:
            close_all(fds)
            if fds:
                _workers.update((worker.pid, worker) for worker in started)
                _tell(Launched(started[0].pid if started else 0))


def _start_process(start: Callable, process: Any) -> None:
    global _has_started_workers
    _starting.worker = [] if _is_worker(process) else None
    try:
        if _starting.worker is None or not _follows() or not rank.link:
            return start(process)
        if rank.link.setup.options.ranks > 1:
            _has_started_workers = True
            if process._target is spawn_target:
                _tell(StartsWorkers())
            return start(process)
        with _enlisting(_number_of(process)) as (_starting.worker, started), script.as_plain_python():
            start(process)
            started(process._popen)
    finally:
        _starting.worker = None


def _is_worker(process: Any) -> bool:
    """Not a process that a library starts for its own purposes, such as a loader's worker or a manager."""
    code = getattr(process._target or type(process).run, "__code__", None)
    if process._target is spawn_target or (code and is_users(code.co_filename)):
        return True
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module == "multiprocessing.managers":
            return False
        if not module.startswith(_PLUMBING):
            return module == "__main__" or is_users(frame.f_code.co_filename)
    return True  # a pool is replacing one of its workers


def _number_of(process: Any) -> int | None:
    if process._target is spawn_target:
        return process._args[1]
    number = getattr(process, "rank", None)
    with contextlib.suppress(TypeError, ValueError):
        number = inspect.signature(process._target).bind(*process._args, **process._kwargs).arguments.get("rank")
    return number if type(number) is int and number >= 0 else None


class _OnLoad:
    """Unpickling this calls the function."""

    def __init__(self, function: Callable, *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple:
        return self._call


class _Descriptor(int):
    def __reduce__(self) -> tuple:
        return _detach, (multiprocessing.reduction.DupFd(int(self)),)


def _detach(duplicate: Any) -> int:
    return duplicate.detach()


def _preparation(get: Callable, name: str) -> dict[str, Any]:
    """A spawned child unpickles this before it imports the script, and before its arguments."""
    data, fds = get(name), getattr(_starting, "worker", None)
    if fds is not None or _gpus:
        find_labkit = _OnLoad(multiprocessing.spawn.prepare, {"sys_path": [str(Path(LABKIT).parent), *sys.path]})
        data["labkit"] = find_labkit, _OnLoad(_spawned, _scratch, _gpus, list(map(_Descriptor, fds or [])))
    return data


def _start_command(init: Callable, popen: Any, args: Any, *more: Any, **options: Any) -> None:
    """Follows `python script.py` and `python -m module` for the user's own code, as Lightning starts its ranks."""
    is_plain = isinstance(args, list | tuple) and not (more or options.get("shell") or options.get("executable"))
    python, *words = map(os.fsdecode, args) if is_plain and args and _follows() else [""]
    flags = [words.pop(0)] if words[:1] == ["-u"] else []
    if not words or not _is_this_python(python) or not _is_users_script(words, options.get("cwd")):
        return init(popen, args, *more, **options)
    environ = os.environ if options.get("env") is None else options["env"]
    numbers = [environ[name] for name in ("RANK", "LOCAL_RANK") if environ.get(name, "0") not in ("0", "")]
    with _enlisting(int(numbers[0]) if numbers and numbers[0].isdecimal() else None) as (fds, started):
        if not fds:
            return init(popen, args, **options)
        python, *boot = command(__name__, *fds)
        options["pass_fds"] = [*options.get("pass_fds", ()), *fds]
        options["env"] = {**environ, "LABKIT_COMMAND": json.dumps(words)}
        init(popen, [python, *flags, *boot], **options | {"close_fds": True})
        popen.args = args
        started(popen)


def _is_this_python(program: str) -> bool:
    found = shutil.which(program)
    return bool(found and Path(found).parent == Path(sys.executable).parent and os.path.samefile(found, sys.executable))


def _is_users_script(words: list[str], folder: Any) -> bool:
    if words[0] != "-m":
        path = Path(folder or "", words[0]).absolute()
        return path.is_file() and is_users(str(path))
    name, own = "".join(words[1:2]), sys.modules["__main__"].__spec__
    top = importlib.machinery.PathFinder.find_spec(name.partition(".")[0], [os.path.abspath(folder or "")])
    return bool(top or (own and own.name == name))


def _dismiss(send: Callable, popen: Any, signum: int) -> None:
    if popen.pid in _workers and popen.returncode is None and rank.link:
        done, far_end = os.pipe()
        _tell(Dismissed(popen.pid), far_end)
        os.close(far_end)
        poll = select.poll()
        poll.register(done)
        poll.poll(1000)
        os.close(done)
    send(popen, signum)


def _exit_code(get: Callable, process: Any) -> int | None:
    if (code := get(process)) and (process.pid in _workers or process.pid in _statuses):
        _tell(Handled(process.pid))
    return code


def _note_join(make: Callable, *args: Any, **kwargs: Any) -> Any:
    global _has_joined
    _has_joined = True
    return make(*args, **kwargs)


def _join(make: Callable, *args: Any, **kwargs: Any) -> Any:
    """A worker's rank is the one that it takes in a group. The group is told from any other by its store."""
    if (recorder := current_recorder()) and not dist.is_initialized():
        given = inspect.signature(make).bind(*args, **kwargs).arguments
        size, own, store = given["group_size"], given["group_rank"], given["store"]
        if size > 1 and own is not None:
            while hasattr(store, "underlying_store"):
                store = store.underlying_store
            place = digest((getattr(store, "path", ""), getattr(store, "port", 0), size))
            recorder.rank, recorder.groups.epoch = own, digest(meeting(_scratch, f"group{place}", own)) % 10**9
            recorder.ring.name(own)
            _tell(Joined(own))
    return _note_join(make, *args, **kwargs)


# In a worker


def _arrive(fds: list[int]) -> None:
    work, requests, *outputs = fds
    wire = Wire(work)
    setup, (agreement, ring) = wire.receive()
    wanted, _ = wire.receive()
    for fd, standard, stream in zip(outputs, (1, 2), (sys.stdout, sys.stderr)):
        if os.fstat(standard).st_ino in wanted.pipes:  # and not a file or a pipe of the script's choosing
            os.dup2(fd, standard)
            with contextlib.suppress(AttributeError):
                stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        os.close(fd)
    rank.handlers["dismissed"] = lambda: _tell(Notes(take_notes()))
    rank.connect(rank.Link(wire, Wire(requests), setup))
    rank.start_watching(agreement, ring)
    if not _scratch:  # a fork has all this already
        calm_gloo()
        _prepare(setup.scratch, wanted.gpus)
        wrap(dist.distributed_c10d, "_new_process_group_helper", _join)
        wrap(sys, "excepthook", _on_uncaught)
    rank.remove_openmp_marker(os.getpid())
    pickle.loads(Path(setup.scratch, "set-up-0").read_bytes())()
    _tell(Started(time.monotonic()))


def _spawned(scratch: str, gpus: int, fds: list[int]) -> None:
    if fds:
        _arrive(fds)
    else:
        _prepare(scratch, gpus)


def _bootstrap(bootstrap: Callable, process: Any, *args: Any, **kwargs: Any) -> int:
    """The whole life of a child of multiprocessing."""
    if fds := getattr(_starting, "worker", None):  # it is a fork
        _starting.worker = None
        exiting.forget_inherited()
        _arrive(fds)
    if not rank.link:
        return bootstrap(process, *args, **kwargs)
    run, clean_exit = process.run, None

    def watched() -> None:
        nonlocal clean_exit
        try:
            run()
        except BaseException as error:
            clean_exit = _end_by(error)
            raise

    process.run = watched
    code = bootstrap(process, *args, **kwargs)
    _end(None, clean_exit)
    return code


def main(*fds: int) -> None:
    """Of a worker that was started as a command."""
    gc.enable()
    words = json.loads(os.environ.pop("LABKIT_COMMAND"))
    is_module = words[0] == "-m"
    name, *arguments = words[is_module:]
    sys.path.insert(0, "")
    _arrive(list(fds))
    clean_exit = None
    try:
        _run_out(name, arguments, is_module)
    except BaseException as error:
        clean_exit = _end_by(error)
        if _has_ended:
            if not _has_joined:  # a plain command, whose status is the parent's business
                _tell(Handled(os.getpid()))
            raise
    _end(None, clean_exit)


def _on_uncaught(show: Callable, kind: type, error: BaseException, *rest: Any) -> None:
    _end(capture(error))
    show(kind, error, *rest)


def _end_by(error: BaseException) -> Failure | None:
    """Report a failure. An exit with status 0 is none, and is returned."""
    if isinstance(error, SystemExit) and error.code in (0, None):
        return rank.early_exit(error)
    raiser, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    is_relayed = raiser.f_code is spawn_target.__code__  # which exits in the error's place
    _end(capture(error.__context__ if is_relayed and error.__context__ else error))
    return None


def _end(failure: Failure | None, clean_exit: Failure | None = None) -> None:
    global _has_ended
    if not _has_ended:
        _has_ended = True
        _tell(Finished(take_ending(failure, clean_exit)))
