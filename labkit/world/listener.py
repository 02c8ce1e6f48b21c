"""The caller's ear: relay the ranks' output, keep what they say, put requests to them, and see them out."""

import contextlib
import functools
import os
import selectors
import signal
import socket
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Self

from labkit.watch.deadlock import Statuses
from labkit.watch.record import Call
from labkit.watch.status import Status
from labkit.world.protocol import Finished, Started, Stopped, Unwatched, Wire, close_all
from labkit.world.ranks import Process, Ranks
from labkit.world.relay import Relay

GRACE = 3.0  # seconds in which a rank that is stopped may finish its files, threads and exit handlers


class Listener:
    def __init__(self, ranks: Ranks, relay: Relay) -> None:
        self.ranks, self.processes, self.relay = ranks, ranks.processes, relay
        self.stopped: list[Call] = []
        self.server_died = False
        self.last_start = self.last_output = 0.0
        self._selector = selectors.PollSelector()
        self._selector.register(ranks.leash, selectors.EVENT_READ, self._hear_server)
        for process in self.processes.values():
            self._listen_to(process)

    def _listen_to(self, process: Process) -> None:
        self._selector.register(process.work, selectors.EVENT_READ, functools.partial(self._hear_work, process))
        self._selector.register(process.requests, selectors.EVENT_READ, functools.partial(self._hear_answer, process))
        for stream, fd in process.pipes.items():
            self._selector.register(fd, selectors.EVENT_READ, functools.partial(self._hear_output, process, stream))

    def listen(self, seconds: float) -> None:
        """Handle what comes first within this time."""
        for key, _ in self._selector.select(max(seconds, 0)):
            try:
                if self._selector.get_map().get(key.fd) is key:
                    key.data()
            except (EOFError, ConnectionError):
                self._forget(key.fileobj)
                self.server_died |= key.fileobj is self.ranks.leash
            except BaseException:
                if isinstance(key.fileobj, Wire):  # half a message may have been read
                    self._forget(key.fileobj)
                raise

    def _forget(self, source: Any) -> None:
        with contextlib.suppress(KeyError, ValueError):
            self._selector.unregister(source)

    def listen_until(self, done: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and not self.server_died and (left := deadline - time.monotonic()) > 0:
            self.listen(min(left, 0.02))

    def _hear_server(self) -> None:
        (pid, status), _ = self.ranks.leash.receive()
        for process in self.processes.values():
            if process.pid == pid:
                process.exit_status, process.is_gone = status, True

    def _hear_work(self, process: Process) -> None:
        self._hear(process, *process.work.receive())

    def _hear(self, process: Process, message: object, fds: list[int]) -> None:
        match message:
            case Started(at):
                process.started = self.last_start = at
            case Stopped(call):
                self.stopped.append(call)
            case Finished(ending, takes_more):
                process.ending, process.parcel, process.takes_more = ending, fds, takes_more
            case Unwatched(reason):
                self.ranks.counts_calls = False
                if self.ranks.options.watch:
                    _say_unwatched(reason)

    def _hear_answer(self, process: Process) -> None:
        (process.answered, process.answer), _ = process.requests.receive()
        process.is_silent = False

    def _hear_output(self, process: Process, stream: str) -> bool:
        try:
            data = os.read(process.pipes[stream], 1 << 16)
        except BlockingIOError:
            return False
        if not data:
            raise EOFError
        self.last_output = time.monotonic()
        self.relay.feed(process.rank, stream, data)
        return True

    def drain_output(self, process: Process) -> None:
        for stream in process.pipes:
            with contextlib.suppress(EOFError):
                for _ in range(16):  # a rank that is still running may never stop printing
                    if not self._hear_output(process, stream):
                        break

    def ask(self, ranks: Iterable[int], request: tuple, seconds: float, give_up: Callable[[], object] = bool) -> dict:
        """The answers by rank. One that is suspended, or holds the GIL, does not answer."""
        processes = [self.processes[rank] for rank in ranks if rank in self.processes]
        numbers: dict[Process, int] = {}

        def waited_for() -> list[Process]:
            for process in processes:
                if process not in numbers and process.answered == process.asked and not process.is_gone:
                    process.request(*request)  # no sooner, or requests would pile up
                    numbers[process] = process.asked
            return [process for process in processes if not process.is_gone and process.answered < process.asked]

        self.listen_until(lambda: not waited_for() or give_up(), seconds)
        for process in [] if give_up() else waited_for():
            process.is_silent = True
        answers = {process.rank: process.answer for process, number in numbers.items() if process.answered == number}
        return {rank: answer for rank, answer in sorted(answers.items()) if answer is not None}

    def statuses(self, give_up: Callable[[], object] = bool) -> Statuses:
        return self._numbered(self.ask(list(self.processes), ("status",), 0.5, give_up))

    def _numbered(self, statuses: dict[int, Status]) -> Statuses:
        for rank, status in statuses.items():
            status.rank = rank  # a script's worker is numbered anew when it joins a group
        return Statuses(statuses)

    def stop(self, signum: int = signal.SIGTERM, grace: float = GRACE) -> None:
        """Let the ranks end in order. Whatever is left is killed when they are closed."""
        was_stopped, self.ranks.is_stopped = self.ranks.is_stopped, True
        if was_stopped or not self.ranks.close.alive or all(map(_has_wound_down, self.processes.values())):
            return
        for process in self.processes.values():
            if not process.ending and not process.is_gone:
                process.request("interrupt", signum)
            with contextlib.suppress(OSError):
                process.work.socket.shutdown(socket.SHUT_WR)

        def left() -> list[Process]:
            # One that is suspended is not waited for, unless the user has asked for more than the usual patience.
            ending = [process for process in self.processes.values() if process.started and not process.is_gone]
            return [process for process in ending if not process.is_silent or grace > GRACE]

        deadline = time.monotonic() + grace
        blocked: dict[int, int] = {}  # events, by rank
        while left() and not self.server_died and time.monotonic() < deadline:
            self.listen_until(lambda: not left(), 0.5 if grace > GRACE else 0.05)
            # Python runs no handler while it waits in a call. Once only such ranks are left, nobody will wake them.
            first = self._first_to_end(left())
            statuses = self.ask([process.rank for process in first], ("status",), 0.5)
            in_calls = {rank: one.events for rank, one in statuses.items() if one.open and one.main_is_blocked}
            before, blocked = blocked, in_calls
            for process in first if blocked == before and len(blocked) == len(first) else []:
                process.request("abandon")
        for process in left():
            process.request("abandon")
        self.listen_until(lambda: not left(), 1.0)

    def _first_to_end(self, left: list[Process]) -> list[Process]:
        return left

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.closing(self):
            self.stop()

    def close(self) -> None:
        try:
            for process in self.processes.values() if self.ranks.close.alive else ():
                self.drain_output(process)
            self.relay.finish()
        finally:
            self._selector.close()
            for process in self.processes.values():
                parcel, process.parcel = process.parcel, []
                close_all(parcel)


def _has_wound_down(process: Process) -> bool:
    return process.is_gone or bool(process.ending and not process.ending.failure and not process.takes_more)


@functools.cache
def _say_unwatched(reason: str) -> None:
    message = f"labkit runs unwatched: this version of torch lacks something that watching needs ({reason})."
    warnings.warn(message, RuntimeWarning, stacklevel=1)
