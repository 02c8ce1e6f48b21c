"""What went wrong in a job that nobody stopped, from what its ranks left behind.

A local run is stopped at the first fault. A recorded one goes on to a timeout, a lost connection or a signal, so those
endings are set aside, and the ranks are put back in the calls that they were waiting in.
"""

import math
import re
import signal
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from labkit.common.words import name_ranks
from labkit.watch import deadlock
from labkit.watch.deadlock import Statuses
from labkit.watch.diagnose import Diagnosis, first_errors
from labkit.watch.failures import crash_finding, place_in_dump
from labkit.watch.findings import Finding
from labkit.watch.record import GROUP_MAKING, Call, Record
from labkit.watch.status import Ending, Status

_LONG_WAIT = 5.0  # seconds
_ANSWERED = 20  # so many calls in a row, and no earlier one is looked at
_TIMED_OUT = re.compile(r"Timed out (waiting|after)|timeout caused pair closure|wait timeout|Socket Timeout")
_FATAL = {"Segmentation fault": signal.SIGSEGV, "Aborted": signal.SIGABRT, "Bus error": signal.SIGBUS}
_START_THERE = "Start with a rank that never came: its line is where it was instead."


@dataclass
class Trace:
    """What a rank left, beside its calls."""

    status: Status  # up to a second older than its calls; `main_is_blocked` only if it had also stood still
    notes: dict[str, Any]
    ending: Ending | None
    is_alive: bool
    dump: str  # from faulthandler


def look_back(record: Record, traces: dict[int, Trace], ranks: int) -> tuple[list[Finding], str]:
    """The findings, and where the ranks are if the job goes on."""
    statuses = _statuses(record, traces, ranks)
    endings = {rank: trace.ending for rank, trace in traces.items() if trace.ending}
    gave_up = {rank: ending.failure for rank, ending in endings.items() if ending.failure and _gave_up(ending)}
    dead = [rank for rank, trace in traces.items() if not trace.ending and not trace.is_alive]
    for rank, trace in traces.items():
        _put_back(statuses[rank], trace, record, statuses, cut_short=rank in gave_up or rank in dead)
    diagnosis = Diagnosis(
        record,
        {rank: ending for rank, ending in endings.items() if rank not in gave_up},
        statuses,
        {rank: trace.ending.notes if trace.ending else trace.notes for rank, trace in traces.items()},
        {rank: "left no record" for rank in range(ranks) if rank not in traces},
    )
    errors = first_errors(diagnosis.endings)
    failures = [_mismatch(diagnosis), diagnosis.error(errors) if errors else None]
    found = list({finding.kind: finding for finding in failures if finding}.values())
    if not found and (stuck := _stuck(diagnosis)):
        found = [diagnosis.deadlock(stuck)]
    elif not found and (dead or gave_up):
        found = [_cut_short(diagnosis, traces, dead, gave_up)]
    elif not found and len(endings) == len(traces):
        found = list(filter(None, [diagnosis.unpaired(only_on_gpu=True)]))

    running = ""
    if alive := [rank for rank, trace in traces.items() if trace.is_alive and not trace.ending]:
        running, waiting = "the job is still running.", _waiting(statuses)
        seconds = max(
            (statuses[rank].taken - _began(record, waiting[rank]) for rank in alive if rank in waiting), default=0
        )
        if not found and seconds >= _LONG_WAIT:
            summary = f"For {seconds:.0f} s, {_who_waits(waiting, diagnosis, 'has waited', 'have waited')}."
            found = [diagnosis.whereabouts("waiting", summary, "It may only be slow. If not, start with its line.")]
        elif not found:
            running = str(diagnosis.whereabouts("", running))
    return found + diagnosis.warnings(), running


def _gave_up(ending: Ending) -> bool:
    return bool(ending.failure and (ending.failure.lost_peer or _TIMED_OUT.search(ending.failure.headline)))


def _statuses(record: Record, traces: dict[int, Trace], ranks: int) -> Statuses:
    """With the counts brought up to date. A rank without a record is not blamed: it is taken to have kept up."""
    most: dict[str, int] = {}
    for rank, trace in traces.items():
        counts, since = trace.status.counts, trace.status.taken - 1
        for call in () if trace.ending else takewhile(lambda call: call.start > since, record.calls(rank)):  # noqa: B023
            if call.seq > counts.get(call.channel, 0):
                counts[call.channel] = call.seq
        most |= {channel: count for channel, count in counts.items() if count > most.get(channel, 0)}
    return Statuses(
        {
            rank: traces[rank].status if rank in traces else Status(rank, counts=most, all_paired=True)
            for rank in range(ranks)
        }
    )


def _put_back(status: Status, trace: Trace, record: Record, statuses: Statuses, cut_short: bool) -> None:
    answered = 0
    for call in record.calls(status.rank):
        if (answered := answered + 1) > _ANSWERED:
            break
        if call.seq and statuses.missing(call):
            status.latest.append(call)  # so the oldest comes last
            answered = 0
    last = next(record.calls(status.rank), None)
    if last and (last.start > status.taken or last.end > status.taken):  # it has gone on since its status
        status.waits, status.main_is_blocked, status.place = [], False, last.place
    blocked = [call for call in status.latest if not math.isnan(call.blocked)]
    if cut_short and trace.ending and (refused := _refused(record, status)):
        blocked = blocked or [refused]
    if not blocked and cut_short and last and not math.isnan(last.blocked) and (math.isnan(last.end) or trace.ending):
        blocked = [last]
    if blocked and (cut_short or blocked[-1].signature.device != "cpu"):
        status.waits, status.place = [blocked[-1:]], blocked[-1].place
    if cut_short:
        status.main_is_blocked, status.has_free_thread = bool(status.waits), False
        if not status.waits:
            failure = trace.ending and trace.ending.failure
            status.place = (failure.place if failure else place_in_dump(trace.dump)) or status.place
    status.open = [call for wait in status.waits for call in wait]


