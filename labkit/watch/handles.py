"""Asynchronous calls that nobody waited for: tracked in the ranks, and worded as a finding."""

import collections
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist

from labkit.watch.calls import POINT_TO_POINT, Call
from labkit.watch.findings import Finding, listed
from labkit.watch.sites import Place

_LINGERING_BYTES = 64 << 20
_HANDLE_BYTES = 4096


@dataclass(slots=True)
class _Held:
    work: dist.Work
    call: Call
    users_duty: bool


class Handles:
    def __init__(self, on_dropped: Callable[[Call], None]) -> None:
        self._held: dict[int, _Held] = {}
        self._unwaited: dict[Place, Call] = {}
        self._lingering: collections.deque[_Held] = collections.deque()
        self._lingering_bytes = 0
        self._sweep_at = 64
        self._on_dropped = on_dropped

    def hold(self, work: dist.Work, call: Call, users_duty: bool) -> None:
        if len(self._held) >= self._sweep_at:
            self._sweep()
            self._sweep_at = max(64, 2 * len(self._held))
        self._held[id(work)] = _Held(work, call, users_duty)

    def release(self, work: object) -> Call | None:
        held = self._held.pop(id(work), None)
        return held.call if held else None

    def unwaited(self, last_chance: bool) -> list[Call]:
        """One call per line. On live ranks, a handle that is still in a variable may be waited for later."""
        for held in list(self._held.values()):
            if held.users_duty and (last_chance or _abandoned(held)):
                held.users_duty = False
                self._unwaited.setdefault(held.call.note.place, held.call)
        found, self._unwaited = self._unwaited, {}
        return list(found.values())

    def _sweep(self) -> None:
        for key, held in list(self._held.items()):
            if _abandoned(held) and self._held.pop(key, None) is not None:
                self._on_dropped(held.call)
                if held.users_duty:
                    self._unwaited.setdefault(held.call.note.place, held.call)
                if held.call.note.op in POINT_TO_POINT:
                    self._linger(held)

    def _linger(self, held: _Held) -> None:
        """gloo cancels a message whose handle is freed, and its peer would wait for ever with nothing to show why."""
        self._lingering.append(held)
        self._lingering_bytes += held.call.nbytes + _HANDLE_BYTES
        while self._lingering_bytes > _LINGERING_BYTES:
            self._lingering_bytes -= self._lingering.popleft().call.nbytes + _HANDLE_BYTES


def _abandoned(held: _Held) -> bool:
    return sys.getrefcount(held.work) <= 2  # this record's reference, and getrefcount's own


def unwaited_findings(calls: list[Call]) -> list[Finding]:
    by_line: dict[Place, list[Call]] = {}
    for call in calls:
        by_line.setdefault(call.note.place, []).append(call)
    return [
        Finding(
            "unwaited",
            f"Nobody waited for an asynchronous {listed(sorted({call.note.op for call in same}))}.",
            [call.site() for call in same],
            "Until its handle's wait() returns, the tensor may hold the old values or part of the new ones, and "
            "plain torch may never deliver a message whose handle was dropped. Keep the handle, and call .wait() "
            "on it before using or changing the tensor.",
            _marked=frozenset((call.rank, call.index) for call in same),
        )
        for same in by_line.values()
    ]
