"""Read the folder of a recorded job, whether the job has ended or not.

    each process's state --> attempts --> one attempt's rings, on one clock --> causes --> Folder

An attempt is one start of a job's ranks. A restart by torchrun is a new attempt, and so is a new job.
"""

import contextlib
import mmap
import os
import struct
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from labkit.common.words import counted, name_ranks
from labkit.debug.recorded.causes import Evidence, diagnose
from labkit.debug.recorded.files import BEAT, SIGNALS, State, capacity, read_state
from labkit.watch.findings import FAILURES, Finding
from labkit.watch.record import Log, Record
from labkit.watch.ring import read_log

_LISTEN = 2.5  # a rank on another machine is dead if it writes no state for this many seconds
_END_TOGETHER = "all_reduce", "barrier", "all_gather", "all_gather_into_tensor"


class Process(NamedTuple):
    file: Path  # of its state
    state: State


Attempt = dict[int, Process]  # by rank


class Folder(NamedTuple):
    record: Record
    findings: list[Finding]
    ranks: int
    running: str  # where the ranks are, if the job goes on
    others: list[str]  # a line on each of the other attempts


def read_folder(path: Path, number: int | None = None) -> Folder:
    """The attempt with this number, or the latest. Its findings end with the failures that made torchrun restart."""
    if not path.is_dir():
        raise FileNotFoundError(f"There is no folder {path}. Give the one that followed `labkit record --to`.")
    attempts = dict(enumerate(_sort_into_attempts(path), 1))
    if not attempts:
        raise ValueError(f"{path} holds no record that can be read. Make one with `labkit record --to {path}`.")
    number = len(attempts) if number is None else number
    if number not in attempts:
        raise ValueError(f"There is no attempt {number}: {path} holds {counted(len(attempts), 'attempt')}, from 1 on.")
    deadline = time.monotonic() + _LISTEN
    shown = _read_attempt(attempts[number], deadline)
    successor = attempts.pop(number)
    for other, attempt in reversed(attempts.items()):
        folder = _read_attempt(attempt, deadline)
        failure = next((finding for finding in folder.findings if finding.kind in FAILURES), None)
        outcome = f"{failure.kind}: {failure.summary}" if failure else "it had no failure."
        began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(folder.record.origin))
        shown.others.insert(0, f"attempt {other} began at {began}; {outcome}")
        if other < number and _is_restart(successor, attempt):
            successor = attempt
            if failure:
                summary = f"torchrun restarted the job after attempt {other}, which ended with this {outcome}"
                shown.findings.append(replace(failure, kind="restart", summary=summary))
    return shown


def _sort_into_attempts(path: Path) -> list[Attempt]:
    """Oldest first."""
    states = {file: read_state(file) for file in path.glob("rank-*.state")}
    processes = [Process(file, state) for file, state in states.items() if state]
    attempts: list[Attempt] = []
    for process in sorted(processes, key=lambda process: process.state.born + process.state.clock):
        own = next((attempt for attempt in reversed(attempts) if _belongs(process.state, attempt)), {})
        if not own:
            attempts.append(own)
        own[process.state.rank] = process
    return [dict(sorted(attempt.items())) for attempt in attempts]


def _belongs(state: State, attempt: Attempt) -> bool:
    """Ranks that could agree on a name are known by it. Others belong to the ranks that lived when they began."""
    if state.rank in attempt:
        return False
    lived_together = False
    for _, other in attempt.values():
        if state.job and other.job and state.launch == other.launch:
            return state.job == other.job
        if (other.launch.run, other.ranks) == (state.launch.run, state.ranks):
            lived_together |= other.status.taken + other.clock + BEAT >= state.born + state.clock
    return lived_together


def _is_restart(later: Attempt, earlier: Attempt) -> bool:
    runs = {state.launch.run for _, state in earlier.values()}
    return any(state.launch.run in runs and state.launch.restarts.strip("0") for _, state in later.values())


