"""In a rank: watch this process, and keep its files up to date from a thread."""

import contextlib
import faulthandler
import os
import secrets
import signal
import threading
import time
import traceback
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import psutil

from labkit.common.files import write_atomically
from labkit.debug.recorded import files
from labkit.watch import deadlock, recorder
from labkit.watch.ring import Ring, ring_bytes
from labkit.watch.status import Ending, Status, take_notes, take_status

_LATEST_KEPT = 3  # of a rank's earlier attempts, beside the latest one that was not a restart
_LAUNCH = "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "WORLD_SIZE"


class Writer:
    """If the files cannot be made, it raises OSError, leaves none of them, and watches nothing."""

    def __init__(self, folder: Path, rank: int, ranks: int, ignore: Collection[str]) -> None:
        launch = files.Launch(*(os.environ.get(name, "0") for name in _LAUNCH))
        folder.mkdir(parents=True, exist_ok=True)
        _remove_old_attempts(folder, rank)
        self._path = folder.absolute() / f"rank-{rank}.{time.time_ns()}-{launch.restarts}.state"
        try:
            self._file, self._stack, *dumps = map(self._create, ("ring", "stack", *files.SIGNALS))
            self._file.write(bytes(ring_bytes(files.capacity(ranks))))  # a hole would be SIGBUS once the disk is full
            self._file.flush()
        except OSError:
            _remove(self._path)
            raise
        self._ring = Ring(self._file.fileno(), capacity=files.capacity(ranks))
        recorder.start(rank, self._ring, ignore=ignore, on_store=self._name_job)
        faulthandler.enable(self._stack)
        for name, dump in zip(files.SIGNALS, dumps):
            if signal.getsignal(signal.Signals[name]) != signal.SIG_IGN:
                faulthandler.register(signal.Signals[name], dump, chain=True)

        now = time.monotonic()
        skew = os.fstat(self._file.fileno()).st_mtime - time.time()
        clock = time.time() - now + (skew if abs(skew) > 2 else 0)  # the file server's is coarse, but common to all
        born = now - (time.time() - psutil.Process().create_time())
        status = Status(rank, taken=now, all_paired=True)
        self._state = files.State(files.VERSION, rank, ranks, self._ring.read().process, launch, clock, born, status)
        self._lock = threading.Lock()
        self._write()
        threading.Thread(target=self._keep_writing, name="labkit", daemon=True).start()

    def end(self, ending: Ending) -> None:
        status = replace(ending.status or self._state.status, taken=ending.at, latest=[], open=[], waits=[])
        self._write(ending=replace(ending, status=None), status=status, notes={})

    def note_interrupt(self, error: BaseException) -> None:
        """Write where the error was raised, in faulthandler's form. The stack itself has unwound by now."""
        frames = reversed(traceback.extract_tb(error.__traceback__))
        lines = "".join(f'  File "{frame.filename}", line {frame.lineno} in {frame.name}\n' for frame in frames)
        dump = f"Stack (most recent call first):\n{lines}".encode("ascii", "backslashreplace")
        with contextlib.suppress(OSError):
            os.write(self._stack.fileno(), dump)

    def _create(self, suffix: str) -> Any:
        return self._path.with_suffix(f".{suffix}").open("x+b")

    def _name_job(self, store: Any) -> None:
        if not self._state.job:
            key = "/".join(["labkit", *self._state.launch])
            self._write(job=store.compare_set(key, "", secrets.token_hex(8)).decode())

    def _keep_writing(self) -> None:
        samples: list[Status] = []
        time.sleep(files.BEAT)
        while not self._state.ending:
            with contextlib.suppress(Exception):  # the rank's other threads are changing what is being read
                status = take_status(self._state.rank)
                samples = [*samples[-1:], status]
                is_still = deadlock.is_idle(samples) and all(
                    sample.main_is_blocked and sample.events == status.events for sample in samples
                )
                # The ring has the calls, and each names all of its group's members. Keep the oldest on each channel.
                waits = [list({call.channel: call for call in reversed(wait)}.values()) for wait in status.waits]
                status = replace(status, latest=[], open=[], waits=waits, main_is_blocked=is_still)
                self._write(status=status, notes=take_notes())
            time.sleep(files.BEAT)

    def _write(self, **changes: Any) -> None:
        """A full disk must not end the job, nor make a rank that can no longer write look dead."""
        with self._lock, contextlib.suppress(OSError):
            if self._state.ending or not os.fstat(self._file.fileno()).st_nlink:  # later attempts have removed it
                return
            self._state = replace(self._state, calls_made=self._ring.calls_made(), **changes)
            stale = self._path.with_suffix(".stale")
            try:
                os.fsync(self._file.fileno())  # or another machine would not see the ring
                with write_atomically(self._path, durable=False) as file:
                    file.write(msgspec.msgpack.encode(self._state))
                stale.unlink(missing_ok=True)
            except OSError:
                stale.touch()  # an empty file needs no room


def _remove_old_attempts(folder: Path, rank: int) -> None:
    """A job that torchrun restarts again and again keeps its first attempt, whose failure began it all."""
    rings = sorted(folder.glob(f"rank-{rank}.*.ring"))
    first = [ring for ring in rings if ring.stem.endswith("-0")][-1:]
    for ring in [ring for ring in rings if ring not in first][:-_LATEST_KEPT]:
        _remove(ring)


def _remove(file: Path) -> None:
    """Remove all the files of the process that this one belongs to."""
    for own in file.parent.glob(f"{file.stem}.*"):
        own.unlink(missing_ok=True)
