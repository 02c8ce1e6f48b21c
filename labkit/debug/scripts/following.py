"""The supervisor of `labkit run`, which also takes in the workers that a script starts. `workers.py` tells it of them.

Workers come in rounds: those that the script has waited for give up their numbers when it starts others. A worker's
failure does not end the run, since the script may handle it; it is reported if the script fails too, or never looks.
"""

import contextlib
import dataclasses
import itertools
import re
import signal
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from labkit.common.notices import notice
from labkit.common.words import PARENT
from labkit.debug.scripts.messages import Dismissed, Handled, Joined, Launched, Notes, StartsWorkers, Wanted
from labkit.watch import deadlock
from labkit.watch.deadlock import Statuses
from labkit.watch.diagnose import Diagnosis, first_errors
from labkit.watch.findings import Finding
from labkit.watch.record import Call, Log, Record
from labkit.watch.ring import CAPACITY
from labkit.watch.status import Ending
from labkit.world.listener import GRACE
from labkit.world.options import MAX_RANKS
from labkit.world.protocol import Finished, Setup, Started, close_all
from labkit.world.ranks import Process, Ranks
from labkit.world.relay import Relay
from labkit.world.rendezvous import forget_meetings
from labkit.world.result import Result
from labkit.world.supervisor import Supervisor

_PASSES_ON = re.compile(r"Process(Raised|Exited)Exception|BrokenProcessPool|CalledProcessError|exitcode|returncode")


class Worker(Process):
    def __init__(self, rank: int) -> None:
        self.owned = contextlib.ExitStack()
        super().__init__(rank, self.owned)
        self.notes: dict[str, Any] = {}
        self.is_dismissed = self.is_handled = False
        self.gone_at = 0.0

    @property
    def has_failed(self) -> bool:
        return not self.is_dismissed and bool(self.ending.failure if self.ending else self.is_gone)


