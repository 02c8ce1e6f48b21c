"""In a rank of `labkit run`: run the script, and tell the supervisor of each worker that it starts or ends.

    Process.start, subprocess.Popen   -->  Launched    the worker attaches by itself (`worker.py`)
    terminate, kill                   -->  Dismissed   so that its death is no failure
    reading a failed `exitcode`       -->  Handled     so that its failure is the script's business

`following.py` is the supervisor's side of this.
"""

import contextlib
import functools
import importlib.machinery
import inspect
import multiprocessing.popen_fork
import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch.distributed as dist

from labkit.common import patches
from labkit.common.frames import is_users
from labkit.common.words import PARENT
from labkit.debug.scripts import script, worker
from labkit.debug.scripts.messages import Dismissed, Handled, Launched, StartsWorkers
from labkit.watch.recorder import current_recorder
from labkit.world import attach, exiting
from labkit.world.options import MAX_RANKS
from labkit.world.server import command
from labkit.world.torch_internals import spawn_target

_PLUMBING = "multiprocessing", "torch.multiprocessing", "concurrent.", "threading", "labkit.", "contextlib"
_LIGHTNING = "lightning", "lightning_fabric", "pytorch_lightning"
_ENDING = signal.SIGTERM, signal.SIGKILL, signal.SIGINT  # any other signal is taken to be a message

_script_pid = 0
_running: dict[int, Any] = {}  # the Popen of each worker that has not been waited for, by pid
_statuses: dict[int, int] = {}  # of those that have
_starting = threading.RLock()
_has_started_workers = False
# The variables that say "you are a rank", until the script sets them itself.
_from_torchrun = {"RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"}


def run_script(name: str, arguments: list[str], is_module: bool, gpus: int, set_up: bytes) -> None:
    """The work of each rank of `labkit run`."""
    global _script_pid
    assert attach.link
    _script_pid = os.getpid()
    setup = attach.link.setup
    is_alone = setup.options.ranks == 1
    patches.wrap(BaseProcess, "start", _start_process)
    if is_alone:
        _follow_workers()
    pipes = [os.fstat(standard).st_ino for standard in (1, 2)]
    worker.prepare(worker.Inheritance(setup.scratch, gpus, pickle.loads(set_up), pipes, is_alone))
    try:
        script.run_to_the_end(name, arguments, is_module)
    finally:
        if _has_started_workers and not worker.has_joined:
            attach.tell(StartsWorkers())
        for popen in list(_running.values()):
            if exiting.stopped_by and isinstance(popen, subprocess.Popen):
                popen.wait()  # or it would be killed, half way through its own ending, with this process's group


def _follow_workers() -> None:
    patches.wrap(subprocess.Popen, "__init__", _start_command)
    patches.wrap(subprocess.Popen, "send_signal", _dismiss)
    patches.wrap(multiprocessing.popen_fork.Popen, "_send_signal", _dismiss)
    patches.replace(BaseProcess, "exitcode", lambda old: property(functools.partial(_exit_code, old.fget)))
    attach.handlers["exit status"] = lambda pid: _running[pid].poll() if pid in _running else _statuses[pid]
    patches.wrap(os, "putenv", _on_putenv)
    for name in _LIGHTNING:  # it would take itself to have been launched, and start no processes
        patches.on_import(name, lambda _: _take_torchruns_variables())


# Starting workers


def _can_follow() -> bool:
    """The children of a process that is in a group already are its helpers."""
    if os.getpid() != _script_pid or dist.is_initialized():
        return False
    with _starting:
        for pid, popen in list(_running.items()):
            if popen.returncode is not None:
                _statuses[pid] = _running.pop(pid).returncode
    return len(_running) < MAX_RANKS


def _announce(popen: Any, number: int | None) -> None:
    recorder = current_recorder()
    if recorder and not worker.has_joined:
        recorder.rank = PARENT
    with _starting:
        attach.tell(Launched(popen.pid, number, set(_running)))
        _running[popen.pid] = popen


