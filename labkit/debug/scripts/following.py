"""In `labkit run`: give a script's workers their ranks, and decide whose failure ends the run.

    Launched, Joining     -->  numbering: a worker has the number that it was given, until it joins a group as a rank
    Dismissed, Handled    -->  blame: a worker's failure is reported if the script fails too, or never looks

Workers come in rounds. Those that the script has waited for give up their ranks when it starts others, and are
compared only with their own round. The supervisor sees the present round as it sees any ranks.
"""

import dataclasses
import itertools
import re
import signal
import time

import numpy as np
import psutil

from labkit.common.files import close_all
from labkit.common.notices import notice
from labkit.common.words import PARENT
from labkit.debug.scripts.messages import Dismissed, Handled, Joining, Launched, Notes, StartsWorkers, WantsLine
from labkit.watch import deadlock
from labkit.watch.deadlock import Statuses
from labkit.watch.diagnose import Diagnosis, first_errors
from labkit.watch.findings import Finding
from labkit.watch.record import Call, Log, Record
from labkit.watch.ring import CAPACITY
from labkit.watch.status import Ending
from labkit.world.process import Process, status_of
from labkit.world.protocol import Finished
from labkit.world.rendezvous import forget_meetings
from labkit.world.supervisor import Supervisor

_PASSES_ON = re.compile(r"Process(Raised|Exited)Exception|BrokenProcessPool|CalledProcessError|exitcode|returncode")


