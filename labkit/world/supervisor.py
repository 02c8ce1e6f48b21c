"""Follow one piece of work until it ends, or until it is clear that it never will.

    what the processes say        errors, deaths, mismatched calls  --+
    ten times a second            the rings, and statuses if those    +--> Diagnosis --> the Finding that ends the work
                                  stand still (`hangs`); the clock  --+

This file decides when to look and when to give up. What the evidence means is for `watch/diagnose.py` to say.
"""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable

from labkit import shipping
from labkit.common.notices import notice
from labkit.common.words import name_ranks
from labkit.watch.deadlock import Statuses
from labkit.watch.diagnose import Diagnosis, first_errors
from labkit.watch.failures import crash_finding
from labkit.watch.findings import Finding, site_at
from labkit.watch.record import Call, Record
from labkit.watch.status import Ending
from labkit.world.attach import DUMP_STACK
from labkit.world.hangs import HangDetector
from labkit.world.launch import Launch
from labkit.world.process import Process, StartTimer, Stopwatch
from labkit.world.protocol import Assignment, Started
from labkit.world.result import Result

_TICK = 0.1
_LOST_PEER_PATIENCE = 2.0  # how long a lost connection waits for the news of what caused it
_ERROR_PATIENCE = 30.0  # how long live ranks may go on with their work after one has raised


