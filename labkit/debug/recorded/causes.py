"""What went wrong in a job that nobody stopped, from what its ranks left behind.

A local run is stopped at the first fault. A recorded one goes on to a timeout, a lost connection or a signal. So those
endings are set aside, the ranks are put back in the calls that they were waiting in, and the diagnosis is that of a
local run. In order, the cause is:

    calls that disagree, or a rank's own error
    a deadlock
    a rank that crashed, vanished or got a signal, or one that the others waited for until they timed out
"""

import math
import re
import signal
from dataclasses import replace
from typing import Any, NamedTuple

from labkit.common.words import name_ranks
from labkit.watch import deadlock
from labkit.watch.deadlock import Statuses
from labkit.watch.diagnose import Diagnosis, first_errors
from labkit.watch.failures import Failure, crash_finding, place_in_dump
from labkit.watch.findings import Finding
from labkit.watch.record import GROUP_MAKING, Call, Record
from labkit.watch.status import Ending, Status

_LONG_WAIT = 5.0  # seconds
_TOGETHER = 0.02  # signals that came within so many seconds were sent together
_ANSWERED = 20  # after so many calls in a row that all their members made, no earlier one is looked at
_TIMED_OUT = re.compile(r"Timed out (waiting|after)|timeout caused pair closure|wait timeout|Socket Timeout")
_FATAL = {"Segmentation fault": signal.SIGSEGV, "Aborted": signal.SIGABRT, "Bus error": signal.SIGBUS}


class Evidence(NamedTuple):
    """What a rank left, beside its calls."""

    status: Status  # up to a second older than its calls; `main_is_blocked` only if it had also stood still
    notes: dict[str, Any]
    ending: Ending | None
    dump: str  # its stack when a signal came, from faulthandler
    signal: str
    signalled_at: float


def diagnose(record: Record, evidence: dict[int, Evidence], alive: set[int], ranks: int) -> tuple[list[Finding], str]:
    """The findings, and where the ranks are if the job goes on."""
    statuses = _statuses(record, evidence, ranks)
    endings = {rank: own.ending for rank, own in evidence.items() if own.ending}
    gave_up = {rank: own.failure for rank, own in endings.items() if own.failure and _gave_up(own.failure)}
    dead = {rank: own for rank, own in evidence.items() if not own.ending and rank not in alive}
    for rank, own in evidence.items():
        _put_back(own, record, statuses, cut_short=rank in gave_up or rank in dead)
    diagnosis = Diagnosis(
        record,
        {rank: ending for rank, ending in endings.items() if rank not in gave_up},
        statuses,
        {rank: (own.ending or own).notes for rank, own in evidence.items()},
        {rank: "left no record" for rank in range(ranks) if rank not in evidence},
    )
    errors = first_errors(diagnosis.endings)
    failures = [_mismatch(diagnosis), diagnosis.error(errors) if errors else None]
    found = list({finding.kind: finding for finding in failures if finding}.values())
    stuck = _stuck(diagnosis)
    if not found and stuck:
        found = [diagnosis.deadlock(stuck)]
    elif not found and (dead or gave_up):
        found = [_cut_short(diagnosis, dead, gave_up)]
    elif not found and len(endings) == len(evidence):
        found = list(filter(None, [diagnosis.unpaired(only_on_gpu=True)]))

    running = "the job is still running." if alive else ""
    if alive and not found:
        seconds = _longest_wait(diagnosis)
        if seconds >= _LONG_WAIT:
            summary = f"So far, {_who_waited(diagnosis)}, for up to {seconds:.0f} s."
            found = [diagnosis.whereabouts("waiting", summary, "It may only be slow. If not, start with its line.")]
        else:
            running = str(diagnosis.whereabouts("", running))
    return found + diagnosis.warnings(), running


def _gave_up(failure: Failure) -> bool:
    return failure.lost_peer or bool(_TIMED_OUT.search(failure.headline))


def _statuses(record: Record, evidence: dict[int, Evidence], ranks: int) -> Statuses:
    """With the counts brought up to date. A rank without a record is not blamed: it is taken to have kept up."""
    most: dict[str, int] = {}
    statuses = Statuses({rank: Status(rank, counts=most, all_paired=True) for rank in range(ranks)})
    for rank, own in evidence.items():
        statuses[rank] = own.status
        counts = own.status.counts
        for call in record.calls(rank):
            if own.ending or call.start < own.status.taken - 1:
                break
            if call.seq > counts.get(call.channel, 0):
                counts[call.channel] = call.seq
        most |= {channel: count for channel, count in counts.items() if count > most.get(channel, 0)}
    return statuses