class Workers:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._launch = supervisor.launch
        self._script = self._launch.ranks[0]
        self._script.may_be_parent = self._launch.options.ranks == 1
        self._by_pid: dict[int, Process] = {}
        self._present: list[Process] = []
        self._earlier: list[list[Process]] = []  # rounds
        self._record = Record()  # of the earlier rounds
        self._joined_as: dict[Process, int] = {}
        self._dismissed: set[Process] = set()
        self._handled: set[Process] = set()
        self._has_advised = False
        self._launch.on_message = self._hear
        supervisor.hangs.is_sure = self._is_sure

    def _hear(self, process: Process, message: object, fds: list[int]) -> None:
        match message:
            case Launched():
                self._add(message)
            case Joining(rank, size):
                self._launch.drain_output(process)
                process.may_be_parent = False
                if size > 1:
                    self._renumber(process, rank)
                process.tell(None)
            case Dismissed(pid):
                worker = self._by_pid[pid]
                if not self._has_failed(worker):
                    self._dismissed.add(worker)
                if worker.is_running:
                    worker.request("send notes", fds=fds)
                close_all(fds)
            case Notes(notes):
                process.notes = notes
            case Handled(pid) if self._by_pid.get(pid, process) not in self._dismissed:
                self._handled.add(self._by_pid.get(pid, process))
            case Finished() if _lost_a_peer(process) and self._dismissed.intersection(self._present):
                self._dismissed.add(process)
            case StartsWorkers() if not self._has_advised:
                self._has_advised = True
                notice(
                    f"this script starts its own workers, so each of the {self._launch.options.ranks} ranks runs a "
                    "whole copy of it, and their workers are not watched. Use --ranks 1."
                )
            case WantsLine():  # nothing else happens meanwhile, so no time is counted and no notice is given
                self._launch.drain_output(process)
                with open(0, "rb", buffering=0, closefd=False) as keyboard:
                    process.tell(keyboard.readline().decode(errors="replace"))
                self._launch.last_output = time.monotonic()
            case _:
                self._supervisor.hear(process, message, fds)

    # Numbering

    def _add(self, launched: Launched) -> None:
        if not self._by_pid and self._script not in self._joined_as:
            self._move(self._script, PARENT)
        over = [worker for worker in self._present if worker.pid not in launched.running]
        if not launched.running:
            self._joined_as.clear()
        if not launched.running or any(worker.rank == launched.number for worker in over):
            self._end_round(over)
        rank = launched.number
        if rank is None or rank in self._launch.ranks:
            rank = self._free_number()
        worker = self._by_pid[launched.pid] = self._launch.add(launched.pid, rank, is_worker=True)
        self._present.append(worker)

    def _free_number(self) -> int:
        return next(number for number in itertools.count() if number not in self._launch.ranks)

    def _end_round(self, over: list[Process]) -> None:
        if not over:
            return
        self._add_to_record(self._supervisor.record(), [worker.rank for worker in over])
        self._earlier.append(over)
        for worker in over:
            self._present.remove(worker)
            del self._launch.ranks[worker.rank]
            worker.forget_log()
        if any(worker in self._dismissed or worker in self._handled or self._has_failed(worker) for worker in over):
            forget_meetings(self._launch.scratch)

    def _renumber(self, process: Process, rank: int) -> None:
        """The process takes this rank, and one that only had it as a number gets another."""
        ranks = self._launch.ranks
        self._joined_as[process] = rank
        holder = ranks.get(rank, process)
        if holder is not process and holder in self._joined_as:
            if not holder.is_worker or holder.is_running:
                return  # two groups at once, or a mistake
            self._end_round([worker for worker in self._present if not worker.is_running])
        holder = ranks.get(rank, process)
        self._move(process, rank)
        if holder is not process:
            self._move(holder, PARENT if holder is self._script else self._free_number())

    def _move(self, process: Process, rank: int) -> None:
        self._launch.drain_output(process)
        if self._launch.ranks.get(process.rank) is process:
            del self._launch.ranks[process.rank]
        self._launch.ranks[rank] = process
        process.rank = rank

    # While they run

    def look(self) -> Finding | None:
        """Called ten times a second: a failure that only a script with workers can have."""
        for worker in self._present:
            if not worker.is_attached and not worker.is_gone and status_of(worker.pid) == psutil.STATUS_ZOMBIE:
                self._launch.remove(worker)  # it died before it could attach
        failed = list(filter(self._has_failed, self._present))
        if failed and all(map(_lost_a_peer, failed)):
            return self._skipped_call()
        # The script has yet to hear of a failure, and never will if what the worker put on a queue holds it back.
        long_ago = [worker.rank for worker in failed if worker.ending and time.monotonic() - worker.ending.at > 5]
        if any(status.ipc_wait for status in self._launch.ask(long_ago, ("status",), 0.5).values()):
            return self._failure_of(self._present)
        return self._same_rank()

    def _has_failed(self, worker: Process) -> bool:
        return worker not in self._dismissed and bool(worker.ending.failure if worker.ending else worker.is_gone)

    def _same_rank(self) -> Finding | None:
        hangs = self._supervisor.hangs
        if len(hangs.history) < 4 or not self._present:
            return None
        statuses = hangs.history[-1]
        running = [status for rank, status in statuses.items() if rank in hangs.running()]
        claims = [(status.waits[0][0].op, status.waits[0][0].rank) for status in running if status.waits]
        if len(claims) < 2 or set(claims) != {("init_process_group", claims[0][1])}:
            return None
        if not all(status.waits or status.ipc_wait for status in running) or not hangs.has_no_outsiders():
            return None
        summary = f"Deadlock: {len(claims)} processes all join the group as rank {claims[0][1]}."
        return self._supervisor.diagnosis(statuses).whereabouts("deadlock", summary, "Give each process its own rank.")

    def _is_sure(self, stuck: dict[int, Call]) -> bool:
        """The rank that is missing from a new group may be one that the script is about to start, or to become."""
        hangs = self._supervisor.hangs
        if not self._by_pid:
            return True
        if any(self._has_failed(worker) and not worker.is_gone for worker in self._present):
            return False  # the script is about to hear of that
        are_in_place = all(self._joined_as.get(process, rank) == rank for rank, process in self._launch.ranks.items())
        are_all_there = all(hangs.history[-1].keys() >= set(call.partners) for call in stuck.values())
        if are_in_place and are_all_there and all(call.op != "init_process_group" for call in stuck.values()):
            return True
        all_wait = stuck.keys() == hangs.running().keys() or deadlock.all_wait(hangs.history, hangs.finished())
        return all_wait and hangs.has_no_outsiders()

    # Afterwards

    def blame(self, failure: Finding | None) -> Finding | None:
        """The failure to report, given the one that ended the script's own process, if any."""
        if not self._by_pid or (failure and failure.kind == "mismatch"):
            return failure
        if failure:
            self._launch.listen_until(lambda: False, 0.1)  # a worker's news may be behind that of the script's error
        own = self._script.ending and self._script.ending.failure
        is_passed_on = not own or own.is_exit or own.lost_peer or _PASSES_ON.search(own.traceback)
        for workers in [*self._earlier, self._present]:
            is_cause = failure and is_passed_on and workers is self._present
            found = self._failure_of(workers) if is_cause or self._handled.isdisjoint(workers) else None
            if found:
                return found
        return (_lost_a_peer(self._script) and self._skipped_call()) or failure

    def _endings(self, workers: list[Process]) -> dict[int, Ending]:
        """A worker that the script has ended did not fail, whatever it raised."""
        endings = {one.rank: (self._has_failed(one) and one.ending) or one.ending_without_blame for one in workers}
        return {rank: ending for rank, ending in endings.items() if ending}

    def _failure_of(self, workers: list[Process]) -> Finding | None:
        endings = self._endings(workers)
        diagnosis = Diagnosis(self._record, endings)
        errors = first_errors(endings)
        if errors:
            return diagnosis.error(errors)
        for worker in workers:
            if self._has_failed(worker) and not worker.ending:
                answers = self._launch.ask([self._script.rank], ("exit status", worker.pid), 0.5)
                worker.exit_status = answers.get(self._script.rank)
                if worker.exit_status not in (None, 0, -signal.SIGTERM):  # otherwise it left, or was told to
                    return self._supervisor.crash([worker])
        lost_peers = first_errors(endings, lost_peer=True)
        return (self._skipped_call() or diagnosis.error(lost_peers)) if lost_peers else None

    def _skipped_call(self) -> Finding | None:
        """A worker that returns early exits, so those that wait for it get a lost connection in place of a hang."""
        ended = {rank: process.ending for rank, process in self._launch.ranks.items() if process.ending}
        statuses = Statuses.at_end(ended)
        returned = {rank: ending for rank, ending in ended.items() if not ending.failure}
        stuck = {
            rank: call
            for rank, call in deadlock.unpaired(statuses).items()
            if rank not in returned and set(statuses.missing(call)) & returned.keys()
        }
        if not stuck:
            return None
        statuses = Statuses(self._launch.statuses() | statuses)
        return Diagnosis(self._supervisor.record(), returned, statuses).deadlock(stuck)

    def warnings_and_record(self) -> tuple[list[Finding], Record]:
        """Of all the rounds. A warning that several rounds get is given once."""
        diagnosis = self._supervisor.last_diagnosis()
        self._add_to_record(diagnosis.record, list(diagnosis.record.lifetimes))
        self._record.watched = diagnosis.record.watched
        diagnosis.record = self._record
        scripts = {self._script.rank: self._script.ending} if self._script.ending else {}
        found = []
        for workers in self._earlier:
            found += Diagnosis(self._record, scripts | self._endings(workers)).warnings()
        found += self._supervisor.warnings(diagnosis)
        unique = {(finding.kind, *(site.location for site in finding.sites)): finding for finding in found}
        return list(unique.values()), self._record

    def _add_to_record(self, later: Record, ranks: list[int]) -> None:
        record = self._record
        for rank in later.lifetimes.keys() & ranks:
            start, end = later.lifetimes[rank]
            record.lifetimes[rank] = record.lifetimes.get(rank, [start])[0], end
            if later.watched:
                record.logs[rank] = _joined(record.logs.get(rank), later.logs[rank])
        record.logs = dict(sorted(record.logs.items()))


def _lost_a_peer(process: Process) -> bool:
    return bool(process.ending and process.ending.failure and process.ending.failure.lost_peer)


def _joined(earlier: Log | None, later: Log) -> Log:
    """Of two processes that had one rank in turn. The later one's rows keep their indices."""
    if earlier is None:
        return later
    numbers = {signature: number for number, signature in enumerate(earlier.signatures)}
    renumbered = [numbers.setdefault(signature, len(numbers)) for signature in later.signatures]
    rows = later.rows.copy()
    rows["signature"] = np.array(renumbered, dtype=int)[rows["signature"]]
    rows = np.concatenate([earlier.rows, rows])[-CAPACITY:]
    first_index = later.first_index + len(later.rows) - len(rows)
    calls_made = earlier.calls_made + later.calls_made
    return dataclasses.replace(
        later, signatures=list(numbers), rows=rows, first_index=first_index, calls_made=calls_made
    )
