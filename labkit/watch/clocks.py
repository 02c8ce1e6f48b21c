"""The three clocks of a row in the record, which let a replay tell a rank's own work from a crowded machine."""

import os
import threading
import time
import weakref

_SCHEDSTAT = "/proc/thread-self/schedstat"


class Clocks:
    """Those of the thread that makes this object. Outside Linux, the second and third stand still."""

    def __init__(self) -> None:
        self._schedstat = os.open(_SCHEDSTAT, os.O_RDONLY) if os.path.exists(_SCHEDSTAT) else None
        self._cpu = 0 if self._schedstat is None else time.pthread_getcpuclockid(threading.get_ident())
        if self._schedstat is not None:
            weakref.finalize(self, os.close, self._schedstat).atexit = False

    def read(self) -> tuple[float, float, float]:
        """The time, and the seconds that the thread has queued for a core and has run on one."""
        if self._schedstat is None:
            return time.monotonic(), 0.0, 0.0
        return time.monotonic(), int(os.pread(self._schedstat, 64, 0).split()[1]) / 1e9, time.clock_gettime(self._cpu)
