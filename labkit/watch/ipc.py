"""Waits that are not torch.distributed's: on a queue, a lock, a join or OpenMP's threads."""

import dataclasses
import functools
import os
import re
from pathlib import Path
from types import FrameType

from labkit.common.frames import STDLIB, TORCH, Place, place_of
from labkit.common.words import name_ranks
from labkit.watch.findings import Finding, Site, site_at

_FLUSHING = "waits for its queue to be read"
_GETTING = "waits to get from a queue"
_JOINING = "waits for a process to end"
_LOCKING = "waits for a lock"
_OPENMP = "waits for OpenMP's threads"
# By the outermost of the library's functions that a thread is in.
_WAITS = {
    r"Queue\.(_finalize_join|_feed|join_thread)$": _FLUSHING,
    r"Queue\.get$": _GETTING,
    r"Queue\.put$": "waits for room on a queue",
    r"JoinableQueue\.join$": "waits for a queue's task_done()",
    r"(Process|ProcessContext)\.join$": _JOINING,
    r"(Event|Barrier|Condition)\.wait(_for)?$": "waits for an event or a barrier",
    r"(SemLock|Condition)\.__enter__$": _LOCKING,
    r"_ResourceSharer\._serve$": "waits to hand over a tensor",
}
_LIBRARY = tuple(STDLIB + name for name in ("multiprocessing/", "threading.py", "selectors.py", "socket.py"))
_HINTS = {
    _OPENMP: "A fork has none of its parent's OpenMP threads, so once the parent has run a parallel operation, the "
    "child's first one never ends. Call torch.set_num_threads(1) first in the worker, or start workers with 'spawn'.",
    _FLUSHING: "A process cannot end until what it has put on a queue has gone into the pipe, which holds about "
    "64 kB. Get everything from the queue first, and join afterwards: mp.spawn(..., join=False).",
    _GETTING: "No process that is left can put anything on the queue, so more items are read than were put. A "
    "sentinel from each producer, put in a `finally`, tells a reader when to stop.",
    _LOCKING: "Its holder has ended or is waiting too. Take locks in one order, with `with`, and never wait for "
    "another process, or make a collective, while holding one.",
}
_OTHERWISE = "Every process waits for another. Check that each wait has its partner, on every path through the code."


def waiting_for(innermost: FrameType) -> str:
    """What a thread that is standing still waits for, if only another process can end the wait."""
    frame: FrameType | None = innermost
    words, is_multiprocessing = "", False
    while frame and frame.f_code.co_filename.startswith((*_LIBRARY, TORCH + "multiprocessing/")):
        name = frame.f_code.co_qualname
        if "timeout" in frame.f_code.co_varnames and frame.f_locals.get("timeout") not in (None, -1):
            return ""
        is_multiprocessing |= "/multiprocessing/" in frame.f_code.co_filename
        if is_multiprocessing:
            words = next((wait for pattern, wait in _WAITS.items() if re.search(pattern, name)), words)
        frame = frame.f_back
    if frame is innermost and re.fullmatch(r"\s*[\w.\[\]]+\.acquire\(\)\s*(#.*)?", place_of(innermost).line):
        return _LOCKING  # this one is C, so it has no frame of its own
    return words


def waiting_for_openmp() -> str:
    """Linux shows where the main thread entered the kernel. That is a deadlock only if the process stays idle."""
    try:
        address = int(Path(f"/proc/self/task/{os.getpid()}/syscall").read_text().split()[-1], 16)
    except (OSError, ValueError):  # a thread that is running has no address
        return ""
    return _OPENMP if any(address in code for code in _openmp_code()) else ""


@functools.cache
def _openmp_code() -> list[range]:
    maps = Path("/proc/self/maps").read_text(errors="replace")
    found = re.findall(r"^(\w+)-(\w+) r-x.*libgomp", maps, re.MULTILINE)
    return [range(int(start, 16), int(end, 16)) for start, end in found]


def deadlock_finding(sites: list[Site], puts: dict[int, Place], idle: dict[int, str]) -> Finding:
    """A process that cannot end has left the user's code, so the line of its last put is shown."""
    sites = [
        site_at(site.rank, puts[site.rank], _FLUSHING) if site.doing == _FLUSHING and site.rank in puts else site
        for site in sites
    ]
    hint = next((hint for wait, hint in _HINTS.items() if any(site.doing == wait for site in sites)), _OTHERWISE)
    return Finding("deadlock", "Deadlock: every process that is left waits for another.", sites, hint, _others=idle)


def with_dropped_items(finding: Finding, dropped: dict[int, tuple[Place, str]]) -> Finding:
    """An error in a queue's feeder thread is the cause of the wait that follows it."""
    if not dropped:
        return finding
    _, error = next(iter(dropped.values()))
    summary = f"{finding.summary.rstrip('.')}. What {name_ranks(dropped)} put on a queue never arrived."
    sites = [site_at(rank, place, "put an item that was dropped") for rank, (place, _) in dropped.items()]
    details = "\n".join(filter(None, [finding.details, f"The queue's feeder thread raised {error}"]))
    hint = "put() returns at once, and a thread pickles the item later. It drops an item that it cannot pickle."
    if "non-leaf tensor" in error:
        hint += " A graph cannot leave its process: put tensor.detach()."
    return dataclasses.replace(finding, summary=summary, sites=[*sites, *finding.sites], details=details, hint=hint)