def _put_back(evidence: Evidence, record: Record, statuses: Statuses, cut_short: bool) -> None:
    """Make the rank's status say which call it waited in last, as if it were still there."""
    status = evidence.status
    answered = 0
    for call in record.calls(status.rank):
        answered += 1
        if answered > _ANSWERED:
            break
        if call.seq and statuses.missing(call):
            status.latest.append(call)  # so the oldest comes last
            answered = 0
    last = next(record.calls(status.rank), None)
    if last and (last.start > status.taken or last.end > status.taken):  # it has gone on since its status
        status.waits = []
        status.stack = []
        status.main_is_blocked = False
        status.place = last.place

    failure = evidence.ending.failure if evidence.ending else None
    blocked = [call for call in status.latest if not math.isnan(call.blocked)]
    if cut_short and failure and not blocked:
        blocked = list(filter(None, [_refused(record, status)]))
    if cut_short and not blocked and last and not math.isnan(last.blocked) and (failure or math.isnan(last.end)):
        blocked = [last]
    if blocked and (cut_short or blocked[-1].signature.device != "cpu"):
        status.waits = [blocked[-1:]]
        status.place = blocked[-1].place
    if cut_short:
        status.main_is_blocked = bool(status.waits)
        status.has_free_thread = False
        if not status.waits:
            status.place = (failure.place if failure else place_in_dump(evidence.dump)) or status.place
    status.open = [call for wait in status.waits for call in wait]


def _refused(record: Record, status: Status) -> Call | None:
    """The rank's last call, if it never began: gloo refuses a message for a rank that has gone."""
    log = record.logs[status.rank]
    signature = log.signatures[log.rows["signature"][-1]] if len(log.rows) else None
    if not signature or signature.kind != "refused":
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
    rows = table[meeting == differing.iloc[0]]
    logs = {}
    stacks = {}
    for rank, index in zip(rows["rank"].tolist(), rows["index"].tolist()):
        log = record.logs[rank]
        logs[rank] = replace(log, first_index=index, rows=log.rows[index - log.first_index :][:1])
        if index == next(record.calls(rank)).index:  # or else its values are those of a later moment
            stacks[rank] = diagnosis.statuses[rank].stack
    # As it was at that moment: what the ranks did and raised afterwards is no cause of it.
    then = Diagnosis(Record(logs), {}, Statuses(), diagnosis.notes)
    return then.mismatch(next(then.record.calls(int(table["rank"][differing.index[0]])))).with_values(stacks)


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


def _awaited(statuses: Statuses) -> set[int]:
    waiting = _waiting(statuses)
    return set().union(*map(statuses.missing, waiting.values())) - waiting.keys()


def _longest_wait(diagnosis: Diagnosis) -> float:
    """In seconds. A call's start is taken from the rank's rows, whose times are on the common clock."""
    longest = 0.0
    for rank, call in _waiting(diagnosis.statuses).items():
        log = diagnosis.record.logs[rank]
        at = call.index - log.first_index
        if 0 <= at < len(log.rows):
            longest = max(longest, diagnosis.statuses[rank].taken - log.rows["start"][at])
    return longest


def _who_waited(diagnosis: Diagnosis) -> str:
    awaited = _awaited(diagnosis.statuses) or diagnosis.idle
    whom = f"for {name_ranks(awaited)}" if awaited else "in a call that all of its members have begun"
    return f"{name_ranks(_waiting(diagnosis.statuses))} waited {whom}"


def _cut_short(diagnosis: Diagnosis, dead: dict[int, Evidence], gave_up: dict[int, Failure]) -> Finding:
    """Ranks died or gave up, and it was no deadlock."""
    waiting = _waiting(diagnosis.statuses)
    awaited = _awaited(diagnosis.statuses)
    timed_out = any(not failure.lost_peer for failure in gave_up.values())
    for rank, own in dead.items():
        fatal = re.match(r"Fatal Python error: (.*)", own.dump)
        if fatal and fatal[1] in _FATAL and not (rank in waiting and awaited):  # NCCL aborts a rank that waits too long
            return crash_finding(rank, -_FATAL[fatal[1]], diagnosis.statuses[rank].place, "")

    # Once one rank has gone, torchrun sends the others SIGTERM, and later SIGKILL. So only the first is a cause.
    first = min((own.signalled_at for own in dead.values() if own.dump), default=math.inf)
    signalled = [rank for rank, own in dead.items() if own.dump and own.signalled_at < first + _TOGETHER]
    vanished = [rank for rank, own in dead.items() if not own.dump and own.status.taken < first + 2]
    at_work = diagnosis.statuses.keys() - diagnosis.endings.keys() - diagnosis.idle.keys()
    if vanished and len(vanished) < len(at_work) and not timed_out:
        summary = f"{name_ranks(awaited.intersection(vanished) or vanished).capitalize()} died without a word."
        hint = "That is a signal such as SIGKILL, which a lack of memory brings, os._exit, or a machine that went down."
        return diagnosis.whereabouts("crash", summary, hint)

    how = "The job timed out" if timed_out else "The job was stopped"
    is_signalled = signalled and not timed_out
    if is_signalled:
        verb = "was" if len(signalled) == 1 else "were"
        how = f"{name_ranks(signalled).capitalize()} {verb} stopped by {dead[signalled[0]].signal}"
    # Ranks wait for each other at every step, so beside a signal only a long wait tells anything.
    if waiting and (awaited or diagnosis.idle) and (not is_signalled or _longest_wait(diagnosis) >= _LONG_WAIT):
        summary = f"{how} while {_who_waited(diagnosis)}, which never came."
        hint = "Start with a rank that never came: its line is where it was instead."
        return diagnosis.whereabouts("timeout", summary, hint)
    if gave_up and not is_signalled:
        return diagnosis.error(gave_up)
    hint = "labkit cannot see who stopped it. The logs of torchrun and of the scheduler may say."
    return diagnosis.whereabouts("crash", f"{how}.", hint)
