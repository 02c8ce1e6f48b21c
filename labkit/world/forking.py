"""The server that imports torch once, does nothing else, and forks itself for each rank."""

import contextlib
import ctypes
import gc
import os
import sys
import traceback

import psutil

from labkit.world import exiting, rank
from labkit.world.server import Server, remove_openmp_marker

_MADV_COLLAPSE = 25  # Linux before 6.1 refuses it, which does no harm


class ForkingServer(Server):
    _has_served = False
    _has_small_pages = sys.platform == "linux"

    def start_rank(self, scratch: str, environ: dict[str, str] | None) -> int:
        if self._has_served:  # a single launch would never win the time back
            self.idle()
        pid = os.fork()
        if pid:
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)  # on both sides, so that it holds whichever runs first
            return pid
        try:
            os.setpgid(0, 0)
            self.stop_serving_in_child()
            rank.main(scratch)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def take_back(self, pid: int) -> bool:
        self._has_served = True
        return False

    def idle(self) -> None:
        """Move to huge pages. Page tables are most of what a fork copies and an exit frees."""
        if self._has_small_pages and not any(launch.running for launch in self.launches):
            self._has_small_pages = False
            for region in psutil.Process().memory_maps(grouped=False):
                if region.path in ("[anon]", "[heap]") and region.rss > region.size / 2:
                    start = ctypes.c_void_p(int(region.addr.partition("-")[0], 16))
                    exiting.LIBC.madvise(start, ctypes.c_size_t(region.size), _MADV_COLLAPSE)


def main(control: str, parent: str) -> None:
    rank.preload()
    gc.collect()
    exiting.forget_inherited()  # also freezes, or a rank's first collection would copy every page with an object
    if hasattr(exiting.LIBC, "malloc_trim"):
        exiting.LIBC.malloc_trim(0)  # likewise, or each rank would tidy malloc's free lists for itself
    remove_openmp_marker(os.getpid())
    ForkingServer(control).serve(int(parent))
    os._exit(0)
