"""Follow one piece of work on the ranks until it ends, or until it is clear that it never will."""

import contextlib
import dataclasses
import functools
import math
import os
import signal
import time
from collections.abc import Callable

from labkit.common.notices import notice
from labkit.common.words import name_ranks
from labkit.shipping import unpack_values
from labkit.watch import deadlock
from labkit.watch.deadlock import Statuses
from labkit.watch.diagnose import Diagnosis, first_errors
from labkit.watch.failures import crash_finding
from labkit.watch.findings import Finding, site_at
from labkit.watch.record import Call, Record
from labkit.watch.status import Ending
from labkit.world import outsiders
from labkit.world.listener import Listener
from labkit.world.protocol import Assignment
from labkit.world.rank import DUMP_STACK
from labkit.world.ranks import Process, Ranks, StartWatch, Stopwatch
from labkit.world.relay import Relay
from labkit.world.result import Result

_TICK = 0.1
_SELDOM = 1.0  # between requests to ranks that are working, since an answer takes the GIL from them
_NOTICE_AFTER = 5.0
_ECHO_PATIENCE = 2.0  # how long a lost connection waits for the news of what caused it
_ERROR_PATIENCE = 30.0  # how long live ranks may go on after one has raised, before their variables are given up


class Supervisor(Listener):
    """Decides when to look and when to give up. What the evidence means is for `Diagnosis` to say."""

    def __init__(self, ranks: Ranks, relay: Relay) -> None:
        super().__init__(ranks, relay)
        self._left_out: set[int] = set()  # live ranks that have no part in this piece of work
        self._history: list[Statuses] = []
        self._calls_made: dict[int, int] = {}
        self._quiet_since = self._looked = time.monotonic()
        self._in_calls = True
        self._notice_after = _NOTICE_AFTER

    @property
    def _addressed(self) -> dict[int, Process]:
        return {rank: process for rank, process in sorted(self.processes.items()) if rank not in self._left_out}

    @property
    def endings(self) -> dict[int, Ending]:
        return {rank: process.ending for rank, process in self._addressed.items() if process.ending}

    @property
    def running(self) -> list[int]:
        return [rank for rank, process in self._addressed.items() if not process.ending and not process.is_gone]

    @property
    def _died(self) -> list[Process]:
        return [process for process in self.processes.values() if process.is_gone]

    @property
    def can_go_on(self) -> bool:
        all_take_more = all(process.takes_more for process in self._addressed.values())
        return all_take_more and not (self.running or self._died or self.server_died)

    def perform(
        self, parcels: dict[int, list[int]], is_last: bool, timeout: float, on_tick: Callable[[], None] = lambda: None
    ) -> tuple[Result, Finding | None]:
        """Send each rank its parcel. Gives the result, and the finding that ended the work early if there is one."""
        self._left_out = self.processes.keys() - parcels.keys()
        for rank, process in self._addressed.items():
            process.started = process.ending = None
            process.tell(Assignment(is_last), parcels[rank])
        try:
            failure = self._wait(is_last, timeout, on_tick)
        except KeyboardInterrupt as interrupt:
            self._interrupted(interrupt)
            raise
        statuses = Statuses({rank: end.status for rank, end in self.endings.items() if end.status})
        diagnosis = self._diagnosis(statuses)
        if is_last and not failure:
            failure = diagnosis.unpaired(only_on_gpu=True)
        found = self._warnings(diagnosis)
        returned = {rank: process.parcel for rank, process in self._addressed.items()}
        for process in self._addressed.values():
            process.parcel = []
        values, unreadable = unpack_values(returned)
        failure = failure or unreadable
        return Result(values, [*filter(None, [failure]), *found], diagnosis.record), failure

    def _wait(self, is_last: bool, timeout: float, on_tick: Callable[[], None]) -> Finding | None:
        """None if every rank returned."""
        next_tick, told = time.monotonic() + _TICK, False
        starting, working, last_start, is_late = StartWatch(), Stopwatch(), 0.0, False
        while True:
            self.listen(next_tick - time.monotonic())
            if failure := self._failure(is_last, is_late):
                return failure
            if not self.running:
                return None
            if is_late:
                return self._timed_out(timeout)
            if time.monotonic() < next_tick:
                continue
            on_tick()
            errors = first_errors(self.endings)
            if errors and self._since_failure() > 1 and not (told or is_last):
                told = True
                notice(f"{name_ranks(errors)} raised; waiting for {name_ranks(self.running)} to finish the cell.")
            if self.ranks.counts_calls and (self.ranks.is_watched or errors) and (found := self._look_for_deadlock()):
                return found
            if last_start != self.last_start:
                working, last_start = Stopwatch(), self.last_start
            pids = self._starting()
            if is_late := starting.is_late(pids, timeout) if pids else working.tick() > timeout:
                self.listen_until(lambda: not self.running, 0.05)  # they may have finished while the caller was paused
            next_tick = time.monotonic() + (0 if is_late else _TICK)

    def _starting(self) -> list[int]:
        return [self.processes[rank].pid for rank in self.running if not self.processes[rank].started]

    def _since_failure(self) -> float:
        now = time.monotonic()
        return now - min((end.at for end in self.endings.values() if end.failure), default=now)

    def _failure(self, is_last: bool, is_late: bool) -> Finding | None:
        """From what the ranks have said by themselves."""
        errors, echoes = first_errors(self.endings), first_errors(self.endings, echoes=True)
        patience = max((error.patience for error in errors.values()), default=0) if is_last else _ERROR_PATIENCE
        has_died = self._died or self.server_died
        if errors and (self._since_failure() >= patience or is_late or has_died or not self.running):
            return self._diagnosis().error(errors)
        if has_died:
            return self._crash(self._died)
        if self.stopped:
            return self._mismatch(self.stopped[0])
        if echoes and not errors and (self._since_failure() > _ECHO_PATIENCE or not self.running):
            self.listen_until(lambda: self._died, 0.1)
            return self._crash(self._died) if self._died else self._diagnosis().error(echoes)
        return None

    def _record(self) -> Record:
        now, is_watched = time.monotonic(), self.ranks.is_watched
        started = {rank: process for rank, process in self._addressed.items() if process.started}
        return Record(
            {rank: process.ring.read() for rank, process in started.items() if is_watched},
            {rank: (one.started or now, one.ending.at if one.ending else now) for rank, one in started.items()},
            is_watched,
        )

    def _diagnosis(self, statuses: Statuses | None = None) -> Diagnosis:
        idle = dict.fromkeys(self._left_out, "was not asked to run this")
        idle |= {rank: "does not answer" for rank in self.running if statuses is not None and rank not in statuses}
        idle |= {rank: "has not started" for rank in self.running if not self.processes[rank].started}
        answering = [rank for rank in self.running if not self.processes[rank].is_silent]
        notes = self.ask(answering, ("notes",), 0.5) if self.ranks.is_watched else {}
        return Diagnosis(self._record(), self.endings, statuses or Statuses(), notes, idle)

    def _warnings(self, diagnosis: Diagnosis) -> list[Finding]:
        """Live replicas stay apart from cell to cell, which is said once. They are compared when all have run."""
        found = diagnosis.warnings(lambda kind, rank, asked: self.ask([rank], ("check", kind, asked), 30).get(rank))
        others = [finding for finding in found if finding.kind != "drift"]
        if self._left_out or first_errors(self.endings):
            return others
        drifts = [(str(finding.sites[0]), finding) for finding in found if finding.kind == "drift"]
        reported, self.ranks.drift_reported = self.ranks.drift_reported, {model for model, _ in drifts}
        return others + [finding for model, finding in drifts if model not in reported]

    def _crash(self, died: list[Process]) -> Finding:
        if not died:
            hint = "Something killed it, perhaps for lack of memory. The next call starts a new one."
            return Finding("crash", "labkit's fork server died, and its ranks were stopped.", [], hint)
        first = died[0]
        self.drain_output(first)
        last_words = "\n".join(self.relay.last_errors[first.rank])
        return crash_finding(first.rank, first.exit_status or 0, self.ranks.dumped_place(first), last_words)

    def _mismatch(self, stopped: Call) -> Finding:
        deadline, statuses = time.monotonic() + 0.2, self.statuses()
        while set(statuses.missing(stopped)) & set(self.running) and time.monotonic() < deadline:
            self.listen_until(bool, 0.02)  # a report with every member in it says more
            statuses = self.statuses()
        return self._diagnosis(statuses).mismatch(stopped)

    def _timed_out(self, timeout: float) -> Finding:
        summary = f"Timed out after {timeout:g} s, with {name_ranks(self.running)} still running."
        hint = "If the ranks were only slow, raise timeout. Otherwise start with a rank that is not waiting in a call."
        return self._whereabouts("timeout", summary, hint)

    def _whereabouts(self, kind: str, summary: str, hint: str = "") -> Finding:
        statuses = self.statuses()
        finding = self._diagnosis(statuses).whereabouts(kind, summary, hint)
        silent = [self.processes[rank] for rank in self.running if rank not in statuses]
        for process in (silent := [process for process in silent if process.started]):  # faulthandler needs no GIL
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, DUMP_STACK)
        self.listen_until(lambda: all(map(self.ranks.dumped_place, silent)), 0.5)
        for process in silent:
            if place := self.ranks.dumped_place(process):
                finding.sites.append(site_at(process.rank, place, "is at"))
                finding._others.pop(process.rank, None)
        return dataclasses.replace(finding, sites=sorted(finding.sites, key=lambda site: site.rank))

    def _interrupted(self, interrupt: KeyboardInterrupt) -> None:
        """It stays a KeyboardInterrupt, which IPython shows as this report in place of labkit's own frames."""
        report = str(self._whereabouts("", "the ranks were stopped here."))
        interrupt.add_note(f"labkit: {report}")
        vars(interrupt)["_render_traceback_"] = functools.partial(str.splitlines, f"KeyboardInterrupt: {report}")
        self.stop(signal.SIGINT)

    def _look_for_deadlock(self) -> Finding | None:
        now, running = time.monotonic(), self.running
        before, self._calls_made = self._calls_made, {rank: self.processes[rank].ring.calls_made() for rank in running}
        has_started = all(self.processes[rank].started for rank in running)
        moving = [rank for rank in running if not has_started or before.get(rank) != self._calls_made[rank]]
        if moving:
            self._quiet_since, self._in_calls, self._notice_after = now, True, _NOTICE_AFTER
        if moving == running or ((moving or not self._in_calls) and now - self._looked < _SELDOM):
            return None
        self._looked = now
        statuses = self.statuses(give_up=lambda: self.running != running or self.stopped)
        if self.running != running or self.stopped:
            return None
        is_whole = all(rank in statuses or process.is_gone for rank, process in self.processes.items())
        earlier = [past for past in self._history[-3:] if past.keys() == statuses.keys()]
        self._history = [*earlier, statuses] if is_whole else []
        if self._history and (found := self._deadlock()):
            return found

        answered = [statuses[rank] for rank in running if rank in statuses]
        self._in_calls = any(status.open or any(map(statuses.missing, status.on_gpu)) for status in answered)
        all_idle = self._history and all(deadlock.is_idle([past[rank] for past in self._history]) for rank in running)
        self._quiet_since = max(self._quiet_since, self.last_output) if self._in_calls or all_idle else now
        if (quiet := now - self._quiet_since) > self._notice_after:
            self._notice_after *= 4
            summary = f"no call has begun for {math.floor(quiet)} s. Still waiting; interrupt to stop."
            notice(str(self._diagnosis(statuses).whereabouts("", summary)))
        return None

    def _deadlock(self) -> Finding | None:
        history, finished = self._history, self.processes.keys() - set(self.running)
        if (stuck := deadlock.find_stuck(history, finished)) and self._is_sure(stuck):
            return self._diagnosis(history[-1]).deadlock(stuck)
        if deadlock.all_wait(history, finished) and self._is_sealed():
            return self._diagnosis(history[-1]).ipc_deadlock()
        return None

    def _is_sure(self, stuck: dict[int, Call]) -> bool:
        return True

    def _is_sealed(self) -> bool:
        """Whether nobody but the running ranks could end a wait on a queue, a lock or a join."""
        resting = [rank for rank in self.processes if rank not in self.running]
        has_threads = any(self.ask(resting, ("threads",), 0.5).values())
        return not (has_threads or self._has_other_children() or outsiders.caller_may_act())

    def _has_other_children(self) -> bool:
        return outsiders.have_other_children({one.pid for one in self.processes.values() if not one.is_gone})