class Supervisor:
    def __init__(self, launch: Launch, call: shipping.PackedCall) -> None:
        """Send each rank that the call was packed for its payload."""
        self.launch = launch
        self.hangs = HangDetector(launch, self.diagnosis)
        self._call = call
        self._left_out = launch.ranks.keys() - call.payloads.keys()  # live ranks that have no part in this
        launch.on_message = self.hear
        launch.mismatched.clear()
        for rank, payload in call.payloads.items():
            process = launch.ranks[rank]
            process.started = process.ending = None
            process.tell(Assignment(is_last=not launch.is_live), payload)

    def hear(self, process: Process, message: object, fds: list[int]) -> None:
        if isinstance(message, Started) and message.has_unpacked:
            self._call.confirm(process.rank)

    @property
    def _addressed(self) -> dict[int, Process]:
        return {rank: process for rank, process in sorted(self.launch.ranks.items()) if rank not in self._left_out}

    @property
    def endings(self) -> dict[int, Ending]:
        """A worker's failure is left out, since the script may handle it."""
        endings = {
            rank: one.ending_without_blame if one.is_worker else one.ending for rank, one in self._addressed.items()
        }
        return {rank: ending for rank, ending in endings.items() if ending}

    @property
    def running(self) -> list[int]:
        return [rank for rank, process in self._addressed.items() if process.is_running]

    # Waiting

    def wait(self, timeout: float, on_tick: Callable[[], Finding | None]) -> Finding | None:
        """The finding that ended the work, or None if every rank returned. `on_tick` may give such a finding too."""
        try:
            failure = self._wait(timeout, on_tick)
        except KeyboardInterrupt as interrupt:
            self._add_whereabouts(interrupt)
            raise
        if failure or self.launch.is_live:
            return failure
        return self.last_diagnosis().unpaired(only_on_gpu=True)

    def _wait(self, timeout: float, on_tick: Callable[[], Finding | None]) -> Finding | None:
        launch = self.launch
        ranks = list(self._addressed.values())  # before any worker has come
        starting = StartTimer(timeout)
        working = Stopwatch()
        next_tick = time.monotonic() + _TICK
        is_late = has_told = False
        while True:
            launch.listen(next_tick - time.monotonic())
            failure = self._reported_failure(is_late)
            if failure or not self.running:
                return failure
            if is_late:
                summary = f"Timed out after {timeout:g} s, with {name_ranks(self.running)} still running."
                hint = "If the ranks were only slow, raise timeout. Otherwise start with a rank that is not in a call."
                return self.whereabouts("timeout", summary, hint)
            if time.monotonic() < next_tick:
                continue

            failure = on_tick()
            errors = first_errors(self.endings)
            if errors and launch.is_live and not has_told and self._since_failure() > 1:
                has_told = True
                notice(f"{name_ranks(errors)} raised; waiting for {name_ranks(self.running)} to finish the cell.")
            if not failure and launch.counts_calls and (launch.is_watched or errors):
                failure = self.hangs.look()
            if failure:
                return failure

            unstarted = [process.pid for process in ranks if not process.started]
            # The timeout counts from the last start, so the stopwatch never runs ahead of that.
            working.seconds = min(working.tick(), time.monotonic() - max(one.started or 0 for one in ranks))
            is_late = starting.is_late(unstarted) if unstarted else working.seconds > timeout
            if is_late:  # they may have finished while the caller was paused
                launch.listen_until(lambda: not self.running, 0.05)
            next_tick = time.monotonic() + (0 if is_late else _TICK)

    def _since_failure(self) -> float:
        now = time.monotonic()
        return now - min((end.at for end in self.endings.values() if end.failure), default=now)

    def _reported_failure(self, is_late: bool) -> Finding | None:
        """From what the ranks and the server have said by themselves."""
        launch = self.launch
        errors = first_errors(self.endings)
        if errors:
            patience = _ERROR_PATIENCE if launch.is_live else max(error.patience for error in errors.values())
            if self._since_failure() >= patience or is_late or launch.has_lost_a_rank or not self.running:
                return self.diagnosis().error(errors)
        if launch.has_lost_a_rank:
            return self.crash(launch.dead_ranks)
        if launch.mismatched:
            return self._mismatch(launch.mismatched[0])
        lost_peers = first_errors(self.endings, lost_peer=True)
        if lost_peers and not errors and (self._since_failure() > _LOST_PEER_PATIENCE or not self.running):
            launch.listen_until(lambda: launch.dead_ranks, 0.1)
            return self.crash(launch.dead_ranks) if launch.dead_ranks else self.diagnosis().error(lost_peers)
        return None

    # Findings

    def crash(self, dead: list[Process]) -> Finding:
        if not dead:
            hint = "Something killed it, perhaps for lack of memory. The next call starts a new one."
            return Finding("crash", "labkit's fork server died, and its ranks were stopped.", [], hint)
        first = dead[0]
        self.launch.drain_output(first)
        last_words = "\n".join(self.launch.relay.last_errors[first.label])
        if not first.is_attached and not first.is_worker:  # it still wrote where the server does
            last_words = self.launch.allocation.server.last_words()
        return crash_finding(first.rank, first.exit_status or 0, self.launch.dumped_place(first), last_words)

    def _mismatch(self, differing: Call) -> Finding:
        deadline = time.monotonic() + 0.2
        statuses = self.launch.statuses()
        while set(statuses.missing(differing)) & set(self.running) and time.monotonic() < deadline:
            self.launch.listen_until(lambda: False, 0.02)  # a report with every member in it says more
            statuses = self.launch.statuses()
        return self.diagnosis(statuses).mismatch(differing)

    def whereabouts(self, kind: str, summary: str, hint: str = "") -> Finding:
        """Where each rank is. One that does not answer is made to dump its stack, which needs no GIL."""
        launch = self.launch
        statuses = launch.statuses()
        finding = self.diagnosis(statuses).whereabouts(kind, summary, hint)
        silent = [launch.ranks[rank] for rank in self.running if rank not in statuses and launch.ranks[rank].started]
        for process in silent:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, DUMP_STACK)
        launch.listen_until(lambda: all(map(launch.dumped_place, silent)), 0.5)
        for process in silent:
            place = launch.dumped_place(process)
            if place:
                finding.sites.append(site_at(process.rank, place, "is at"))
                finding._others.pop(process.rank, None)
        return dataclasses.replace(finding, sites=sorted(finding.sites, key=lambda site: site.rank))

    def _add_whereabouts(self, interrupt: KeyboardInterrupt) -> None:
        """It stays a KeyboardInterrupt, which IPython shows as its notes in place of labkit's own frames."""
        interrupt.add_note(f"labkit: {self.whereabouts('', 'the ranks were stopped here.')}")
        notes = interrupt.__notes__

        def render() -> list[str]:
            return ("KeyboardInterrupt: " + "\n".join(notes).removeprefix("labkit: ")).splitlines()

        vars(interrupt)["_render_traceback_"] = render

    # Evidence

    def record(self) -> Record:
        now = time.monotonic()
        record = Record(watched=self.launch.is_watched)
        for rank, process in self._addressed.items():
            if process.started:
                record.lifetimes[rank] = (
                    process.started,
                    process.ending.at if process.ending else process.gone_at or now,
                )
                if record.watched:
                    record.logs[rank] = process.log()
        return record

    def diagnosis(self, statuses: Statuses | None = None) -> Diagnosis:
        """All that is known now, with the notes of the ranks that are still running."""
        processes = self.launch.ranks
        idle = dict.fromkeys(self._left_out, "was not asked to run this")
        for rank in self.running:
            if not processes[rank].started:
                idle[rank] = "has not started"
            elif statuses is not None and rank not in statuses:
                idle[rank] = "does not answer"
        answering = [rank for rank in self.running if not processes[rank].is_silent]
        notes = self.launch.ask(answering, ("notes",), 0.5) if self.launch.is_watched else {}
        return Diagnosis(self.record(), self.endings, statuses or Statuses(), notes, idle)

    def last_diagnosis(self) -> Diagnosis:
        return self.diagnosis(Statuses.at_end(self.endings))

    def warnings(self, diagnosis: Diagnosis) -> list[Finding]:
        """Replicas are compared only if every rank has done the work."""
        found = diagnosis.warnings(
            lambda kind, rank, asked: self.launch.ask([rank], ("check", kind, asked), 30).get(rank)
        )
        return [finding for finding in found if finding.kind != "drift" or self.compares_replicas]

    @property
    def compares_replicas(self) -> bool:
        return not (self._left_out or first_errors(self.endings))

    def result(self, failure: Finding | None) -> tuple[Result, Finding | None]:
        """The result, and the failure that is its first finding if there is one."""
        diagnosis = self.last_diagnosis()
        found = self.warnings(diagnosis)
        payloads = {}
        for rank, process in self._addressed.items():
            payloads[rank], process.value = process.value, []
        values, unreadable = shipping.unpack_values(payloads)
        failure = failure or unreadable
        return Result(values, [failure, *found] if failure else found, diagnosis.record), failure
