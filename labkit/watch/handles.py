"""In a rank: what torch's objects stand for. A process group has a name on every rank, and a handle has its call."""

import collections
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from labkit.common.tensors import tensors_in
from labkit.watch import torch_internals
from labkit.watch.agreement import digest
from labkit.watch.record import POINT_TO_POINT, Call, Group

_LINGERING_BYTES = 64 << 20
_HANDLE_BYTES = 4096
_MOST_RESULTS = 1024


class KnownGroup(NamedTuple):
    group: Group
    ordering: threading.RLock  # threads must enter the backend in the order in which their calls are numbered
    gloo: Any  # its backend for CPU tensors, if that is gloo


class Groups:
    def __init__(self) -> None:
        self.all_paired = True  # False once this rank may have made calls that were not counted
        self.renumbered = False  # the user's rank numbers are not labkit's
        self.left: set[str] = set()  # the keys of the groups that this rank has shut down
        self.epoch = 0  # names start again after each init_process_group
        self._known: dict[dist.ProcessGroup, KnownGroup] = {}
        self._kept: list[Any] = [dist.group.WORLD] if dist.is_initialized() else []

    def announce(self, rank: int, name: str, members: tuple[int, ...], place_in_group: int | None) -> Group | None:
        """Called as a group is about to be made. Returns it if this rank has to meet others for that."""
        # A destroyed group is let go only here, never inside a destructor that holds the GIL.
        self._known = {group: known for group, known in self._known.items() if torch_internals.is_registered(group)}
        self._kept = [group for group in self._kept if torch_internals.is_registered(group)]
        if not dist.is_initialized():
            self.renumbered = place_in_group != rank
            if len(members) > 1:
                self.epoch += 1
                self.all_paired &= not self.renumbered
                return self._named(name, members)
        if self.renumbered or len(members) == 1 or rank not in members:
            return None
        self.left.discard((group := self._named(name, members)).key)
        return group

    def keep(self, group: Any) -> None:
        """Freeing a destroyed group closes its connections, and a peer's deadlock would show only as a lost one."""
        self._kept.append(group)

    def lookup(self, group: dist.ProcessGroup) -> KnownGroup:
        if (known := self._known.get(group)) is not None:
            return known
        named = Group("?", tuple(range(group.size())))
        if torch_internals.is_registered(group):
            named = self._named(str(group.group_name), tuple(dist.get_process_group_ranks(group)))
            if self.renumbered or len(named.members) == 1 or dist.get_backend(group) == "fake":
                named = named._replace(key="")
        return self._known.setdefault(group, KnownGroup(named, threading.RLock(), torch_internals.gloo_of(group)))

    def _named(self, name: str, members: tuple[int, ...]) -> Group:
        return Group(name, members, f"{self.epoch}/{name}/{digest(members):x}")


@dataclass(slots=True)
class _Held:
    work: dist.Work
    call: Call
    is_users: bool  # to wait for

    @property
    def is_abandoned(self) -> bool:
        return sys.getrefcount(self.work) <= 2  # this object's reference, and getrefcount's own


class Handles:
    def __init__(self, on_dropped: Callable[[Call, bool], None]) -> None:
        self._held: dict[int, _Held] = {}
        self._results: dict[int, Call] = {}  # of functional collectives, by the address of their storage
        self._lingering: collections.deque[_Held] = collections.deque()
        self._lingering_bytes = 0
        self._sweep_at = 64
        self._on_dropped = on_dropped

    def hold(self, work: dist.Work, call: Call, is_users: bool) -> None:
        if len(self._held) >= self._sweep_at:
            self._sweep()
            self._sweep_at = max(64, 2 * len(self._held))
        self._held[id(work)] = _Held(work, call, is_users)

    def expect_wait_on(self, results: list[torch.Tensor], call: Call) -> None:
        self._results.update((_address(result), call) for result in results)
        while len(self._results) > _MOST_RESULTS:
            del self._results[next(iter(self._results))]

    def release(self, awaited: object) -> list[Call]:
        """The calls that a wait is for. `awaited` is a handle, or the results of functional collectives."""
        held = self._held.pop(id(awaited), None)
        if held:
            return [held.call]
        calls = [self._results.pop(_address(tensor), None) for tensor in tensors_in(awaited)]
        return [call for call in calls if call]

    def unwaited(self, is_last: bool) -> Iterator[Call]:
        """On live ranks, a handle that is still in a variable may be waited for later."""
        for held in list(self._held.values()):
            if held.is_users and (is_last or held.is_abandoned):
                held.is_users = False
                yield held.call

    def _sweep(self) -> None:
        for key, held in list(self._held.items()):
            if held.is_abandoned and self._held.pop(key, None) is not None:
                self._on_dropped(held.call, held.is_users)
                if held.call.op in POINT_TO_POINT:
                    self._linger(held)

    def _linger(self, held: _Held) -> None:
        """gloo cancels a message whose handle is freed, and its peer would wait for ever with nothing to show why."""
        self._lingering.append(held)
        self._lingering_bytes += held.call.nbytes + _HANDLE_BYTES
        while self._lingering_bytes > _LINGERING_BYTES:
            self._lingering_bytes -= self._lingering.popleft().call.nbytes + _HANDLE_BYTES


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided and not tensor.is_meta else 0
