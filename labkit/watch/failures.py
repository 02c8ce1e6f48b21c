"""A rank that raised, exited or died: captured in the rank, and worded as a finding."""

import contextlib
import re
import resource
import signal
import traceback
from dataclasses import dataclass, field

import torch.distributed as dist

from labkit.common.frames import LABKIT, Place, is_users, relabel, users_frames, users_place_in
from labkit.common.words import name_ranks
from labkit.watch.findings import Explanation, Finding, site_at
from labkit.watch.recorder import current_recorder
from labkit.watch.stacks import Stack, snapshot

# The backends' own words for it. A user's database may refuse a connection too.
_LOST_PEER = re.compile(
    r"gloo/transport/.*(Connection (closed|reset|refused)|Broken pipe|[Ss]ocket closed|end of file)"
    r"|connectFullMesh failed|ncclRemoteError",
    re.DOTALL,
)
# By a pattern in the whole traceback, torch's and multiprocessing's frames included.
_HINTS = {
    "initialize the default process group twice": "labkit.run has made the process group already. Remove the call to "
    "init_process_group, or start this function with labkit.spawn.",
    "Default process group has not been initialized": "Call dist.init_process_group first, or start this function "
    "with labkit.run, which does it for you.",
    "connectFullMesh failed.*Connection (closed|reset)": "Another rank closed its connection while this one was "
    "still connecting. If it had returned, call dist.barrier() first: a group can be ready on one rank before another.",
    r"Too many open files|received 0 items of ancdata": "Descriptors have run out. Each tensor in shared memory holds "
    "one for as long as it lives, and a tensor is moved there by share_memory_(), by a queue and by a loader. "
    "Share one large tensor instead of many small ones, and clone() what you keep from a queue or a loader. Raising "
    "ulimit -n only puts it off.",
    r"multiprocessing/.*(Can't (pickle|get (local object|attribute))|cannot pickle)": "A process that is started by "
    "spawn or forkserver gets its function, arguments and dataset by pickle, which cannot take a lambda, a local "
    "function or class, or an open handle. Define them at the top level of the file, and open handles in the worker.",
    "refusing to serialize non-leaf tensor": "A graph cannot leave its process. Send tensor.detach().",
    r"rebuild_storage_f.*(FileNotFound|ConnectionRefused|ConnectionReset|EOF)Error": "A tensor on a queue is fetched "
    "from the process that put it there, and that producer has exited. Keep it alive until the tensor has been read "
    "(wait for an Event), or put tensor.numpy(), which travels as a copy.",
}
# A file that is missing or broken may be one that another rank has yet to write.
_UNREADABLE = re.compile(r"FileNotFoundError|EOFError|UnpicklingError|JSONDecodeError|PytorchStreamReader|OSError")
_FIRST = "This was the first error on any rank. Mend it first."
_LEAVE_TOGETHER = (
    "A rank that exits leaves the others waiting. To stop early, agree on it (all_reduce a flag) and return on every "
    "rank."
)


@dataclass
class Failure:
    headline: str
    place: Place | None
    traceback: str
    is_exit: bool = False
    lost_peer: bool = False  # so it only follows from another rank's end
    hint: str = ""
    explanation: Explanation | None = None
    patience: float = 0.0  # seconds for which the other ranks should go on, since they may yet show the cause
    stack: Stack = field(default_factory=list)

    def is_like(self, other: "Failure") -> bool:
        """Whether it is the same error at the same line, however the rank came there."""
        return self.headline == other.headline and (self.place or ())[:2] == (other.place or ())[:2]


