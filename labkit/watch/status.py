"""In a rank: what its threads are doing at one moment, and how its work ended."""

import ast
import concurrent.futures.thread
import inspect
import linecache
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from labkit.common.frames import TORCH, Place, Role, is_users, role_of, users_frames, users_place, walk
from labkit.watch import ipc, origins, queues
from labkit.watch.failures import Failure, capture
from labkit.watch.record import POINT_TO_POINT, Call
from labkit.watch.recorder import current_recorder
from labkit.watch.stacks import Stack, snapshot

# Where a thread's innermost Python frame is while torch's C++ waits for a call.
_WAITS_INSIDE = tuple(TORCH + path for path in ("autograd/", "nn/parallel/", "distributed/", "futures/", "_ops.py"))


@dataclass
class Status:
    rank: int
    # The calls.
    events: int = 0  # grows whenever a call begins or ends
    counts: dict[str, int] = field(default_factory=dict)  # calls made, by channel
    latest: list[Call] = field(default_factory=list)  # the last on each channel
    open: list[Call] = field(default_factory=list)  # begun, and not known to have ended
    left: list[str] = field(default_factory=list)  # the keys of the groups that it has shut down
    all_paired: bool = False
    # The threads.
    place: Place | None = None
    taken: float = 0.0
    cpu: float = 0.0
    runnable: frozenset[str] = frozenset()
    waits: list[list[Call]] = field(default_factory=list)  # per waiting thread, the calls that it may be waiting for
    main_is_blocked: bool = False
    has_free_thread: bool = False
    ipc_wait: str = ""  # what the main thread waits for, if that is a queue, a lock or a process
    all_wait: bool = False  # whether no thread can move until another process does something
    stack: Stack = field(default_factory=list)  # of the main thread, with its values
    spins: bool = False  # a thread is inside the backend, which may use the CPU while it waits
    unwinding: Failure | None = None  # an exception on its way out, held up by a call in `finally` or the like

    @property
    def on_gpu(self) -> list[Call]:
        """Whether these have ended cannot be seen."""
        return [call for call in self.latest if call.signature.device != "cpu"]


@dataclass
class Ending:
    """How a rank's piece of work ended."""

    at: float
    failure: Failure | None = None
    clean_exit: Failure | None = None  # sys.exit(0), where that is a normal way to end
    status: Status | None = None  # of its calls; None if it was not watched
    notes: dict[str, Any] = field(default_factory=dict)  # of its checks


def call_keeping_frame(function: Callable, args: tuple) -> Any:
    """Call the user's function, and take the values that it ends with, even if it makes no call of its own."""
    recorder = current_recorder()
    if recorder is None:
        return function(*args)

    def keep(frame: FrameType, *_: object) -> None:
        sys.setprofile(None)
        if frame.f_code is function.__code__:  # unless its arguments were refused
            recorder.last_frames = {frame: frame.f_lineno}

    origins.outermost = sys._getframe()
    try:
        if inspect.isfunction(function) and is_users(function.__code__.co_filename) and not sys.getprofile():
            sys.setprofile(keep)  # its first event is the call on the next line
        return function(*args)
    finally:
        if sys.getprofile() is keep:
            sys.setprofile(None)
        origins.outermost = None
        recorder.release_frames()


def take_ending(failure: Failure | None = None, clean_exit: Failure | None = None, is_last: bool = True) -> Ending:
    """From the thread that did the work. Unless it `is_last`, a handle may still be waited for."""
    ending = Ending(time.monotonic(), failure, clean_exit)
    if recorder := current_recorder():
        recorder.end(failure is None, is_last)
        ending.status, ending.notes = _status_of_calls(recorder.rank), take_notes()
        ending.status.stack = failure.stack if failure else recorder.last_stack
    return ending


def take_notes() -> dict[str, Any]:
    recorder = current_recorder()
    return recorder.checks.notes() | queues.notes() if recorder else {}


