"""In a rank: which calls are under way, when somebody begins to wait for each, and when it ends.

Who waits                  How that is seen                          How the end is seen
the caller, at once        the recorder waits, or `Work.wait`        the wait returns
the caller, by a handle    `Work.wait`, or `is_completed`            the call's future
DDP, after backward        two callbacks of the backward pass        the future
a user of the result       the `wait_tensor` operator                the future
"""

import itertools
import math
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from labkit.watch import torch_internals
from labkit.watch.clocks import Clocks
from labkit.watch.handles import Handles
from labkit.watch.record import POINT_TO_POINT, Call
from labkit.watch.registry import Checks
from labkit.watch.ring import Ring
from labkit.watch.templates import Template

_MOST_POLLED = 256
_MOST_UNCLAIMED = 1000


class Waits:
    def __init__(self, ring: Ring, clocks: Clocks, checks: Checks) -> None:
        self.open: dict[Call, Any] = {}  # calls not known to have ended, oldest first, with their futures if any
        self.by_thread: dict[int, list[Call]] = {}  # what each waiting thread waits for; empty if that is not known
        self.events = 0  # grows whenever a call begins or ends
        self.is_held = False  # DDP is waiting for its buckets
        self.handles = Handles(on_dropped=self._on_dropped)
        self._ring = ring
        self._clocks = clocks
        self._checks = checks
        self._main = threading.get_ident()
        self._unclaimed: list[Call] = []  # C++ or a future will wait for these, and not say for which
        self._last_bucket: Template | None = None
        self._backward = -1

    def begin(self, call: Call) -> None:
        self.open[call] = None
        self.events += 1
        self._ring.add(call)

    def end(self, call: Call) -> None:
        clocks = self._clocks.read() if call in self.open else None
        if clocks and math.isnan(call.end):  # another thread may have come first meanwhile
            call.end, call.queued_end, call.cpu_end = clocks
            self._ring.update(call)
            self.open.pop(call, None)
            self.events += 1

    def follow(self, call: Call, work: dist.Work | None, template: Template, from_python: bool) -> None:
        """Arrange to learn when the call ends."""
        is_waited_for_at_once = from_python and not template.is_handle
        future = torch_internals.future_of(work) if work and template.gloo and not is_waited_for_at_once else None
        if future:
            self.open[call] = future
            future.add_done_callback(lambda _: self.end(call))
        if work and (from_python or call.op in POINT_TO_POINT):
            self.handles.hold(work, call, is_users=from_python and not call.origin)
        elif not future:  # it is queued on a GPU, where its end is not seen
            self.end(call)
        if template.is_bucket:
            self._last_bucket = template
            self._expect_wait(call)

    def claim(self, awaited: Any) -> list[Call]:
        """The calls that a wait is about to begin for."""
        calls = self.handles.release(awaited)
        for call in calls:
            if call.blocked != call.start:  # or else it was never in flight beside the user's code
                self._block([call])
                self._checks.tell("on_wait", call)
        if threading.get_ident() == self._main and isinstance(awaited, torch_internals.future_class()):
            self._block_unclaimed()
        return calls

    def wait(self, calls: list[Call], wait: Callable, awaited: Any, is_judged: bool = True) -> Any:
        """Unless it `is_judged`, the wait has a time limit and is never taken for a deadlock."""
        thread = threading.get_ident()
        if is_judged:
            self.by_thread[thread] = calls
        try:
            return wait(awaited)
        finally:
            self.by_thread.pop(thread, None)
            for call in calls:
                self.end(call)
            if not calls:
                self._end_those_done()

    def hand_to_future(self, work: dist.Work) -> None:
        """To take a handle's future counts as waiting for it."""
        for call in self.handles.release(work):
            self._checks.tell("on_wait", call)
            self._expect_wait(call)
            if self.open.get(call) is None:  # on a GPU, where its end is not seen
                self.end(call)

    def _expect_wait(self, call: Call) -> None:
        """DDP waits for all its buckets, and for the futures of its hooks, once backward has computed everything."""
        self._unclaimed.append(call)
        del self._unclaimed[:-_MOST_UNCLAIMED]
        backward = torch_internals.backward_pass()
        if backward not in (-1, self._backward):
            self._backward = backward
            torch_internals.after_backward(self._before_ddp_waits)

    def _before_ddp_waits(self) -> None:
        self.is_held = True  # a hook's further calls, from gloo's threads, hold this one up too
        calls = self._block_unclaimed()
        torch_internals.after_backward(lambda: self._after_ddp_waits(calls))  # which comes after DDP's own callback

    def _after_ddp_waits(self, calls: list[Call]) -> None:
        self.is_held = False
        if self._last_bucket:  # a pass's only bucket can take the short cut of repeats.py
            self._last_bucket.is_only_bucket = len(calls) == 1 and self._last_bucket.gloo is not None
        for call in calls:
            if call.signature.origin == "DDP gradients":
                self.end(call)
        if self.open:
            self._end_those_done()

    def _end_those_done(self) -> None:
        """A future's callback may have to queue for the GIL, and the rank's next work must not count as the call's."""
        for call, future in list(itertools.islice(self.open.items(), _MOST_POLLED)):
            if future and future.done():
                self.end(call)

    def _block_unclaimed(self) -> list[Call]:
        calls = self._unclaimed
        self._unclaimed = []
        self._block(calls)
        return calls

    def _block(self, calls: list[Call]) -> None:
        for call in calls:
            if math.isnan(call.blocked):
                call.blocked, call.queued_blocked, call.cpu_blocked = self._clocks.read()
                self._ring.update(call)

    def _on_dropped(self, call: Call, is_users: bool) -> None:
        self.open.pop(call, None)
        self.events += 1
        if is_users:
            self._checks.tell("on_unwaited", call)
