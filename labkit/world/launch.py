"""The processes of one launch, by pid: hear what they say, relay their output, ask them things, and stop them.

    whoever started a process   --- add(pid, rank) --+
                                                     +--> it gets its Setup, and is heard from then on
    the process itself          --- Hello(pid) ------+

The server starts the ranks, and a script starts its workers. Nothing happens here except inside `listen`.
"""

import contextlib
import functools
import os
import selectors
import signal
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

from labkit.common.files import anonymous_file, close_all
from labkit.common.frames import Place
from labkit.common.notices import warn
from labkit.watch.agreement import AGREEMENT_BYTES
from labkit.watch.deadlock import Statuses
from labkit.watch.failures import place_in_dump
from labkit.watch.record import Call
from labkit.world import connections
from labkit.world.forkserver import with_remedy
from labkit.world.options import Options
from labkit.world.process import Process
from labkit.world.protocol import Finished, Setup, Started, Stopped, Unwatched
from labkit.world.relay import Relay
from labkit.world.starting import start_ranks, surroundings
from labkit.world.wire import Wire

GRACE = 3.0  # seconds in which a rank that is stopped may finish its files, threads and exit handlers


class Launch:
    def __init__(self, options: Options, relay: Relay, timeout: float, is_live: bool = False) -> None:
        self.options = options
        self.relay = relay
        self.is_live = is_live
        self.processes: dict[int, Process] = {}  # by pid
        self.ranks: dict[int, Process] = {}  # by rank: those that have one at present
        self.on_message: Callable[[Process, object, list[int]], None] = lambda *_: None
        self.counts_calls = options.watch or is_live
        self.mismatched: list[Call] = []  # calls that ranks have stopped at
        self.last_output = 0.0
        self.server_died = False
        self._is_stopped = False
        self._unnamed: set[Wire] = set()  # connections that have yet to say Hello
        self._selector = selectors.PollSelector()
        self._owned = contextlib.ExitStack()
        try:
            self._start(timeout)
        except BaseException as error:
            self._owned.close()
            if isinstance(error, OSError):
                raise with_remedy(error, options.ranks) from None
            raise

    def _start(self, timeout: float) -> None:
        self._owned.callback(self._close_channels)  # last, or the ranks would take it for the caller's death
        self.agreement = anonymous_file(AGREEMENT_BYTES)
        self._owned.callback(os.close, self.agreement)
        self._folder = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))  # by descriptor, as it may have no name
        self._owned.callback(os.close, self._folder)
        self.allocation = start_ranks(self.options, timeout)
        self._owned.callback(self.allocation.end)
        self.scratch = self.allocation.scratch
        self.store = f"{self.scratch}/store"  # the file in which the ranks make their groups
        self._on(self.allocation.wire, self._hear_server)
        self._on(self.allocation.listener, self._accept)
        for rank, pid in enumerate(self.allocation.pids):
            self.add(pid, rank)

    @property
    def is_watched(self) -> bool:
        return self.options.watch and self.counts_calls

    @property
    def dead_ranks(self) -> list[Process]:
        return [process for process in self.ranks.values() if process.is_gone and not process.is_worker]

    @property
    def has_lost_a_rank(self) -> bool:
        return bool(self.dead_ranks) or self.server_died

    # Attaching

    def add(self, pid: int, rank: int, is_worker: bool = False) -> Process:
        process = self.ranks[rank] = self.processes.setdefault(pid, Process(pid))
        process.rank = rank
        process.is_worker = is_worker
        self._set_up(process)
        return process

    def _accept(self) -> None:
        work = Wire(self.allocation.listener.accept()[0].detach())
        self._unnamed.add(work)
        self._on(work, self._hear_hello, work)

    def _hear_hello(self, work: Wire) -> None:
        hello, fds = work.receive()
        self._forget(work)
        process = self.processes.setdefault(hello.pid, Process(hello.pid))
        process.connect(work, fds)
        self._unnamed.remove(work)
        self._set_up(process)

    def _set_up(self, process: Process) -> None:
        """Once the process has both been added and said Hello, in either order."""
        if not process.is_connected or self.ranks.get(process.rank) is not process:
            return
        self._on(process.work, self._hear_work, process)
        self._on(process.requests, self._hear_answer, process)
        for stream, fd in process.pipes.items():
            self._on(fd, self._hear_output, process, stream)
        setup = Setup(process.rank, self.options, self.scratch, self.is_live, surroundings(self.options, process.rank))
        stdin = [] if self.options.script_variables is None else [0]
        process.set_up(setup, [self.agreement, self._folder, *stdin])

    # Hearing

    def _on(self, source: Any, hear: Callable, *arguments: object) -> None:
        self._selector.register(source, selectors.EVENT_READ, functools.partial(hear, *arguments))

    def _forget(self, source: Any) -> None:
        with contextlib.suppress(KeyError, ValueError):
            self._selector.unregister(source)

    def listen(self, seconds: float) -> None:
        """Handle what comes first within this time."""
        for key, _ in self._selector.select(max(seconds, 0)):
            try:
                if self._selector.get_map().get(key.fd) is key:
                    key.data()
            except (EOFError, ConnectionError):
                self._forget(key.fileobj)
                self.server_died |= key.fileobj is self.allocation.wire
            except BaseException as error:
                if isinstance(key.fileobj, Wire):  # half a message may have been read
                    self._forget(key.fileobj)
                if isinstance(error, OSError):
                    raise with_remedy(error, self.options.ranks) from None
                raise

    def listen_until(self, done: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and not self.server_died and time.monotonic() < deadline:
            self.listen(min(deadline - time.monotonic(), 0.02))

    def _hear_server(self) -> None:
        (pid, status), _ = self.allocation.wire.receive()
        self.processes[pid].exit_status = status
        self.processes[pid].gone_at = time.monotonic()

    def _hear_work(self, process: Process) -> None:
        try:
            message, fds = process.work.receive()
        except EOFError:
            process.has_hung_up = True
            if process.is_worker:
                self.remove(process)
            raise
        match message:
            case Started(at):
                process.started = at
            case Stopped(call):
                self.mismatched.append(call)
            case Finished(ending, takes_more):
                process.ending = ending
                close_all(process.value)  # of work that was interrupted
                process.value = fds
                process.takes_more = takes_more
            case Unwatched(reason):
                self.counts_calls = False
                if self.options.watch:
                    _say_unwatched(reason)
        self.on_message(process, message, fds)

    def remove(self, worker: Process) -> None:
        """A worker has exited: keep what it has written, and free its descriptors."""
        worker.gone_at = time.monotonic()
        self.drain_output(worker)
        if worker.is_attached:
            for source in (worker.work, worker.requests, *worker.pipes.values()):
                self._forget(source)
        worker.close(keep_log=True)
        del self.processes[worker.pid]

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
        self.relay.feed(process.label, stream, data)
        return True

    def drain_output(self, process: Process) -> None:
        for stream in process.pipes:
            with contextlib.suppress(EOFError):
                for _ in range(16):  # a rank that is still running may never stop printing
                    if not self._hear_output(process, stream):
                        break

    def finish_output(self) -> None:
        for process in self.processes.values():
            self.drain_output(process)
        self.relay.finish()

    # Asking

    def ask(self, ranks: Iterable[int], request: tuple, seconds: float, give_up: Callable[[], object] = bool) -> dict:
        """The answers by rank. A process that is suspended, or holds the GIL, does not answer."""
        processes = [self.ranks[rank] for rank in ranks if rank in self.ranks]
        numbers: dict[Process, int] = {}

        def waited_for() -> list[Process]:
            reachable = [process for process in processes if process.is_attached and not process.has_hung_up]
            for process in reachable:
                if process not in numbers and process.answered == process.asked:
                    process.request(*request)  # no sooner, or requests would pile up
                    numbers[process] = process.asked
            return [process for process in reachable if process.answered < process.asked and not process.is_gone]

        self.listen_until(lambda: not waited_for() or give_up(), seconds)
        if not give_up():
            for process in waited_for():
                process.is_silent = True
        answers = {process.rank: process.answer for process, number in numbers.items() if process.answered == number}
        return {rank: answer for rank, answer in sorted(answers.items()) if answer is not None}

    def statuses(self, give_up: Callable[[], object] = bool) -> Statuses:
        """A worker that has ended may be past answering, so its last status stands."""
        ended = Statuses.at_end({rank: process.ending for rank, process in self.ranks.items() if process.is_worker})
        statuses = self.ask(self.ranks.keys() - ended.keys(), ("status",), 0.5, give_up) | ended
        for rank, status in statuses.items():
            status.rank = rank  # a worker is numbered anew when it joins a group
        return Statuses(statuses)

    def dumped_place(self, process: Process) -> Place | None:
        """Where it was when faulthandler last wrote its stack."""
        try:
            return place_in_dump(Path(self.scratch, f"stack-{process.pid}").read_text(errors="replace"))
        except OSError:
            return None

    # Stopping

    def interrupt(self, signum: int) -> None:
        for process in self.processes.values():
            if process.is_running:
                process.request("interrupt", signum)

    def disconnect(self) -> None:
        """Make every wait for another rank fail: one in gloo, and one in the store, for a group that is being made."""
        owners = {address: pid for pid in self.processes for address in connections.addresses_of(pid)}
        for pid, process in self.processes.items():
            process.request("disconnect", {address for address, owner in owners.items() if owner != pid})
        os.symlink(self.store, f"{self.store}-loop")  # a link to itself cannot be opened
        os.replace(f"{self.store}-loop", self.store)

    def stop(self, signum: int = signal.SIGTERM, grace: float = GRACE) -> None:
        """Let the processes end in order. Whatever is left is killed when the launch is closed."""
        are_reused = self.allocation.server.method == "spawn" and self.options.script_variables is None
        is_patient = grace > GRACE  # the user has asked for more time than is usual
        was_stopped = self._is_stopped
        self._is_stopped = True
        if was_stopped or (not are_reused and all(map(_has_wound_down, self.processes.values()))):
            return
        self.interrupt(signum)
        attached = [process for process in self.processes.values() if process.is_attached]
        for process in attached:
            process.work.hang_up()

        def left() -> list[Process]:
            """One that does not answer may be suspended, so only a patient caller waits for it."""
            there = [one for one in attached if (one.started or are_reused) and not (one.is_gone or one.has_hung_up)]
            return [process for process in there if process.ending or not process.is_silent or is_patient]

        deadline = time.monotonic() + grace
        blocked: dict[int, int] = {}
        can_free = are_reused
        while left() and not self.server_died and time.monotonic() < deadline:
            self.listen_until(lambda: not left(), 0.5 if is_patient else 0.05)
            # Python runs no handler while it waits in a call. Once only such ranks are left, nobody will wake them.
            first = [process for process in left() if process.is_worker] or left()
            before = blocked
            blocked = self._blocked_in_calls(first)
            if blocked and can_free:  # which saves starting new interpreters
                can_free = False
                blocked = {}
                self.disconnect()
            elif blocked == before and len(blocked) == len(first) and not are_reused:
                for process in first:
                    process.request("abandon")
        for process in left():
            process.request("abandon")
        self.listen_until(lambda: not left(), 1.0)

    def _blocked_in_calls(self, processes: list[Process]) -> dict[int, int]:
        """By rank: a count that stays the same for as long as the rank is in that call."""
        statuses = self.ask([process.rank for process in processes if not process.ending], ("status",), 0.5)
        return {rank: status.events for rank, status in statuses.items() if status.open and status.main_is_blocked}

    def close(self) -> None:
        with self._owned:
            try:
                self.stop()
            finally:
                self.finish_output()

    def _close_channels(self) -> None:
        self._selector.close()
        for connection in self._unnamed:
            connection.close()
        for process in self.processes.values():
            process.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _has_wound_down(process: Process) -> bool:
    return process.is_gone or bool(process.ending and not process.ending.failure and not process.takes_more)


@functools.cache
def _say_unwatched(reason: str) -> None:
    warn(f"this runs unwatched, since this version of torch lacks something that watching needs ({reason}).")
