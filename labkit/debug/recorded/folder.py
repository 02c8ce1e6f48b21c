"""The folder that the ranks of a job on several machines keep their records in: how it is written, and read.

    rank-N.ring    every call, written before it is made, so that it outlives SIGKILL
    rank-N.state   a State in MessagePack, replaced every second
    rank-N.stack   where the rank was when a signal ended it

The ranks share nothing but the job's name, so what they disagree on is found afterwards, in `hindsight`.
"""

import contextlib
import faulthandler
import mmap
import os
import secrets
import signal
import struct
import threading
import time
import traceback
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import psutil

from labkit.common.words import counted, name_ranks
from labkit.debug.recorded.hindsight import Trace, look_back
from labkit.watch import deadlock, recorder
from labkit.watch.findings import Finding
from labkit.watch.record import Log, Record
from labkit.watch.ring import CAPACITY, Ring, read_log, ring_bytes
from labkit.watch.status import Ending, Status, take_notes, take_status

VERSION = 1
_BEAT = 1.0  # seconds between states
_LISTEN = 2.5  # a rank on another machine is dead if it writes no state for this long
_ROWS, _FEWEST_ROWS = 500_000, 256  # shared out among the ranks, so that a report on any number takes seconds
_LAUNCH = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "WORLD_SIZE")
_END_TOGETHER = ("all_reduce", "barrier", "all_gather", "all_gather_into_tensor")


@dataclass
class State:
    version: int
    rank: int
    ranks: int
    process: str  # as in its ring
    launch: list[str]  # torchrun's names for the job, which the next job may have too
    clock: float  # what to add to the rank's own times, which begin when its machine booted
    born: float
    status: Status
    replaces: str = ""  # the job whose files were here before
    job: str = ""  # agreed on in init_process_group
    calls_made: int = 0
    notes: dict[str, Any] = field(default_factory=dict)
    ending: Ending | None = None


class Folder(NamedTuple):
    record: Record
    findings: list[Finding]
    ranks: int
    running: str  # where the ranks are, if the job goes on


