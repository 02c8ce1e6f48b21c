"""One process of a launch, as the caller sees it."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterable, Sequence
from typing import Any

import psutil

from labkit.common.files import close_all
from labkit.common.words import PARENT
from labkit.watch.record import Log
from labkit.watch.ring import Ring
from labkit.watch.status import Ending
from labkit.world.wire import Wire

_SLOWEST_START = 120.0  # seconds


class Process:
    """A rank that the server started, or a worker that a script started."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.rank = 0
        self.is_worker = False  # its failure is for the script to handle
        self.may_be_parent = False  # it is a script that has not yet joined a group
        self.is_connected = False  # it has said Hello
        self.is_attached = False  # and has been sent its Setup
        self.has_hung_up = False
        self.exit_status: int | None = None
        self.gone_at: float | None = None
        # Its present piece of work.
        self.started: float | None = None
        self.ending: Ending | None = None
        self.value: list[int] = []  # the payload of what it returned
        self.takes_more = False
        self.notes: dict[str, Any] = {}  # from a worker that is about to be killed
        # Requests, counted.
        self.asked = 0
        self.answered = 0
        self.answer: Any = None
        self.is_silent = False  # it has left a request unanswered
        self.pipes: dict[str, int] = {}
        self._unsent: list[tuple[object, Sequence[int]]] = []
        self._last_log = Log()

    def connect(self, work: Wire, fds: list[int]) -> None:
        """Takes over the descriptors that came with its Hello."""
        requests, ring, stdout, stderr = fds
        try:
            self.ring = Ring(ring)
        except OSError:
            close_all(fds)
            raise
        os.close(ring)
        self.work = work
        self.requests = Wire(requests)
        self.pipes = {"stdout": stdout, "stderr": stderr}
        for fd in (stdout, stderr):
            os.set_blocking(fd, False)
        self.is_connected = True

    def set_up(self, setup: object, fds: list[int]) -> None:
        self.is_attached = True
        for message in [(setup, fds), *self._unsent]:
            self.tell(*message)

    def tell(self, message: object, fds: Sequence[int] = ()) -> None:
        if self.is_attached:
            self.work.tell(message, fds)
        else:
            self._unsent.append((message, fds))

    def request(self, name: str, *arguments: object, fds: Sequence[int] = ()) -> None:
        if self.is_attached and not self.has_hung_up:
            self.asked += 1
            self.requests.tell((self.asked, name, *arguments), fds)

    @property
    def label(self) -> int:
        """Whose output this is."""
        return PARENT if self.may_be_parent else self.rank

    @property
    def is_gone(self) -> bool:
        return self.gone_at is not None

    @property
    def is_running(self) -> bool:
        return not self.ending and not self.is_gone

    @property
    def ending_without_blame(self) -> Ending | None:
        """A worker's ending with no failure in it. One that was killed has sent its notes beforehand."""
        if self.ending:
            return dataclasses.replace(self.ending, failure=None)
        return Ending(self.gone_at, notes=self.notes) if self.gone_at and self.started else None

    def log(self) -> Log:
        return self.ring.read() if self.is_connected else self._last_log

    def forget_log(self) -> None:
        self._last_log = Log()

    def close(self, keep_log: bool = False) -> None:
        if self.is_connected:
            if keep_log:
                self._last_log = self.ring.read()
            self.is_connected = self.is_attached = False
            for channel in (self.work, self.requests, self.ring):
                channel.close()
            close_all([*self.pipes.values(), *self.value])
            self.pipes = {}


class Stopwatch:
    """Counts the time for which the caller was running: not while it was suspended, or held up by a pager."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._last = time.monotonic()

    def tick(self, counts: bool = True) -> float:
        before, self._last = self._last, time.monotonic()
        if counts:
            self.seconds += min(self._last - before, 1.0)
        return self.seconds


class StartTimer:
    """Loading torch may well take longer than the user's timeout, so a start is late only by the time that it idles."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._idle = Stopwatch()
        self._all = Stopwatch()

    def is_late(self, pids: Iterable[int]) -> bool:
        is_busy = any(status_of(pid) in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP) for pid in pids)
        return self._idle.tick(not is_busy) > max(self._timeout, 1) or self._all.tick() > self._timeout + _SLOWEST_START


def status_of(pid: int) -> str:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status()
    return psutil.STATUS_ZOMBIE