def _status_of_calls(rank: int) -> Status:
    if (recorder := current_recorder()) is None:
        return Status(rank)
    return Status(
        recorder.rank,
        recorder.waits.events,
        counts=dict(recorder.counts),
        latest=[*recorder.latest.values(), *recorder.repeats.latest()],
        open=[*recorder.waits.open, *recorder.repeats.open()],
        left=list(recorder.groups.left),
        all_paired=recorder.groups.all_paired,
    )


def take_status(rank: int) -> Status:
    """From a thread of labkit's own, so that it works while the others are blocked."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    main = threading.main_thread().ident or 0
    status = _status_of_calls(rank)
    status.place = users_place(frames[main])
    status.stack = snapshot(users_frames(walk(frames[main])))
    status.taken = time.monotonic()
    status.cpu = time.process_time() - time.thread_time()
    status.runnable = _runnable_threads()
    status.ipc_wait = ipc.waiting_for(frames[main]) or ipc.waiting_for_openmp()
    _note_waits(status, frames, main)
    if status.open:
        status.unwinding = _unwinding(main)
    return status


def _note_waits(status: Status, frames: dict[int, FrameType], main: int) -> None:
    """Say what each thread waits for, from what the recorder knows and from where the thread is."""
    recorder = current_recorder()
    entering = dict(recorder.entering) if recorder else {}
    waiting = {thread: [call] for thread, call in entering.items()} | (recorder.waits.by_thread if recorder else {})
    if recorder and (awaited := recorder.repeats.awaited()):
        waiting[main] = awaited
    collectives = [call for call in status.open if call.op not in POINT_TO_POINT]
    helpers = {thread.ident for thread in threading.enumerate() if type(thread).__module__.startswith("tqdm")}
    status.spins = bool(entering)
    status.all_wait = True
    for thread, frame in frames.items():
        if waiting.get(thread):
            status.waits.append(waiting[thread])
        elif collectives and (thread in waiting or _waits_inside_torch(frame, collectives)):
            status.waits.append(collectives)
        elif thread not in helpers and not _waits_for_a_thread(frame):
            status.has_free_thread = True
            status.all_wait &= bool(status.ipc_wait if thread == main else ipc.waiting_for(frame))
            continue
        status.main_is_blocked |= thread == main


def _waits_inside_torch(frame: FrameType, collectives: list[Call]) -> bool:
    while frame.f_back and role_of(frame.f_code.co_filename) is Role.HOOK:  # a rehearsal stands in between
        frame = frame.f_back
    # A monitored_barrier that is not among the judged waits has a short time limit of its own.
    is_timed = any(call.op == "monitored_barrier" for call in collectives)
    return frame.f_code.co_filename.startswith(_WAITS_INSIDE) and not is_timed


def _waits_for_a_thread(frame: FrameType) -> bool:
    code, waits = frame.f_code, ("wait", "join", "_wait_for_tstate_lock", "_shutdown")
    if code.co_filename == threading.__file__ and code.co_name in waits:
        return frame.f_locals.get("timeout") in (None, -1)
    return code.co_filename == concurrent.futures.thread.__file__ and code.co_name == "_worker"


def _runnable_threads() -> frozenset[str]:
    """On an overloaded machine a busy thread may get no CPU time, but Linux still shows that it wants some."""
    runnable = set()
    for task in Path("/proc/self/task").glob("*"):
        try:
            if (task / "stat").read_bytes().rpartition(b")")[2].split()[0] in (b"R", b"D"):
                runnable.add(task.name)
        except (OSError, IndexError):  # the thread has just ended
            continue
    return frozenset(runnable - {str(threading.get_native_id())})


def _unwinding(thread: int) -> Failure | None:
    handled = sys._current_exceptions().get(thread)
    error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
    if not isinstance(error, BaseException) or error.__traceback__ is None:
        return None
    frame = error.__traceback__.tb_frame
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:
        return None
    for node in ast.walk(tree):
        inside = isinstance(node, ast.ExceptHandler) and node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
        if inside and not any(isinstance(inner, ast.Raise) for inner in ast.walk(node)):
            return None  # the user has caught it
    return capture(error) if tree.body else None
