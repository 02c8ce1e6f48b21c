"""`race`: a buffer or a file that is used while something else may still be writing or reading it."""

import collections
import functools
import multiprocessing.synchronize
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import torch
import torch.distributed as dist

from labkit.common.frames import LABKIT, STDLIB, Place, Role, is_users, label, package_of, role_of, walk
from labkit.common.tensors import fingerprint, is_dense, tensors_in
from labkit.common.torch_internals import without_subclasses
from labkit.common.words import PARENT, name_ranks
from labkit.debug.checks import torch_internals
from labkit.debug.checks.check import Check, Evidence, by_line, note_of
from labkit.debug.checks.listeners import after, before
from labkit.watch.agreement import digest
from labkit.watch.findings import Finding, site_at
from labkit.watch.operators import Payload
from labkit.watch.record import Call
from labkit.watch.recorder import current_recorder

_MOST_FILES, _USES_PER_FILE = 1000, 8
_READ_VALUES = {"item", "tolist", "equal", "allclose", "__setitem__", "__repr__", "__format__", "__reduce_ex__"}
_READ_VALUES |= {"__bool__", "__float__", "__int__", "__index__"}
_READ_SHAPES = ("__get__", "_like", "_as", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor")
_HARMLESS = ("requires_grad_", "detach_", "__iter__")
_AUDITED = {"open": "on_open", "fcntl.flock": "on_lock"}  # Python's audit events, and the methods that hear of them
_AUDITED |= dict.fromkeys(["os.rename", "os.mkdir", "os.remove", "os.symlink"], "on_mark")
_NOT_DATA = re.compile(r"\.(py|pyc|lock)$|/(dev|proc|sys|\.cache|__pycache__|site-packages)/|/torchinductor_|-info/")


class _InFlight(torch.Tensor):
    """What a buffer's class is between its call and the wait, so that a use of it shows. It computes as ever."""

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        buffers: list[torch.Tensor] = [leaf for leaf in tensors_in((args, kwargs)) if type(leaf) is cls]
        if not buffers:  # it is inside a slice
            with without_subclasses():
                return func(*args, **kwargs or {})
        for buffer in buffers:
            buffer.__class__ = torch.Tensor
        result = func(*args, **kwargs or {})
        if recorder := current_recorder():
            recorder.checks.tell("on_use", getattr(func, "__name__", ""), buffers, result)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is pickled as a plain tensor, which is a use of it."""
        return self.__torch_function__(torch.Tensor.__reduce_ex__, (), (self, protocol))


@dataclass
class _Flight:
    receives: list[torch.Tensor]  # the buffers that the call writes, and views taken of them since
    sends: list[torch.Tensor]
    sent: int  # their fingerprint
    use: dict | None = None

    def land(self) -> None:
        for buffer in self.receives:
            buffer.__class__ = torch.Tensor
        self.receives.clear()


class Race(Check):
    kind = "race"

    _has_other_order = False  # locks, events or a store, which order things out of labkit's sight
    _has_compiled = False  # of the process, so that a forked worker inherits it

    def on_begin(self) -> None:
        self._flights: dict[Call, _Flight] = {}
        self._marks: collections.deque[float] = collections.deque(maxlen=_MOST_FILES)
        self._buffers: dict[Place, dict] = {}
        self._files: dict[bool, dict[str, list[dict]]] = {True: {}, False: {}}  # written, and read
        _audit()

    def on_async(self, call: Call, payload: Payload) -> None:
        only_sends = call.op == "send" or (call.op == "broadcast" and call.peer == call.rank)
        outputs = [] if only_sends or Race._has_compiled else payload.outputs
        receives = [output for output in outputs if type(output) is torch.Tensor and is_dense(output)]
        written = {output.untyped_storage().data_ptr() for output in payload.outputs if is_dense(output)}
        sends = [
            x for x in payload.inputs if is_dense(x) and (only_sends or x.untyped_storage().data_ptr() not in written)
        ]
        self._flights[call] = _Flight(receives, sends, fingerprint(sends, exact=False))
        for buffer in receives:
            buffer.__class__ = _InFlight

    @before(*torch_internals.COMPILE)
    def _stop_marking_buffers(self, *args: Any, **kwargs: Any) -> None:
        """torch.compile must see each tensor's own class, now and whenever it checks its guards."""
        Race._has_compiled = True
        for flight in self._flights.values():
            flight.land()

    def on_use(self, function: str, buffers: list[torch.Tensor], result: Any) -> None:
        results = list(tensors_in(result))
        is_in_place = (function.endswith("_") and not function.endswith("__")) or function.startswith("__i")
        for buffer in buffers:
            flight = next((one for one in self._flights.values() if any(buffer is own for own in one.receives)), None)
            if flight is None:
                continue
            memory = buffer.untyped_storage().data_ptr()
            views = [out for out in results if type(out) is torch.Tensor and _memory(out) == memory]
            computes = len(views) < len(results) and not function.endswith(_READ_SHAPES)
            if function in _READ_VALUES or computes or (views and is_in_place and function not in _HARMLESS):
                flight.use = note_of("used its buffer before the wait")
                flight.land()
            else:
                flight.receives += [view for view in views if view is not buffer][: 1000 - len(flight.receives)]
                for own in [buffer, *flight.receives[-len(views) :]]:
                    own.__class__ = _InFlight

    def on_wait(self, call: Call) -> None:
        if flight := self._flights.pop(call, None):
            flight.land()
            if flight.use:
                self._buffers.setdefault(call.place, note_of(call, op=call.op, use=flight.use))
            elif fingerprint(flight.sends, exact=False) != flight.sent:
                self._buffers.setdefault(call.place, note_of(call, op=call.op, use=None))

    def on_unwaited(self, call: Call) -> None:
        if flight := self._flights.pop(call, None):  # that is a finding of its own
            flight.land()

    def on_end(self, returned: bool) -> None:
        while self._flights:
            self._flights.popitem()[1].land()

    @before(multiprocessing.synchronize.SemLock, "_make_methods")
    @before(dist.Store, "wait")
    @before(dist.Store, "get")
    @before(dist.Store, "add")
    @before(dist.Store, "check")
    def on_lock(self, *args: Any, **kwargs: Any) -> None:
        caller = _caller()
        is_received = caller.startswith(LABKIT) and role_of(caller) is not Role.HOOK
        self._has_other_order |= not caller or is_received or is_users(caller) or package_of(caller) == "filelock"

    @after(*torch_internals.SAVE)
    def _note_save(self, _: Any, file: Any) -> None:
        self.on_open(file, "w", os.O_TRUNC)

    def on_mark(self, *args: Any) -> None:
        """Something has appeared in the file system, which another rank may be looking out for."""
        if threading.current_thread().name != "labkit":
            self._marks.append(time.time())

    def on_open(self, file: Any, mode: Any, flags: int) -> None:
        """Appending, and writing into a file as it stands, are ways to share one; emptying it is not."""
        if self.ledger.is_resting:
            return
        writes = bool(flags & os.O_TRUNC)
        if flags & os.O_CREAT or writes:
            self.on_mark()
        if not isinstance(file, str | os.PathLike) or (not writes and flags & (os.O_WRONLY | os.O_RDWR)):
            return
        path, files = os.path.abspath(file), self._files[writes]
        if _is_users_data(path):
            uses = files[path] = files.pop(path, [])
            counts = hash(frozenset((digest(channel), count) for channel, count in self.recorder.counts.items()))
            doing = "wrote it" if writes else "read it"
            uses[_USES_PER_FILE - 1 :] = [note_of(doing, counts=counts, at=time.time(), machine=os.uname().nodename)]
            if len(files) > _MOST_FILES:
                del files[next(iter(files))]

    def notes(self) -> dict[str, Any]:
        written, read = (dict(self._files[writes]) for writes in (True, False))
        buffers = list(self._buffers.values())
        notes = {"buffers": buffers, "written": written, "read": read, "has_other_order": self._has_other_order}
        return notes | {"marks": list(self._marks)} if any(notes.values()) else {}

    @staticmethod
    def findings(evidence: Evidence) -> Iterator[Finding]:
        for first, sites in by_line({rank: notes["buffers"] for rank, notes in evidence.notes.items()}):
            if first["use"]:
                summary = f"The buffer of an asynchronous {first['op']} was used before its wait()."
                sites += [site_at(site.rank, first["use"]["place"], first["use"]["doing"]) for site in sites]
                hint = "Until wait() returns it holds the old values, the new ones or a mix. Move the wait() up."
            else:
                summary = f"The tensor of an asynchronous {first['op']} was changed before its wait()."
                hint = "It is read at some moment up to the wait(). Wait before changing it, or send a clone()."
            yield Finding("race", summary, sites, hint)
        if not any(notes["has_other_order"] for notes in evidence.notes.values()):
            yield from _file_races({rank: notes for rank, notes in evidence.notes.items() if rank != PARENT})


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if is_dense(tensor) else 0


@functools.cache
def _audit() -> None:
    """Once for each process, since an audit hook cannot be removed."""

    def hear(event: str, arguments: tuple) -> None:
        if event in _AUDITED and (recorder := current_recorder()):
            recorder.checks.tell(_AUDITED[event], *arguments)

    sys.addaudithook(hear)


def _caller() -> str:
    """The first file on the stack that is neither this check's plumbing nor the standard library."""
    for frame in walk(sys._getframe()):
        name = frame.f_code.co_filename
        if role_of(name) is not Role.HOOK and (package_of(name) or not name.startswith(("<frozen", STDLIB))):
            return name
    return ""


def _is_users_data(path: str) -> bool:
    """What a package keeps in a hidden folder, as hydra keeps its settings, is that package's business."""
    is_hidden = os.path.basename(os.path.dirname(path)).startswith(".")
    if _NOT_DATA.search(path) or os.path.isdir(path):  # tempfile opens its folder, and then picks a name
        return False
    return not is_hidden or package_of(_caller()) in ("", "torch")


def _file_races(notes: dict[int, dict]) -> Iterator[Finding]:
    reported = set()
    for path in dict.fromkeys(path for own in notes.values() for path in own["written"]):
        ranks = [rank for rank, own in notes.items() if path in own["written"] or path in own["read"]]
        ranks.sort(key=lambda rank: path not in notes[rank]["written"])
        uses = [
            (rank, use) for rank in ranks[:8] for way in ("written", "read") for use in notes[rank][way].get(path, ())
        ]
        races = [pair for pair in combinations(uses, 2) if _is_race(*pair, notes)]
        if not races or (lines := frozenset(tuple(use["place"]) for _, use in races[0])) in reported:
            continue
        reported.add(lines)
        involved = {rank: use for pair in reversed(races) for rank, use in pair if tuple(use["place"]) in lines}
        sites = [site_at(rank, use["place"], use["doing"]) for rank, use in sorted(involved.items())]
        writers = [site.rank for site in sites if site.doing == "wrote it"]
        if len(writers) > 1:
            summary = f"{name_ranks(writers).capitalize()} write {label(path)}, with no call in between."
            hint = "The file can end up a mix, or unreadable. Write it on rank 0 alone, or put the rank in its name."
        else:
            readers = name_ranks(set(involved) - set(writers)).capitalize()
            summary = f"{readers} read {label(path)} without waiting for {name_ranks(writers)} to write it."
            hint = "It may be missing, old or half written. Call dist.barrier() on every rank between the two."
        yield Finding("race", summary, sites, hint)


def _is_race(one: tuple[int, dict], other: tuple[int, dict], notes: dict[int, dict]) -> bool:
    (writer, write), (rank, use) = sorted([one, other], key=lambda item: (item[1]["doing"] == "read it", item[1]["at"]))
    if writer == rank or write["doing"] == "read it" or write["machine"] != use["machine"]:
        return False
    # A call that one rank had made, and the other had not, puts them in order. Of messages and of smaller groups, which
    # may do so by way of a third rank, any difference is taken to.
    if write["counts"] != use["counts"]:
        return False
    # So may a file that the writer makes afterwards, for a reader to look out for.
    return use["doing"] == "wrote it" or not any(write["at"] < at < use["at"] for at in notes[writer]["marks"])