def _read_attempt(attempt: Attempt, deadline: float) -> Folder:
    ranks = max(state.ranks for _, state in attempt.values())
    record = Record({rank: _read_log(*process) for rank, process in attempt.items()})
    offsets = _offsets(record.logs, attempt)
    gaps = {rank: "left no record that can be read" for rank in range(ranks) if rank not in attempt}
    evidence = {}
    for rank, (file, state) in attempt.items():
        rows = record.logs[rank].rows
        for column in ("start", "blocked", "end"):
            rows[column] += offsets[rank]
        status = replace(state.status, taken=state.status.taken + offsets[rank])
        end = np.nanmax([status.taken, *rows["start"][-1:], *rows["end"][-1:]])
        record.lifetimes[rank] = state.born + offsets[rank], float(end)
        if len(rows) < min(state.calls_made, capacity(ranks)):
            gaps[rank] = "left a cut-off record"
        if file.with_suffix(".stale").exists():
            gaps[rank] = "could no longer write to the folder"
        else:
            ending = state.ending and replace(state.ending, at=state.ending.at + offsets[rank])
            evidence[rank] = Evidence(status, state.notes, ending, *_read_dump(file))
    _ = record.table  # slow work, done while there is waiting to do anyway
    findings, running = diagnose(record, evidence, _alive(attempt, deadline), ranks)
    if gaps:
        summary = f"The record of {name_ranks(gaps)}, out of {counted(ranks, 'rank')}, is missing or cut off."
        hint = (
            "What is not in the record was not checked. If the machines do not share the folder, copy their files "
            "into one. Otherwise look at whether that machine started, and at its disk."
        )
        findings.append(Finding("incomplete", summary, [], hint, _others=gaps))
    return Folder(record, findings, ranks, running, [])


def _read_log(file: Path, state: State) -> Log:
    with contextlib.suppress(FileNotFoundError, ValueError, struct.error), file.with_suffix(".ring").open("rb") as ring:
        with mmap.mmap(ring.fileno(), 0, access=mmap.ACCESS_READ) as memory:
            log = read_log(memory, capacity(state.ranks))
            if log.process == state.process:
                return log
    return Log(state.process, state.rank, calls_made=state.calls_made)


def _read_dump(file: Path) -> tuple[str, str, float]:
    """The stack that a signal left behind, that signal's name, and when it came."""
    for suffix in ("stack", *SIGNALS):
        dump = file.with_suffix(f".{suffix}")
        if dump.exists() and dump.stat().st_size:
            return dump.read_text(errors="replace"), suffix.replace("stack", "a signal"), dump.stat().st_mtime
    return "", "", 0.0


def _alive(attempt: Attempt, deadline: float) -> set[int]:
    """Those that were running when their states were read. No clock can tell, so look whether they still write."""

    def lives(file: Path, state: State) -> bool:
        return _runs_here(state) or (read_state(file) or state).status.taken != state.status.taken

    silent = running = {rank for rank, process in attempt.items() if not process.state.ending}
    while True:
        is_last = time.monotonic() >= deadline
        silent = {rank for rank in silent if not lives(*attempt[rank])}
        if is_last or not silent:
            return running - silent
        time.sleep(BEAT / 4)


def _runs_here(state: State) -> bool:
    """This holds even if it is paused, or holds the GIL, and so writes nothing."""
    pid, _, host = state.process.partition("@")
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(int(pid))
        is_same = abs(time.time() - process.create_time() - (time.monotonic() - state.born)) < 2
        return host == os.uname().nodename and is_same and process.status() != psutil.STATUS_ZOMBIE
    return False


def _offsets(logs: dict[int, Log], attempt: Attempt) -> dict[int, float]:
    """What to add to each rank's times. Some of gloo's calls end at one moment on all ranks, which aligns the clocks.

    A GPU's calls seem to end at once, so they are of no use.
    """
    on_cpu = all(signature.device == "cpu" for log in logs.values() for signature in log.signatures)
    channels: dict[str, int] = {}

    def ends(rank: int) -> tuple[np.ndarray, np.ndarray]:
        """A number for each such call that is the same on every rank, and when the call ended."""
        numbers = np.zeros(len(logs[rank].signatures), dtype=np.int64)
        for at, own in enumerate(logs[rank].signatures):
            if own.device == "cpu" and (own.op in _END_TOGETHER or (on_cpu and own.op == "init_process_group")):
                numbers[at] = channels.setdefault(own.group.key + own.op, len(channels) + 1)
        rows = logs[rank].rows
        channel = numbers[rows["signature"]]
        known = (channel > 0) & (rows["seq"] > 0) & ~np.isnan(rows["end"])
        return (channel << 40 | rows["seq"])[known], rows["end"][known] + attempt[rank].state.clock

    calls, times = ends(max(logs, key=lambda rank: len(logs[rank].rows)))
    offsets = {}
    for rank, (_, state) in attempt.items():
        own_calls, own_times = ends(rank)
        _, theirs, ours = np.intersect1d(calls, own_calls, return_indices=True)
        offsets[rank] = state.clock + (float(np.median(times[theirs] - own_times[ours])) if len(ours) else 0.0)
    return offsets