def capture(error: BaseException) -> Failure:
    """In the rank that raised, while its models are still there to be looked at."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if "Too many open files" in traceback.format_exception_only(error)[-1]:
        with contextlib.suppress(ValueError):  # reading the source takes a descriptor too
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    report = traceback.TracebackException.from_exception(error)
    whole = "".join(report.format())
    # The user's frames only, where there are any: a dozen frames of torch would bury them.
    innermost = [frame for frame in report.stack[-1:] if not frame.filename.startswith(LABKIT)]
    report.stack[:] = [frame for frame in report.stack if is_users(frame.filename) or frame in innermost]
    message, text = str(report).strip(), "".join(report.format()).rstrip()
    headline = ": ".join(filter(None, [type(error).__name__, message.partition("\n")[0][:300]]))
    recorder = current_recorder()
    explanations = recorder.checks.tell("explain", error) if recorder else []
    return Failure(
        f"SystemExit({error.code!r})" if isinstance(error, SystemExit) else headline,
        users_place_in((frame.filename, frame.lineno or 0, frame.name) for frame in reversed(report.stack)),
        text if len(text) < 20_000 else f"{text[:15_000]}\n[...]\n{text[-4_000:]}",
        is_exit=isinstance(error, SystemExit),
        lost_peer=isinstance(error, dist.DistNetworkError) or bool(_LOST_PEER.search(message[:2000])),
        hint=next((hint for pattern, hint in _HINTS.items() if re.search(pattern, whole[-20_000:], re.DOTALL)), ""),
        explanation=next(filter(None, explanations), None),
        patience=3.0 if current_recorder() and _UNREADABLE.search(headline) else 0.0,
        stack=_stack_of(error),
    )


def _stack_of(error: BaseException) -> Stack:
    """A frame may have run on since the error passed through it, so the lines are the traceback's."""
    linenos = dict(traceback.walk_tb(error.__traceback__))
    frames = users_frames(reversed(linenos))
    return snapshot(frames, [linenos[frame] for frame in frames])


def is_a_return(exiting: SystemExit) -> bool:
    """`sys.exit(main())` is how many scripts end, and not a way of leaving early."""
    return bool(re.search(r"(exit|SystemExit)\([\w.]+\(", traceback.extract_tb(exiting.__traceback__)[-1].line or ""))


def error_finding(failures: dict[int, Failure]) -> Finding:
    """The first failure, along with any other rank that failed in the same way."""
    first = next(iter(failures.values()))
    ranks = [rank for rank, other in failures.items() if other.is_like(first)]
    verb = "exited" if first.is_exit else "raised"
    sites = [site_at(rank, failures[rank].place or Place(), verb) for rank in sorted(ranks) if first.place]
    if first.explanation:
        summary, hint, parameters, backward = first.explanation
        details = "torch said: " + re.split(r"(?<=\.) ", first.headline)[0]
        if backward:
            site = site_at(ranks[0], backward, "")
            details = f"The last backward pass was at {site.location}:  {site.source}\n{details}"
        return Finding("ddp", summary, sites, hint, parameters, details)
    alike = f"The traceback is rank {ranks[0]}'s; the error is the same on each of these ranks."
    usual = alike if len(ranks) > 1 else _FIRST
    if first.is_exit:
        usual = _LEAVE_TOGETHER
    summary = f"{name_ranks(ranks).capitalize()} {'exited with' if first.is_exit else verb} {first.headline}"
    return Finding("error", summary, sites, first.hint or usual, details=relabel(first.traceback))


def crash_finding(rank: int, status: int, place: Place | None, last_words: str) -> Finding:
    if status >= 0:
        how, hint = f"ended with status {status} without returning", "os._exit does that, and exit() in native code."
    else:
        name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
        how = f"was killed by {name}"
        if re.search(r"op\.preamble\.(length|nbytes)", last_words):  # Linux's words, and macOS's
            hint = "gloo aborts when ranks pass tensors of different sizes to one call. watch=True names the call."
        elif name == "SIGKILL":
            hint = "Something else killed it. If the system did so for lack of memory, its log says so (dmesg)."
        elif name == "SIGBUS":
            hint = "Mapped memory had nothing behind it. Check whether /dev/shm is full (docker run --shm-size=2g)."
        else:
            hint = "Native code failed, so there is no Python exception. Look at the line and the rank's last output."
    sites = [site_at(rank, place, "died")] if place else []
    details = f"Its last error output:\n{last_words}" if last_words else ""
    return Finding(
        "crash",
        f"{name_ranks([rank]).capitalize()} {how}.",
        sites,
        hint,
        details=details,
        _others={} if place else {rank: "died"},
    )


def place_in_dump(dump: str) -> Place | None:
    """The user's line in the stack that faulthandler wrote last, which is the main thread's."""
    stacks = re.findall(r"most recent call first\):\n((?:  File .*\n?)+)", dump)  # Python 3.14 adds a C stack
    frames = re.findall(r'File "(.*)", line (\d+) in (.*)', stacks[-1] if stacks else "")
    return users_place_in((name.encode().decode("unicode_escape"), int(line), where) for name, line, where in frames)