class Follower(Supervisor):
    def __init__(self, ranks: Ranks, relay: Relay) -> None:
        super().__init__(ranks, relay)
        self._script = self.processes[0]
        self._rounds: list[list[Worker]] = [[]]
        self._logs: dict[int, Log] = {}  # of the workers that have gone
        self._members: dict[Process, int] = {}  # the rank that each has taken in a group
        self._newest: Worker
        self._has_advised = False

    @property
    def _workers(self) -> list[Worker]:
        return [worker for workers in self._rounds for worker in workers]

    # What the processes say

    def _hear(self, process: Process, message: object, fds: list[int]) -> None:
        match message:
            case Wanted():
                self._take_in(message)
            case Launched(pid):
                self._newest.has_its_ends(pid)
                self._newest.is_dismissed = not pid
            case Joined(rank):
                self._renumber(process, rank)
            case Dismissed(pid):
                worker = self._worker(pid)
                worker.is_dismissed |= not worker.has_failed
                if worker.started and not worker.ending and not worker.is_gone:
                    worker.request("dismissed", fds=fds)
                close_all(fds)
            case Notes(notes) if isinstance(process, Worker):
                process.notes = notes
            case Handled(pid):
                worker = process if isinstance(process, Worker) else self._worker(pid)
                worker.is_handled = not worker.is_dismissed
            case StartsWorkers() if not self._has_advised:
                self._has_advised = True
                notice(
                    f"this script starts its own workers, so each of the {self.ranks.options.ranks} ranks runs a "
                    "whole copy of it, and their workers are not watched. Use --ranks 1."
                )
            case Started(at) if isinstance(process, Worker):  # the timeout is counted from the script's start
                process.started = at
            case Finished(ending) if isinstance(process, Worker):
                process.ending = ending
                if ending.failure and ending.failure.lost_peer:
                    process.is_dismissed |= any(worker.is_dismissed for worker in self._rounds[-1])
            case _:
                super()._hear(process, message, fds)

    def _worker(self, pid: int) -> Worker:
        return next(worker for worker in reversed(self._workers) if worker.pid == pid)

    def _take_in(self, wanted: Wanted) -> None:
        if len(wanted.running) >= MAX_RANKS or self.ranks.is_stopped:
            self._script.tell(None)
            return
        if not self._workers and self._script not in self._members:
            self._move(self._script, PARENT)
        if not wanted.running:
            self._members.clear()
        over = [worker for worker in self._rounds[-1] if worker.pid not in wanted.running]
        if not wanted.running or any(worker.rank == wanted.number for worker in over):
            self._end_round(over)
        is_free = wanted.number is not None and wanted.number not in self.processes
        worker = self._newest = Worker(wanted.number if is_free and wanted.number else self._free_number())
        self.ranks.owned.push(worker.owned)
        self._rounds[-1].append(worker)
        self.processes[worker.rank] = worker
        self._listen_to(worker)
        worker.set_up(Setup(worker.rank, self.ranks.options, self.ranks.scratch), self.ranks.agreement)
        worker.tell(wanted)
        self._script.tell(None, worker.far_ends)

    def _free_number(self) -> int:
        return next(number for number in itertools.count() if number not in self.processes)

    def _end_round(self, over: list[Worker]) -> None:
        if over:
            self._rounds[-1:] = over, [worker for worker in self._rounds[-1] if worker not in over]
        for worker in over:
            del self.processes[worker.rank]
        if any(worker.is_dismissed or worker.is_handled or worker.has_failed for worker in over):
            forget_meetings(self.ranks.scratch)

    def _renumber(self, process: Process, rank: int) -> None:
        self._members[process] = rank
        holder = self.processes.get(rank, process)
        if holder is not process and holder in self._members:
            if not (isinstance(holder, Worker) and (holder.ending or holder.is_gone)):
                return  # two groups at once, or a mistake
            self._end_round([worker for worker in self._rounds[-1] if worker.ending or worker.is_gone])
        holder = self.processes.pop(rank, process)
        if self.processes.get(process.rank) is process or holder is process:
            self._move(process, rank)
        if holder is not process:
            self._move(holder, PARENT if holder is self._script else self._free_number())

    def _move(self, process: Process, rank: int) -> None:
        self.drain_output(process)
        if self.processes.get(process.rank) is process:
            del self.processes[process.rank]
        self.processes[rank], process.rank, self._history = process, rank, []

    def _hear_work(self, process: Process) -> None:
        try:
            super()._hear_work(process)
        except EOFError:
            if isinstance(process, Worker):
                self._see_out(process)
            raise

    def _see_out(self, worker: Worker) -> None:
        """Keeps what it has written, and frees its descriptors."""
        worker.is_gone, worker.gone_at, self._history = True, time.monotonic(), []
        self.drain_output(worker)
        self._logs[worker.rank] = _joined(self._logs.get(worker.rank), worker.ring.read())
        for source in (worker.work, worker.requests, *worker.pipes.values()):
            self._forget(source)
        worker.pipes = {}
        worker.owned.close()

    # What it means

    @property
    def _died(self) -> list[Process]:
        return [process for process in super()._died if not isinstance(process, Worker)]

    @property
    def endings(self) -> dict[int, Ending]:
        """With no failure of a worker that is the script's to handle."""
        own = {rank: one.ending for rank, one in self.processes.items() if one.ending and not isinstance(one, Worker)}
        ended = _endings(self._rounds[-1])
        return own | {rank: dataclasses.replace(ending, failure=None) for rank, ending in ended.items()}

    def _starting(self) -> list[int]:
        return [] if self._workers else super()._starting()

    def _wait(self, is_last: bool, timeout: float, on_tick: Callable[[], None]) -> Finding | None:
        failure = super()._wait(is_last, timeout, on_tick)
        if not self._workers or (failure and failure.kind == "mismatch"):
            return failure
        if failure:
            self.listen_until(bool, 0.1)  # a worker's news may be behind that of the script's error
        own = self._script.ending and self._script.ending.failure
        is_passed_on = not own or own.is_exit or own.lost_peer or _PASSES_ON.search(own.traceback)
        for workers in self._rounds:
            is_cause = failure and is_passed_on and workers is self._rounds[-1]
            if (is_cause or not any(worker.is_handled for worker in workers)) and (found := self._failure_of(workers)):
                return found
        return (own and own.lost_peer and self._skipped_call()) or failure

    def _failure(self, is_last: bool, is_late: bool) -> Finding | None:
        failed = [worker.ending for worker in self._rounds[-1] if worker.has_failed]
        are_echoes = failed and all(ending and ending.failure and ending.failure.lost_peer for ending in failed)
        if are_echoes and (found := self._skipped_call()):
            return found
        return super()._failure(is_last, is_late)

    def _failure_of(self, workers: list[Worker]) -> Finding | None:
        endings = _endings(workers)
        diagnosis = Diagnosis(self._record(), endings)
        if errors := first_errors(endings):
            return diagnosis.error(errors)
        for worker in workers:
            if worker.has_failed and not worker.ending:
                answers = self.ask([self._script.rank], ("exit status", worker.pid), 0.5)
                status = worker.exit_status = answers.get(self._script.rank)
                if status and status != -signal.SIGTERM:  # otherwise it left, or was told to
                    return self._crash([worker])
        echoes = first_errors(endings, echoes=True)
        return (self._skipped_call() or diagnosis.error(echoes)) if echoes else None

    def _skipped_call(self) -> Finding | None:
        """A worker that returns early exits, so those that wait for it get a lost connection in place of a hang."""
        ended = {rank: process.ending for rank, process in self.processes.items() if process.ending}
        statuses = Statuses({rank: ending.status for rank, ending in ended.items() if ending.status})
        returned = {rank: ending for rank, ending in ended.items() if not ending.failure}
        stuck = {
            rank: call
            for rank, call in deadlock.unpaired(statuses).items()
            if rank not in returned and set(statuses.missing(call)) & returned.keys()
        }
        if not stuck:
            return None
        statuses = Statuses(self.statuses() | statuses)
        return Diagnosis(self._record(), returned, statuses).deadlock(stuck)

    def statuses(self, give_up: Callable[[], object] = bool) -> Statuses:
        """A worker that has ended may be past answering."""
        ended = {rank: ending.status for rank, ending in _endings(self._rounds[-1]).items() if ending.status}
        asked = [rank for rank, process in self.processes.items() if process.started and rank not in ended]
        return self._numbered(self.ask(asked, ("status",), 0.5, give_up) | ended)

    def _deadlock(self) -> Finding | None:
        if exiting := [worker for worker in self._rounds[-1] if worker.has_failed and not worker.is_gone]:
            # The script has yet to hear of it, and never will if what the worker has put on a queue holds it back.
            long_ago = [worker.rank for worker in exiting if worker.ending and time.monotonic() - worker.ending.at > 5]
            is_held = any(status.ipc_wait for status in self.ask(long_ago, ("status",), 0.5).values())
            return self._failure_of(self._rounds[-1]) if is_held else None
        return self._same_rank() or super()._deadlock()

    def _same_rank(self) -> Finding | None:
        statuses = self._history[-1]
        calls = [statuses[rank].waits[0][0] for rank in self.running if statuses[rank].waits]
        claims = {(call.op, call.rank) for call in calls}
        others_wait = all(statuses[rank].waits or statuses[rank].ipc_wait for rank in self.running)
        if len(calls) < 2 or claims != {("init_process_group", calls[0].rank)} or len(self._history) < 4:
            return None
        if not others_wait or not self._is_sealed():
            return None
        summary = f"Deadlock: {len(calls)} processes all join the group as rank {calls[0].rank}."
        return self._diagnosis(statuses).whereabouts("deadlock", summary, "Give each process its own rank.")

    def _is_sure(self, stuck: dict[int, Call]) -> bool:
        """The rank that is missing from a new group may be one that the script is about to start, or to become."""
        statuses = self._history[-1]
        is_known = all(self._members.get(process, rank) == rank for rank, process in self.processes.items())
        is_known &= all(
            call.op != "init_process_group" and statuses.keys() >= set(call.partners) for call in stuck.values()
        )
        if is_known or not self._workers:
            return True
        finished = self.processes.keys() - set(self.running)
        all_wait = stuck.keys() == set(self.running) or deadlock.all_wait(self._history, finished)
        return all_wait and self._is_sealed()

    def _is_sealed(self) -> bool:
        """The script shares nothing with this process. A worker that has returned frees its parent when it exits."""
        is_exiting = any(worker.ending and not worker.is_gone for worker in self._workers)
        return not is_exiting and not self._has_other_children()

    def _record(self) -> Record:
        now, logs, lifetimes = time.monotonic(), dict(self._logs), {}  # type: ignore[var-annotated]
        launched = [process for process in self.processes.values() if not isinstance(process, Worker)]
        for process in [*launched, *self._workers]:
            if process.started:
                is_open = not (isinstance(process, Worker) and process.is_gone)
                if is_open:
                    logs[process.rank] = _joined(logs.get(process.rank), process.ring.read())
                end = process.ending.at if process.ending else now if is_open else process.gone_at  # type: ignore[attr-defined]
                lifetimes[process.rank] = lifetimes.get(process.rank, [process.started])[0], end
        is_watched = self.ranks.is_watched
        return Record(
            {rank: logs[rank] for rank in sorted(lifetimes) if is_watched and rank in logs}, lifetimes, is_watched
        )

    def _warnings(self, diagnosis: Diagnosis) -> list[Finding]:
        scripts = {rank: ending for rank, ending in diagnosis.endings.items() if rank == self._script.rank}
        earlier = [Diagnosis(diagnosis.record, scripts | _endings(workers)) for workers in self._rounds[:-1]]
        found = [*(finding for past in earlier for finding in past.warnings()), *super()._warnings(diagnosis)]
        return list({(finding.kind, *(site.location for site in finding.sites)): finding for finding in found}.values())

    def interrupted(self, signum: int) -> Result:
        """Say where the ranks are, and give what is known so far."""
        notice(str(self._whereabouts("", f"{signal.Signals(signum).name} is passed on to the ranks, which are here.")))
        diagnosis = self._diagnosis()
        return Result([], self._warnings(diagnosis), diagnosis.record)

    def stop_patiently(self, signum: int, grace: float) -> None:
        """The whole grace is for a script that may be saving a checkpoint in a handler of its own."""
        is_handled = any(self.ask(self.running, ("has handler", signum), 0.5).values())
        self.stop(signum, grace if is_handled else min(grace, GRACE))

    def _first_to_end(self, left: list[Process]) -> list[Process]:
        return [process for process in left if isinstance(process, Worker)] or left


def _endings(workers: list[Worker]) -> dict[int, Ending]:
    """A worker that the script has ended did not fail, whatever it raised."""
    endings = {}
    for worker in workers:
        if worker.ending:
            endings[worker.rank] = (
                dataclasses.replace(worker.ending, failure=None) if worker.is_dismissed else worker.ending
            )
        elif worker.is_gone and worker.started:
            endings[worker.rank] = Ending(worker.gone_at, notes=worker.notes)
    return endings


def _joined(earlier: Log | None, later: Log) -> Log:
    """Of two processes that had one rank in turn. The later one's rows keep their indices."""
    if earlier is None:
        return later
    numbers = {signature: number for number, signature in enumerate(earlier.signatures)}
    renumbered = [numbers.setdefault(signature, len(numbers)) for signature in later.signatures]
    rows = later.rows.copy()
    rows["signature"] = np.array(renumbered, dtype=int)[rows["signature"]]
    rows = np.concatenate([earlier.rows, rows])[-CAPACITY:]
    first_index, calls_made = later.first_index + len(later.rows) - len(rows), earlier.calls_made + later.calls_made
    return dataclasses.replace(
        later, signatures=list(numbers), rows=rows, first_index=first_index, calls_made=calls_made
    )
