"""In a worker that a script has started: attach to the supervisor before any of the user's code, and say how it ended.

    a fork                   has all of its parent's patches     --> _bootstrap --> _arrive
    a spawned process        unpickles `_spawned` before all else --> _arrive and prepare
    `python script.py`       is started as `main` instead         --> _arrive and prepare

`parent.py` decides which processes are workers. Any other spawned process is only prepared.
"""

import contextlib
import gc
import multiprocessing.spawn
import multiprocessing.util
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch.distributed as dist

from labkit.common import patches
from labkit.common.frames import LABKIT
from labkit.debug.scripts import debugger, rehearsal, script
from labkit.debug.scripts.messages import Handled, Joining, Notes
from labkit.watch.agreement import digest
from labkit.watch.recorder import current_recorder
from labkit.watch.status import take_notes
from labkit.watch.torch_internals import MAKE_GROUP, new_group_arguments
from labkit.world import attach, exiting, rendezvous
from labkit.world.protocol import Finished, Started
from labkit.world.torch_internals import spawn_target


@dataclass
class Inheritance:
    """What each process of a script hands on to those that it starts."""

    scratch: str
    gpus: int  # that a rehearsal shows
    set_up: Callable[[], object]
    pipes: list[int]  # the inodes of the script's own stdout and stderr
    may_have_workers: bool  # there is only one copy of the script


inherited: Inheritance
starting = threading.local()  # `is_worker` is true while this thread starts one
has_joined = False  # any group
_has_ended = False


def prepare(inheritance: Inheritance) -> None:
    """What every Python process of the script's needs, whether it is a worker or not."""
    global inherited
    inherited = inheritance
    patches.wrap(BaseProcess, "_bootstrap", _bootstrap)
    patches.wrap(multiprocessing.spawn, "get_preparation_data", _preparation_data)
    if hasattr(*MAKE_GROUP):
        patches.wrap(*MAKE_GROUP, _join)
    debugger.share_the_keyboard(inheritance.scratch)
    if inheritance.gpus:
        rehearsal.rehearse(inheritance.gpus)
    if attach.link:
        inheritance.set_up()


def _join(make: Callable, *args: Any, **kwargs: Any) -> Any:
    """A worker's rank is the one that it takes in a group. The group is told from any other by its store."""
    global has_joined
    has_joined = True
    if inherited.may_have_workers and attach.link and not dist.is_initialized():
        _, members, rank, store = new_group_arguments(make, *args, **kwargs)
        recorder = current_recorder()
        if recorder and rank is not None and len(members) > 1:
            while hasattr(store, "underlying_store"):
                store = store.underlying_store
            place = digest((getattr(store, "path", ""), getattr(store, "port", 0), len(members)))
            recorder.groups.epoch = digest(rendezvous.meeting(inherited.scratch, f"group{place}", rank)) % 10**9
            recorder.rank = rank
            recorder.ring.name(rank)
        attach.ask(Joining(rank or 0, len(members)))
    return make(*args, **kwargs)


# Arriving


class _OnLoad:
    """Unpickling this calls the function."""

    def __init__(self, function: Callable, *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple:
        return self._call


def _preparation_data(get: Callable, name: str) -> dict[str, Any]:
    """A spawned child unpickles this before it imports the script, and before its arguments."""
    find_labkit = _OnLoad(multiprocessing.spawn.prepare, {"sys_path": [str(Path(LABKIT).parent), *sys.path]})
    return get(name) | {"labkit": (find_labkit, _OnLoad(_spawned, inherited, getattr(starting, "is_worker", False)))}


def _spawned(inheritance: Inheritance, is_worker: bool) -> None:
    rendezvous.prepare(inheritance.scratch)
    if is_worker:
        _arrive(inheritance)
        patches.wrap(sys, "excepthook", _on_uncaught)
    prepare(inheritance)
    gc.freeze()  # what has been imported so far, which would make the exit take a second longer


def _arrive(inheritance: Inheritance) -> None:
    # A stream that the script has pointed at a file or a pipe of its own stays there.
    relayed = [standard for standard in (1, 2) if os.fstat(standard).st_ino in inheritance.pipes]
    with contextlib.suppress(AttributeError):  # the script may have put a writer of its own there
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    attach.handlers["send notes"] = lambda: attach.tell(Notes(take_notes()))
    attach.start_watching(attach.attach(inheritance.scratch, relayed))
    attach.tell(Started(time.monotonic()))


def _bootstrap(bootstrap: Callable, process: Any, *args: Any, **kwargs: Any) -> int:
    """The whole life of a child of multiprocessing."""
    if getattr(starting, "is_worker", False):  # it is a fork of the thread that started it
        starting.is_worker = False
        exiting.forget_inherited()
        _arrive(inherited)
        inherited.set_up()
    if not attach.link:
        return bootstrap(process, *args, **kwargs)
    run = process.run
    ended_by = None

    def run_and_report() -> None:
        nonlocal ended_by
        try:
            run()
        except BaseException as error:
            ended_by = error
            _report_failure(error)
            raise
        finally:
            script.release_frames()

    process.run = run_and_report
    code = bootstrap(process, *args, **kwargs)  # which also waits for the worker's threads and queues
    if not multiprocessing.util.is_exiting():  # Python 3.13 leaves the queues to an exit handler
        exiting.run_exit_handlers()
    _report(ended_by)
    return code


def main(inheritance_file: str, *words: str) -> None:
    """Of a worker that was started as `python WORDS`."""
    is_module = words[0] == "-m"
    name, *arguments = words[is_module:]
    sys.path.insert(0, "")
    _spawned(pickle.loads(Path(inheritance_file).read_bytes()), is_worker=True)
    try:
        script.run_to_the_end(name, arguments, is_module)
    except BaseException as error:
        _report(error)
        if exiting.is_failure(error) and not has_joined:  # a plain command, whose status is the parent's business
            attach.tell(Handled(os.getpid()))
        raise
    _report(None)


# Ending


def _on_uncaught(show: Callable, kind: type, error: BaseException, *rest: Any) -> None:
    _report(error)
    show(kind, error, *rest)


def _report_failure(error: BaseException) -> None:
    if exiting.is_failure(error):
        raiser, _ = list(traceback.walk_tb(error.__traceback__))[-1]
        is_passed_on = raiser.f_code is spawn_target().__code__  # which exits in the error's place
        _report(error.__context__ or error if is_passed_on else error)


def _report(error: BaseException | None) -> None:
    global _has_ended
    if not _has_ended:
        _has_ended = True
        attach.tell(Finished(exiting.ending_of(error)))
