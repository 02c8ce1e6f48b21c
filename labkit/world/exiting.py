"""In a rank: say how the user's code ended, and end as a Python process does, without tearing torch down.

ending_of   the one place that tells a return from a clean exit and from a failure
finish      after the last piece of work, however long it takes: exit handlers and files
interrupt   this rank is still at work and must stop, so its main thread is made to raise
abandon     the main thread cannot raise, as in a call that will never end, so another thread saves what it can
"""

import atexit
import contextlib
import ctypes
import gc
import io
import logging
import multiprocessing.resource_sharer
import multiprocessing.util
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from labkit.common import patches
from labkit.watch.failures import capture, is_a_return
from labkit.watch.status import Ending, take_ending

WAKE = signal.SIGVTALRM  # nobody else's, so SIGTERM keeps its meaning and its handler
LIBC = ctypes.CDLL(None)
_MULTIPROCESSING: Any = multiprocessing.util
_SHARER: Any = multiprocessing.resource_sharer._resource_sharer  # type: ignore[attr-defined]
_FINALIZE: Any = weakref.finalize
_BUFFERS = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom
_NOT_THE_USERS = "builtins", "_io", "torch", "labkit", "multiprocessing"

stopped_by: int | None = None  # a signal
_leaving_thread: int | None = None
_is_between_works = False
_done: set[str] = set()


def is_failure(error: BaseException | None, may_exit: bool = True) -> bool:
    """Whether code that ended with this error, or with none, has failed. If it `may_exit`, status 0 is no failure."""
    if isinstance(error, SystemExit) and may_exit:
        return error.code not in (0, None)
    return error is not None


def ending_of(error: BaseException | None, is_last: bool = True, may_exit: bool = True) -> Ending:
    """Call this from the thread that did the work."""
    if error is not None and is_failure(error, may_exit):
        return take_ending(capture(error), is_last=is_last)
    left_early = isinstance(error, SystemExit) and not is_a_return(error)
    return take_ending(None, capture(error) if error and left_early else None, is_last)


def forget_inherited() -> None:
    """The exit handlers and objects that this process has so far are not the user's, or are its parent's to end."""
    atexit._clear()
    logging._handlerList.clear()  # type: ignore[attr-defined]
    for entry in _FINALIZE._registry.values() if _FINALIZE._registered_with_atexit else ():
        entry.atexit = False
    _FINALIZE._registered_with_atexit = False
    atexit.register(logging.shutdown)
    atexit.register(_MULTIPROCESSING._exit_function)
    gc.freeze()


def keep_serving_tensors() -> None:
    """A tensor on a queue is fetched from its sender, which is there until the launch ends. So must its socket be."""
    pid = os.getpid()

    def start_for_good(start: Callable) -> None:
        start()
        if os.getpid() == pid and _SHARER._listener._listener._unlink:
            _SHARER._listener._listener._unlink.cancel()  # it goes with the scratch folder

    patches.wrap(_SHARER, "_start", start_for_good)


def allow_interrupts() -> None:
    signal.signal(WAKE, _unwind)


def has_handler(signum: int) -> bool:
    return callable(signal.getsignal(signum))


def join_threads() -> None:
    """As Python does at its exit. That cannot be undone, so it is left out if there is no thread to wait for."""
    if sum(not thread.daemon for thread in threading.enumerate()) > 1:
        threading._shutdown()  # type: ignore[attr-defined]


def run_exit_handlers() -> None:
    """multiprocessing's is among them: it empties this process's queues and joins its children."""
    if "handlers" not in _done:
        _done.add("handlers")
        if any(thread.name == "QueueFeederThread" for thread in threading.enumerate()):
            with _SHARER._lock:  # or a feeder might be making that socket just as the handlers remove it
                if _SHARER._address is None:
                    _SHARER._start()
        atexit._run_exitfuncs()


def finish() -> None:
    run_exit_handlers()
    objects = gc.get_objects()  # few, since what the server imported is frozen
    kinds = set(map(type, objects))
    buffers = {kind for kind in kinds if issubclass(kind, _BUFFERS)}
    closing = set() if "objects" in _done else set(filter(_closes_itself, kinds))
    _done.add("objects")
    found = [thing for thing in objects if type(thing) in buffers or type(thing) in closing]
    # Outermost first: text goes into a gzip stream, whose end goes into a file's buffer.
    for thing in sorted(found, key=lambda thing: (isinstance(thing, io.IOBase), type(thing) not in buffers)):
        with contextlib.suppress(Exception):
            close = thing.flush if type(thing) in buffers else thing.__del__
            close()
    _flush([thing for thing in found if type(thing) in buffers])
    flush_output()


def _closes_itself(kind: type) -> bool:
    return hasattr(kind, "__del__") and str(kind.__module__).partition(".")[0] not in _NOT_THE_USERS


def flush_output() -> None:
    _flush([sys.stdout, sys.stderr])
    LIBC.fflush(None)


def _flush(files: list[Any]) -> None:
    for file in files:
        with contextlib.suppress(Exception):
            file.flush()


def wind_down() -> None:
    """From the main thread, once there is no more work."""
    global _leaving_thread
    _leaving_thread = _leaving_thread or threading.get_ident()
    _give_way()
    join_threads()
    finish()


def leave() -> NoReturn:
    try:
        wind_down()
    finally:
        os._exit(1)


def interrupt(signum: int) -> None:
    global stopped_by
    stopped_by = signum
    signal.pthread_kill(threading.main_thread().ident or 0, WAKE)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """A rank's piece of work. An interrupt that came before it raises at once, and one that comes after it never."""
    global _is_between_works
    _is_between_works = False
    try:
        _unwind()
        yield
    finally:
        _is_between_works = True


def _unwind(*_: object) -> None:
    _give_way()
    if stopped_by is None or _leaving_thread or _is_between_works:
        return
    if signal.getsignal(stopped_by) == signal.SIG_DFL:
        raise SystemExit(128 + stopped_by)
    signal.raise_signal(stopped_by)


def _give_way() -> None:
    """Stand still if another thread has begun to end this process."""
    if _leaving_thread not in (None, threading.get_ident()):
        threading.Event().wait()


def abandon() -> NoReturn:
    global _leaving_thread
    _leaving_thread = threading.get_ident()
    try:
        signal.pthread_kill(threading.main_thread().ident or 0, WAKE)  # so that it writes no more
        _flush([thing for thing in gc.get_objects() if issubclass(type(thing), _BUFFERS)])
        atexit.unregister(_MULTIPROCESSING._exit_function)  # it would wait for children and queues
        finish()
        _MULTIPROCESSING._run_finalizers(0)
    finally:
        os._exit(1)
