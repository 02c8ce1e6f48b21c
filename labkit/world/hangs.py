"""When to ask the ranks for their statuses, and when a wait has become a deadlock or deserves a notice."""

import math
import time
from collections.abc import Callable

from labkit.common.notices import notice
from labkit.common.words import PARENT
from labkit.watch import deadlock
from labkit.watch.deadlock import Statuses
from labkit.watch.diagnose import Diagnosis
from labkit.watch.findings import Finding
from labkit.watch.record import Call
from labkit.world import outsiders
from labkit.world.launch import Launch
from labkit.world.process import Process

_SELDOM = 1.0  # seconds between requests to ranks that are working, since an answer takes the GIL from them
NOTICE_AFTER = 5.0


class HangDetector:
    def __init__(self, launch: Launch, diagnosis: Callable[[Statuses], Diagnosis]) -> None:
        self.history: list[Statuses] = []  # the last few rounds in which every process answered
        self.is_quiet = False  # give no notices
        # Where workers come and go, a rank that is missing from a call may yet be started.
        self.is_sure: Callable[[dict[int, Call]], bool] = lambda stuck: True
        self._launch = launch
        self._diagnosis = diagnosis
        self._calls_made: dict[int, int] = {}
        self._running: dict[int, Process] = {}
        self._quiet_since = self._looked = time.monotonic()
        self._in_calls = True
        self._is_alone = False  # at the last look, all waited, and nobody else could end their waits
        self._notice_after = NOTICE_AFTER

    def running(self) -> dict[int, Process]:
        return {rank: process for rank, process in self._launch.ranks.items() if process.is_running}

    def finished(self) -> set[int]:
        return self._launch.ranks.keys() - self.running().keys()

    def look(self) -> Finding | None:
        launch = self._launch
        now = time.monotonic()
        running = self.running()
        if running != self._running:
            self._running = running
            self.history = []

        before = self._calls_made
        self._calls_made = {rank: process.ring.calls_made() for rank, process in running.items() if process.started}
        is_starting = len(self._calls_made) < len(running)
        moving = [rank for rank in running if is_starting or before.get(rank) != self._calls_made[rank]]
        if moving:
            self._quiet_since = now
            self._in_calls = True
            self._notice_after = NOTICE_AFTER
        if len(moving) == len(running) or ((moving or not self._in_calls) and now - self._looked < _SELDOM):
            return None

        def is_outdated() -> bool:
            return self.running() != running or bool(launch.mismatched)

        self._looked = now
        statuses = launch.statuses(give_up=is_outdated)
        if is_outdated():
            return None
        if all(rank in statuses or process.is_gone for rank, process in launch.ranks.items()):
            self.history = [past for past in self.history[-3:] if past.keys() == statuses.keys()] + [statuses]
        else:
            self.history = []
        found = self._deadlock()
        if not found:
            self._give_notice(statuses)
        return found

    def _deadlock(self) -> Finding | None:
        if not self.history:
            return None
        stuck = deadlock.find_stuck(self.history, self.finished())
        if stuck and self.is_sure(stuck):
            return self._diagnosis(self.history[-1]).deadlock(stuck)
        # Twice in a row, since an outsider may have ended the wait, and exited, just after the statuses were taken.
        was_alone = self._is_alone
        self._is_alone = deadlock.all_wait(self.history, self.finished()) and self.has_no_outsiders()
        if was_alone and self._is_alone:
            return self._diagnosis(self.history[-1]).ipc_deadlock()
        return None

    def has_no_outsiders(self) -> bool:
        """Whether nobody but the running ranks could end a wait on a queue, a lock or a join."""
        launch = self._launch
        processes = [process for process in launch.processes.values() if not process.is_gone]
        if any(process.is_worker and process.ending for process in processes):
            return False  # its parent is freed when it exits
        if launch.options.script_variables is None and outsiders.caller_may_act():
            return False
        has_threads = any(launch.ask(self.finished(), ("threads",), 0.5).values())
        return not has_threads and not outsiders.have_other_children({process.pid for process in processes})

    def _give_notice(self, statuses: Statuses) -> None:
        """Speak up if a rank has been waiting for a while, and nothing else has happened."""
        now = time.monotonic()
        answers = [statuses[rank] for rank in self._running if rank in statuses]
        on_gpu = any(statuses.missing(call) for status in answers for call in status.on_gpu)
        self._in_calls = on_gpu or any(status.open for status in answers)
        is_waiting = on_gpu or any(status.waits for status in answers)
        if self.history and any(status.ipc_wait and status.rank != PARENT for status in answers):
            is_waiting |= all(deadlock.is_idle([past[rank] for past in self.history]) for rank in self._running)

        self._quiet_since = max(self._quiet_since, self._launch.last_output) if is_waiting else now
        quiet = now - self._quiet_since
        if quiet > self._notice_after and not self.is_quiet:
            self._notice_after *= 4
            summary = f"no call has begun for {math.floor(quiet)} s. Still waiting; interrupt to stop."
            notice(str(self._diagnosis(statuses).whereabouts("", summary)))