def _refused(record: Record, status: Status) -> Call | None:
    """The rank's last call, if it never began: gloo refuses a message for a rank that has gone."""
    log = record.logs[status.rank]
    if not len(log.rows) or (signature := log.signatures[log.rows["signature"][-1]]).kind != "refused":
        return None
    call = Call(status.rank, signature._replace(kind="call"), *log.rows[-1].tolist()[1:])
    return replace(call, seq=status.counts.get(call.channel, 0) + 1, index=log.first_index + len(log.rows) - 1)


def _mismatch(diagnosis: Diagnosis) -> Finding | None:
    """The first call whose members' terms differ."""
    record = diagnosis.record
    table = record.table[record.table["terms"] != 0]
    making = table[table["op"].isin(GROUP_MAKING)]  # which of them meet cannot depend on the members, who may differ
    names = making["group_key"].map(lambda key: key.rpartition("/")[0])
    meeting = table["meeting"].copy()
    meeting[making.index] = -2 - making.groupby([names, "seq"]).ngroup()
    differing = meeting[table["terms"] != table.groupby(meeting)["terms"].transform("first")]
    if differing.empty:
        return None
    rows, logs = table[meeting == differing.iloc[0]], {}
    for rank, index in zip(rows["rank"].tolist(), rows["index"].tolist()):
        log = record.logs[rank]
        logs[rank] = replace(log, first_index=index, rows=log.rows[index - log.first_index :][:1])
    # As it was at that moment: what the ranks did and raised afterwards is no cause of it.
    then = Diagnosis(Record(logs), {}, Statuses(), diagnosis.notes)
    return then.mismatch(next(then.record.calls(int(table["rank"][differing.index[0]]))))


def _stuck(diagnosis: Diagnosis) -> dict[int, Call]:
    """Each rank has judged for itself whether it stands still, so its one status serves for a whole history."""
    history = [
        Statuses(
            {rank: replace(own, taken=at, cpu=0, runnable=frozenset()) for rank, own in diagnosis.statuses.items()}
        )
        for at in (0, deadlock.STILL_SECONDS, 2 * deadlock.STILL_SECONDS)
    ]
    return deadlock.find_stuck(history, diagnosis.endings)


def _waiting(statuses: Statuses) -> dict[int, Call]:
    return {rank: status.waits[0][0] for rank, status in statuses.items() if status.waits}


def _began(record: Record, call: Call) -> float:
    """From the rank's rows, whose times are on the common clock."""
    log = record.logs[call.rank]
    at = call.index - log.first_index
    return float(log.rows["start"][at]) if 0 <= at < len(log.rows) else math.inf


def _awaited(waiting: dict[int, Call], statuses: Statuses) -> set[int]:
    return set().union(*map(statuses.missing, waiting.values())) - waiting.keys()


def _who_waits(waiting: dict[int, Call], diagnosis: Diagnosis, one: str, several: str) -> str:
    awaited = _awaited(waiting, diagnosis.statuses) or diagnosis.idle
    whom = f"for {name_ranks(awaited)}" if awaited else "in a call that all of its members have begun"
    return f"{name_ranks(waiting)} {one if len(waiting) == 1 else several} {whom}"


def _cut_short(diagnosis: Diagnosis, traces: dict[int, Trace], dead: list[int], gave_up: dict[int, Any]) -> Finding:
    """Ranks died or gave up, and it was no deadlock. Only those that were told to stop left a dump without a cause."""
    statuses, waiting = diagnosis.statuses, _waiting(diagnosis.statuses)
    awaited = _awaited(waiting, statuses)
    timed_out = any(not failure.lost_peer for failure in gave_up.values())
    for rank in dead:
        fatal = re.match(r"Fatal Python error: (.*)", traces[rank].dump)
        if fatal and fatal[1] in _FATAL and not (rank in waiting and awaited):  # NCCL aborts a rank that waits too long
            return crash_finding(rank, -_FATAL[fatal[1]], statuses[rank].place, "")
    vanished = [rank for rank in dead if not traces[rank].dump]
    if vanished and len(vanished) < len(traces) - len(diagnosis.endings) and not timed_out:
        first = [rank for rank in vanished if rank in awaited] or vanished
        hint = "That is SIGKILL (most often for lack of memory), os._exit, or a machine that went down."
        summary = f"{name_ranks(first).capitalize()} died without a word."
        return diagnosis.whereabouts("crash", summary, hint)
    if waiting and (awaited or diagnosis.idle):
        who = _who_waits(waiting, diagnosis, "waited", "waited")
        summary = f"The job {'timed out' if timed_out else 'was stopped'} while {who}, which never came."
        return diagnosis.whereabouts("timeout", summary, _START_THERE)
    if gave_up:
        return diagnosis.error(gave_up)
    return diagnosis.whereabouts("crash", f"The job was stopped, with {name_ranks(dead)} still running.")