def _start_process(start: Callable, process: Any) -> None:
    global _has_started_workers
    if not _can_follow() or not _is_worker(process):
        return start(process)
    if not worker.inherited.may_have_workers:
        _has_started_workers = True
        if process._target is spawn_target():
            attach.tell(StartsWorkers())
        return start(process)
    number = _number_of(process)
    worker.starting.is_worker = True
    try:
        with _as_plain_python():
            start(process)
    finally:
        worker.starting.is_worker = False
    _announce(process._popen, number)


def _is_worker(process: Any) -> bool:
    """Not a process that a library starts for its own purposes, such as a loader's worker or a manager."""
    code = getattr(process._target or type(process).run, "__code__", None)
    if process._target is spawn_target() or (code and is_users(code.co_filename)):
        return True
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module == "multiprocessing.managers":
            return False
        if not module.startswith(_PLUMBING):
            return module == "__main__" or is_users(frame.f_code.co_filename)
    return True  # a pool is replacing one of its workers


def _number_of(process: Any) -> int | None:
    if process._target is spawn_target():
        return process._args[1]
    number = getattr(process, "rank", None)
    with contextlib.suppress(TypeError, ValueError):
        number = inspect.signature(process._target).bind(*process._args, **process._kwargs).arguments.get("rank")
    return number if type(number) is int and number >= 0 else None


def _start_command(init: Callable, popen: Any, args: Any, *more: Any, **options: Any) -> None:
    """Follows `python script.py` and `python -m module` for the user's own code, as Lightning starts its ranks."""
    is_plain = isinstance(args, list | tuple) and not (more or options.get("shell") or options.get("executable"))
    if not (is_plain and args and _can_follow()):
        return init(popen, args, *more, **options)
    python, *words = map(os.fsdecode, args)
    flags = [words.pop(0)] if words[:1] == ["-u"] else []
    if not (words and _is_this_python(python) and _is_users_script(words, options.get("cwd"))):
        return init(popen, args, **options)
    inheritance = Path(worker.inherited.scratch, "inheritance")
    with _starting:
        if not inheritance.exists():
            inheritance.write_bytes(pickle.dumps(worker.inherited))
    python, *boot = command(worker.__name__, inheritance, *words)
    init(popen, [python, *flags, *boot], **options)
    popen.args = args
    environ = os.environ if options.get("env") is None else options["env"]
    numbers = [environ.get(name, "") for name in ("RANK", "LOCAL_RANK")]
    _announce(popen, next((int(number) for number in numbers if number.isdecimal() and number != "0"), None))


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


# Ending them


def _dismiss(send: Callable, popen: Any, signum: int) -> None:
    if signum in _ENDING and popen.pid in _running and popen.returncode is None and attach.link:
        done, far_end = os.pipe()
        attach.tell(Dismissed(popen.pid), far_end)
        os.close(far_end)
        poll = select.poll()
        poll.register(done)
        poll.poll(1000)
        os.close(done)
    send(popen, signum)


def _exit_code(get: Callable, process: Any) -> int | None:
    code = get(process)
    if code and (process.pid in _running or process.pid in _statuses):
        attach.tell(Handled(process.pid))
    return code


# torchrun's variables


def _on_putenv(putenv: Callable, name: Any, value: Any) -> None:
    _from_torchrun.discard(os.fsdecode(name))
    putenv(name, value)


def _take_torchruns_variables() -> dict[str, str]:
    return {name: os.environ.pop(name) for name in list(_from_torchrun) if name in os.environ}


@contextlib.contextmanager
def _as_plain_python() -> Iterator[None]:
    """A script that starts its own workers expects them not to inherit RANK=0 and WORLD_SIZE=1."""
    taken = _take_torchruns_variables()
    try:
        yield
    finally:
        os.environ.update(taken)
        _from_torchrun.update(taken)
