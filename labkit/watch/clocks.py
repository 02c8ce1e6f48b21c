"""The three clocks of a row in the record, which let a replay tell a rank's own work from a crowded machine."""

import os
import threading
import time
import weakref

_SCHEDSTAT = "/proc/thread-self/schedstat"
_FRESH = 0.0005  # seconds for which a reading of the two slow clocks stands


class Clocks:
    """Those of the thread that makes this object. Outside Linux, the second and third stand still."""

    def __init__(self) -> None:
        self._schedstat = os.open(_SCHEDSTAT, os.O_RDONLY) if os.path.exists(_SCHEDSTAT) else None
        self._cpu = 0 if self._schedstat is None else time.pthread_getcpuclockid(threading.get_ident())
        self._read_at = self._queued = self._ran = self._off_core = 0.0
        if self._schedstat is not None:
            weakref.finalize(self, os.close, self._schedstat).atexit = False

    def read(self) -> tuple[float, float, float]:
        """The time, and the seconds that the thread has queued for a core and has run on one."""
        now = time.monotonic()
        if now - self._read_at > _FRESH and self._schedstat is not None:
            self._read_at = now
            self._ran = time.clock_gettime(self._cpu)
            if now - self._ran > self._off_core + _FRESH:  # a thread that has kept running has not queued
                self._off_core = now - self._ran
                self._queued = int(os.pread(self._schedstat, 64, 0).split()[1]) / 1e9
        return now, self._queued, self._ran
