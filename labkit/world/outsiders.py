"""Who, besides the ranks that are watched, might yet end their wait on a queue, a lock or a join."""

import multiprocessing
import sys
import threading
import traceback

import psutil

from labkit.common.frames import is_users, package_of

_SERVICES = "multiprocessing.resource_tracker", "torch_shm_manager"
_HOUSEKEEPERS = {"ipykernel", "IPython", "debugpy", "tqdm"}
_IDLE_IN = "Queue._feed", "_ResourceSharer._serve"


def have_other_children(pids: set[int]) -> bool:
    """Such as a loader's workers. multiprocessing's fork server, which only starts others, does not count."""
    try:
        processes = list(map(psutil.Process, pids))
        known = pids | {process.ppid() for process in processes}
        others = [child for process in processes for child in process.children(True) if child.pid not in known]
        running = [" ".join(child.cmdline()) for child in others if child.status() != psutil.STATUS_ZOMBIE]
    except psutil.Error:
        return True
    return not all(any(service in words for service in _SERVICES) for words in running)


def caller_may_act() -> bool:
    return bool(multiprocessing.active_children() or multiprocessing.parent_process()) or has_other_threads()


def has_other_threads(*known: threading.Thread) -> bool:
    """Other than this one, a notebook's own, and multiprocessing's that have nothing to do."""
    left_out = {threading.get_ident(), *(thread.ident for thread in known)}
    for thread, innermost in sys._current_frames().items():
        codes = [frame.f_code for frame, _ in traceback.walk_stack(innermost)]
        is_idle = codes[0].co_name in ("wait", "accept") and any(code.co_qualname in _IDLE_IN for code in codes)
        is_housekeeping = any(package_of(code.co_filename) in _HOUSEKEEPERS for code in codes)
        if thread in left_out or is_idle:
            continue
        if not is_housekeeping or any(is_users(code.co_filename) for code in codes):
            return True
    return False
