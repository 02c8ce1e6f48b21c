"""Wait for a job to end, or for the moment when it is clear that it never will, and say why."""

import dataclasses
import math
import sys
import time
from collections.abc import Callable

from labkit.watch import deadlock, reducer
from labkit.watch.calls import Call
from labkit.watch.deadlock import Statuses
from labkit.watch.failures import Failure, crash_finding, error_finding
from labkit.watch.findings import Finding, name_ranks, site_at
from labkit.watch.mismatch import mismatch_finding
from labkit.world.supervisor import Supervisor

_TICK = 0.1
_SELDOM = 1.0  # between probes of ranks that are working, since a probe takes the GIL from them
_NOTICE_AFTER = 5.0
_ECHO_PATIENCE = 2.0  # how long a lost connection waits for the news of what caused it
_ERROR_PATIENCE = 30.0  # how long live ranks may go on after one has raised, before their variables are given up


class Judge:
    def __init__(self, supervisor: Supervisor, is_last: bool, timeout: float, on_tick: Callable[[], None]) -> None:
        self._job, self._is_last, self._timeout, self._on_tick = supervisor, is_last, timeout, on_tick
        self._history: list[Statuses] = []
        self._calls_made: dict[int, int] = {}
        self._quiet_since = self._probed = time.monotonic()
        self._in_calls = True
        self._notice_after = _NOTICE_AFTER

    def verdict(self) -> Finding | None:
        """None if every rank returned."""
        job, next_tick, told = self._job, time.monotonic() + _TICK, False
        while True:
            job.listen(next_tick - time.monotonic())
            now, errors = time.monotonic(), self._errors()
            since_failure = now - min((done.at for done in job.finished.values() if done.failure), default=now)
            if errors and (self._is_last or not job.running or since_failure > _ERROR_PATIENCE):
                return self._error(errors)
            if job.died or job.server_died:
                return self._error(errors) if errors else self._crash()
            if job.stopped:
                return self._mismatch(job.stopped[0])
            if (
                not errors
                and (echoes := self._errors(echoes=True))
                and (since_failure > _ECHO_PATIENCE or not job.running)
            ):
                job.listen_until(lambda: job.died, 0.1)
                return self._crash() if job.died else self._error(echoes)
            if not job.running:
                return None
            if len(job.started) == len(job.addressed) and now - max(job.started.values()) > self._timeout:
                return self._error(errors) if errors else self._timed_out()
            if now >= next_tick:
                self._on_tick()
                if errors and since_failure > 1 and not told:
                    told = True
                    _notice(f"{name_ranks(errors)} raised; waiting for {name_ranks(job.running)} to finish the cell.")
                if job.crew.counts_calls and (job.crew.is_watched or errors) and (finding := self._look_for_deadlock()):
                    return finding
                next_tick = time.monotonic() + _TICK

    def _errors(self, echoes: bool = False) -> dict[int, Failure]:
        in_order = sorted(self._job.finished.items(), key=lambda item: item[1].at)
        return {rank: done.failure for rank, done in in_order if done.failure and done.failure.lost_peer == echoes}

    def _not_running(self) -> dict[int, str]:
        job = self._job
        idle = {rank: "was not asked to run this" for rank in range(len(job.crew.ranks)) if rank not in job.addressed}
        record = job.record()
        for rank in job.finished:
            last = next(record.calls(rank), None)
            no_call = "returned, having made no call" if record.watched else "returned"
            idle[rank] = f"returned after {str(last).partition(',')[0]}" if last else no_call
        return idle

    def _error(self, failures: dict[int, Failure]) -> Finding:
        finding = error_finding(failures)
        if reducer.is_about_different_models(next(iter(failures.values())).headline):
            outlines = {rank: status.wrapping for rank, status in self._job.statuses().items() if status.wrapping}
            sites = [dataclasses.replace(site, doing="wrapped the model") for site in finding.sites]
            hint = "Build the same model on every rank, in the same memory format, with the same parameters frozen."
            return reducer.different_models(outlines, sites) or dataclasses.replace(finding, kind="ddp", hint=hint)
        return finding

    def _crash(self) -> Finding:
        job = self._job
        if not job.died:
            hint = "Something killed it, perhaps for lack of memory. The next call starts a new one."
            return Finding("crash", "labkit's fork server died, and its ranks were stopped.", [], hint)
        job.drain_output()
        rank, status = next(iter(job.died.items()))
        return crash_finding(rank, status, job.crew.dumped_place(rank), "\n".join(job.relay.last_errors[rank]))

    def _cause(self, statuses: Statuses, involved: list[int]) -> Finding | None:
        """An exception outranks the mismatch or the deadlock that it causes."""
        exits = {rank: done.clean_exit for rank, done in self._job.finished.items() if done.clean_exit}
        unwinding = {rank: status.unwinding for rank, status in statuses.items() if status.unwinding}
        suspects = {rank: failure for rank, failure in (exits | unwinding).items() if rank in involved}
        failures = self._errors() or {rank: failure for rank, failure in suspects.items() if not failure.lost_peer}
        failures = failures or self._errors(echoes=True)
        return self._error(failures) if failures else None

    def _mismatch(self, stopped: Call) -> Finding:
        job, deadline = self._job, time.monotonic() + 0.2
        statuses = job.statuses(0.5)
        while set(deadlock.missing(stopped, statuses)) & set(job.running) and time.monotonic() < deadline:
            job.listen_until(bool, 0.02)  # a report with every member in it says more
            statuses = job.statuses(0.5)
        involved = [stopped.rank, *stopped.partners]
        return self._cause(statuses, involved) or mismatch_finding(stopped, statuses, job.record())

    def _timed_out(self) -> Finding:
        job = self._job
        idle, statuses = self._not_running(), job.statuses(0.5)
        sites = deadlock.whereabouts(statuses, idle)
        for rank in set(job.running) - statuses.keys():
            if place := job.dump_place(rank):
                sites.append(site_at(rank, place, "is at"))
            else:
                idle[rank] = "does not answer"
        hint = "If the ranks were only slow, raise timeout. Otherwise start with a rank that is not waiting in a call."
        summary = f"Timed out after {self._timeout:g} s, with {name_ranks(job.running)} still running."
        return Finding("timeout", summary, sorted(sites, key=lambda site: site.rank), hint, _others=idle)

    def _look_for_deadlock(self) -> Finding | None:
        job, now = self._job, time.monotonic()
        running, before, self._calls_made = job.running, self._calls_made, job.calls_made()
        moving = [rank for rank in running if rank not in job.started or before.get(rank) != self._calls_made[rank]]
        if moving:
            self._quiet_since, self._in_calls, self._notice_after = now, True, _NOTICE_AFTER
        if moving == running or ((moving or not self._in_calls) and now - self._probed < _SELDOM):
            return None
        self._probed = now
        statuses = job.statuses(0.5, give_up=lambda: job.running != running or job.stopped)
        if job.running != running or job.stopped:
            return None
        finished = [rank for rank in range(len(job.crew.ranks)) if rank not in running]
        self._history = [*self._history[-3:], statuses] if len(statuses) == len(job.crew.ranks) else []
        if self._history and (stuck := deadlock.find_stuck(self._history, finished)):
            involved = [*stuck, *(rank for call in stuck.values() for rank in deadlock.missing(call, statuses))]
            return self._cause(statuses, involved) or deadlock.deadlock_finding(stuck, statuses, self._not_running())

        self._in_calls = any(
            statuses[rank].open or any(deadlock.missing(call, statuses) for call in statuses[rank].queued)
            for rank in running
            if rank in statuses
        )
        all_idle = self._history and all(deadlock.is_idle([past[rank] for past in self._history]) for rank in running)
        if not self._in_calls and not all_idle:
            self._quiet_since = now
        elif now - self._quiet_since > self._notice_after:
            self._notice_after *= 4
            summary = (
                f"no call has begun for {math.floor(now - self._quiet_since)} s. Still waiting; interrupt to stop."
            )
            silent = dict.fromkeys(set(running) - statuses.keys(), "does not answer")
            sites = deadlock.whereabouts(statuses, finished)
            _notice(str(Finding("", summary, sites, "", _others=self._not_running() | silent)))
        return None


def _notice(text: str) -> None:
    print(f"labkit: {text}", file=sys.stderr, flush=True)