def capacity(ranks: int) -> int:
    return min(CAPACITY, max(_FEWEST_ROWS, _ROWS // ranks))


class Writer:
    """Watches this process, and keeps its files."""

    def __init__(self, folder: Path, rank: int, ranks: int, ignore: Collection[str] = ()) -> None:
        self._path, self._lock = folder.absolute() / f"rank-{rank}.state", threading.Lock()
        earlier = _read_state(self._path, any_version=True)
        self._file, self._stack = self._create(".ring"), self._create(".stack")
        self._file.write(bytes(ring_bytes(capacity(ranks))))  # a hole in it would be SIGBUS once the disk is full
        self._file.flush()
        self._ring = Ring(self._file.fileno(), capacity=capacity(ranks))
        recorder.start(rank, self._ring, ignore=ignore, on_store=self._name_job)
        faulthandler.enable(self._stack)
        for stop in (signal.SIGTERM, signal.SIGHUP):
            faulthandler.register(stop, self._stack, chain=True)

        now, skew = time.monotonic(), os.fstat(self._file.fileno()).st_mtime - time.time()
        clock = time.time() - now + (skew if abs(skew) > 2 else 0)  # the file server's is coarse, but common to all
        born = now - (time.time() - psutil.Process().create_time())
        launch, status = [os.environ.get(name, "") for name in _LAUNCH], Status(rank, taken=now, all_paired=True)
        self._state = State(VERSION, rank, ranks, self._ring.read().process, launch, clock, born, status)
        self._state.replaces = earlier.job if earlier else ""
        self._write()
        self._ended = threading.Event()
        threading.Thread(target=self._beat, name="labkit", daemon=True).start()

    def end(self, ending: Ending) -> None:
        self._ended.set()
        status = replace(ending.status or self._state.status, taken=ending.at, latest=[], open=[], waits=[])
        self._write(ending=replace(ending, status=None), status=status, notes={})

    def note_interrupt(self, error: BaseException) -> None:
        """In faulthandler's form. The stack itself has unwound by now."""
        frames = reversed(traceback.extract_tb(error.__traceback__))
        lines = "".join(f'  File "{frame.filename}", line {frame.lineno} in {frame.name}\n' for frame in frames)
        os.write(self._stack.fileno(), f"Stack (most recent call first):\n{lines}".encode("ascii", "backslashreplace"))

    def _create(self, suffix: str) -> Any:
        self._path.with_suffix(suffix).unlink(missing_ok=True)  # an earlier job may still have it mapped
        return self._path.with_suffix(suffix).open("x+b")

    def _name_job(self, store: Any) -> None:
        if not self._state.job:
            key = "/".join(["labkit", *self._state.launch])
            self._write(job=store.compare_set(key, "", secrets.token_hex(8)).decode())

    def _beat(self) -> None:
        samples: list[Status] = []
        while not self._ended.wait(_BEAT):
            with contextlib.suppress(Exception):  # the rank's other threads are changing what is being read
                samples = [*samples[-1:], status := take_status(self._state.rank)]
                is_still = deadlock.is_idle(samples) and all(
                    sample.main_is_blocked and sample.events == status.events for sample in samples
                )
                # The ring has the calls, and each names all of its group's members. Keep the oldest on each channel.
                waits = [list({call.channel: call for call in reversed(wait)}.values()) for wait in status.waits]
                status = replace(status, latest=[], open=[], waits=waits, main_is_blocked=is_still)
                self._write(status=status, notes=take_notes())

    def _write(self, **changes: Any) -> None:
        with self._lock, contextlib.suppress(OSError):  # a full disk must not end the job
            if self._state.ending or not os.fstat(self._file.fileno()).st_nlink:  # a later job has the folder
                return
            self._state = replace(self._state, calls_made=self._ring.calls_made(), **changes)
            os.fsync(self._file.fileno())  # or another machine would not see the ring
            with self._create(".new") as file:
                file.write(msgspec.msgpack.encode(self._state))
            self._path.with_suffix(".new").replace(self._path)


def read_folder(path: Path) -> Folder:
    """The latest job in the folder, whether it has ended or not."""
    if not path.is_dir():
        raise FileNotFoundError(f"There is no folder {path}. Give the one that followed `labkit record --to`.")
    found = [state for file in path.glob("rank-*.state") if (state := _read_state(file))]
    if not found:
        raise ValueError(f"{path} holds no record that can be read. Make one with `labkit record --to {path}`.")
    states, deadline = _latest_job(found), time.monotonic() + _LISTEN
    ranks = max(state.ranks for state in states.values())
    record = Record({rank: _read_log(path / f"rank-{rank}.ring", state) for rank, state in states.items()})
    cut = [rank for rank, log in record.logs.items() if _is_cut(log, states[rank])]
    offsets = _offsets(record.logs, states)
    for rank, state in states.items():
        rows = record.logs[rank].rows
        for column in ("start", "blocked", "end"):
            rows[column] += offsets[rank]
        end = np.nanmax([state.status.taken + offsets[rank], *rows["start"][-1:], *rows["end"][-1:]])
        record.lifetimes[rank] = state.born + offsets[rank], float(end)
    _ = record.table  # slow work, done while there is waiting to do anyway
    alive, traces = _alive(path, states, deadline), {}
    for rank, state in states.items():
        status = replace(state.status, taken=state.status.taken + offsets[rank])
        ending = state.ending and replace(state.ending, at=state.ending.at + offsets[rank])
        stack = path / f"rank-{rank}.stack"
        dump = stack.read_text(errors="replace") if stack.exists() else ""
        traces[rank] = Trace(status, state.notes, ending, rank in alive, dump)
    findings, running = look_back(record, traces, ranks)
    stale = [state.rank for state in found if state.rank not in states and state.rank < ranks]
    absent = [rank for rank in range(ranks) if rank not in states]
    if absent or cut:
        findings.append(_incomplete(ranks, absent, stale, cut))
    return Folder(record, findings, ranks, running)


def _read_state(file: Path, any_version: bool = False) -> State | None:
    try:
        data = msgspec.msgpack.decode(file.read_bytes(), type=dict)
        if data.get("version", VERSION) != VERSION and not any_version:
            raise ValueError(f"{file} has format {data['version']}, and this labkit reads {VERSION}. Upgrade it.")
        return msgspec.convert(data, State)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _latest_job(states: list[State]) -> dict[int, State]:
    """A rank that has not reached init_process_group belongs to a job if it was still alive when that began."""

    def born(state: State) -> float:
        return state.born + state.clock

    def lived_at(moment: float, state: State) -> bool:
        return state.status.taken + state.clock + _BEAT >= moment

    replaced = {state.replaces for state in states if state.replaces not in ("", state.job)}  # this needs no clock
    states = sorted([state for state in states if state.job not in replaced] or states, key=born, reverse=True)
    states = [state for state in states if state.launch == states[0].launch]
    job = next((state.job for state in states if state.job and lived_at(born(states[0]), state)), None)
    began = min((born(state) for state in states if state.job == job), default=born(states[0]))
    ours = [state for state in states if state.job == job or (not state.job and lived_at(began, state))]
    return {state.rank: state for state in sorted(ours, key=lambda state: state.rank)}


def _alive(path: Path, states: dict[int, State], deadline: float) -> set[int]:
    """Those that were running when their states were read. No clock can tell, so look whether they still write."""

    def has_written(state: State) -> bool:
        later = _read_state(path / f"rank-{state.rank}.state")
        return later is not None and later.process == state.process and later.status.taken != state.status.taken

    silent = running = {rank for rank, state in states.items() if not state.ending}
    while True:
        is_last = time.monotonic() >= deadline
        silent = {rank for rank in silent if not (_runs_here(states[rank]) or has_written(states[rank]))}
        if is_last or not silent:
            return running - silent
        time.sleep(_BEAT / 4)


def _runs_here(state: State) -> bool:
    """Even if it is paused, or holds the GIL, and so writes nothing."""
    pid, _, host = state.process.partition("@")
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(int(pid))
        is_same = abs(time.time() - process.create_time() - (time.monotonic() - state.born)) < 2
        return host == os.uname().nodename and is_same and process.status() != psutil.STATUS_ZOMBIE
    return False


def _read_log(file: Path, state: State) -> Log:
    with contextlib.suppress(FileNotFoundError, ValueError, struct.error), file.open("rb") as opened:
        with mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as memory:
            if (log := read_log(memory, capacity(state.ranks))).process == state.process:
                return log
    return Log(state.process, state.rank, calls_made=state.calls_made)


def _is_cut(log: Log, state: State) -> bool:
    return len(log.rows) < min(state.calls_made, capacity(state.ranks))


def _offsets(logs: dict[int, Log], states: dict[int, State]) -> dict[int, float]:
    """Clocks differ, but some of gloo's calls end at one moment on all their ranks. A GPU's seem to end at once."""
    on_cpu = all(signature.device == "cpu" for log in logs.values() for signature in log.signatures)
    channels: dict[str, int] = {}

    def ends(rank: int) -> tuple[np.ndarray, np.ndarray]:
        numbers = [
            channels.setdefault(own.group.key + own.op, len(channels) + 1)
            if own.device == "cpu" and (own.op in _END_TOGETHER or (on_cpu and own.op == "init_process_group"))
            else 0
            for own in logs[rank].signatures
        ]
        rows = logs[rank].rows
        channel = np.array(numbers, dtype=np.int64)[rows["signature"]]
        known = (channel > 0) & (rows["seq"] > 0) & ~np.isnan(rows["end"])
        return (channel << 40 | rows["seq"])[known], rows["end"][known] + states[rank].clock

    offsets, (calls, times) = {}, ends(max(logs, key=lambda rank: len(logs[rank].rows)))
    for rank, state in states.items():
        own_calls, own_times = ends(rank)
        _, theirs, ours = np.intersect1d(calls, own_calls, return_indices=True)
        offsets[rank] = state.clock + (float(np.median(times[theirs] - own_times[ours])) if len(ours) else 0.0)
    return offsets


def _incomplete(ranks: int, absent: list[int], stale: list[int], cut: list[int]) -> Finding:
    others = dict.fromkeys(absent, "left no record that can be read") | dict.fromkeys(cut, "left a cut-off record")
    others |= dict.fromkeys(stale, "left none; an earlier job's was left out")
    summary = f"The record of {name_ranks(others)}, out of {counted(ranks, 'rank')}, is missing or cut off."
    hint = (
        "Calls that are not in the record were not checked. If the machines do not share the folder, copy their files "
        "into one. Otherwise look at whether that machine started, and at its disk."
    )
    return Finding("incomplete", summary, [], hint, _others=others)
