"""In a rank: number each call, compare it with the other ranks' before it starts, and write it down."""

import itertools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from labkit.common.frames import users_place
from labkit.watch import origins, torch_internals
from labkit.watch.agreement import Agreement, Terms, digest
from labkit.watch.handles import Groups, Handles
from labkit.watch.operators import FAMILY, Payload, read_payload
from labkit.watch.record import NOBODY, Call, Group, Signature
from labkit.watch.registry import debugger
from labkit.watch.ring import Ring

_MOST_CHANNELS = 10_000  # each tag of send and recv makes one
_MOST_POLLED = 256
_CONFLICT_SECONDS = 3.0  # NCCL's first call blocks until every rank has come, so it is never seen to be accepted
_REAL_TIMEOUT = timedelta(seconds=60)  # a wait with a shorter limit is meant to run out, so it is no deadlock
_SCHEDSTAT = "/proc/thread-self/schedstat"

_current: "Recorder | None" = None


def start(
    rank: int,
    ring: Ring,
    agreement: Agreement | None = None,
    on_mismatch: Callable[[Call], None] = lambda _: None,
    *,
    checked: bool = True,
    ignore: Collection[str] = (),
    drift_every_step: bool = False,
    on_store: Callable[[dist.Store], None] = lambda _: None,
) -> "Recorder":
    """Watch this process from now on.

    With an `agreement` that the ranks share, a call that differs is given to `on_mismatch` and never made.
    `on_store` gets the store that the ranks meet in, before they do.
    """
    global _current
    _current = recorder = Recorder(rank, ring, agreement, on_mismatch, on_store)
    if checked:
        recorder.checks.start(ignore, drift_every_step)
    recorder.begin()
    return recorder


def current_recorder() -> "Recorder | None":
    return _current


def stop() -> None:
    """Watch this process no longer."""
    global _current
    _current = None


os.register_at_fork(after_in_child=stop)


class Recorder:
    def __init__(
        self,
        rank: int,
        ring: Ring,
        agreement: Agreement | None,
        on_mismatch: Callable[[Call], None],
        on_store: Callable,
    ) -> None:
        self.rank, self.ring, self.agreement = rank, ring, agreement
        self.groups, self.handles, self.checks = Groups(), Handles(on_dropped=self._dropped), debugger.make_checks(self)
        self.counts: dict[str, int] = {}  # calls made, by channel
        self.latest: dict[str, Call] = {}  # by channel
        self.open: dict[Call, Any] = {}  # calls not known to have ended, oldest first, with their futures if any
        self.waiting: dict[int, Call | None] = {}  # by thread; None if it is not known for which call
        self.events = 0
        self.port: int | None = None
        self._on_mismatch, self._on_store, self._main = on_mismatch, on_store, threading.get_ident()
        self._any_source: set[tuple[Group, int]] = set()
        self._unseen_waits: list[Call] = []  # C++ or a future will wait for these, and not say for which
        self._backward, self._is_held = -1, False
        self._schedstat = os.open(_SCHEDSTAT, os.O_RDONLY) if os.path.exists(_SCHEDSTAT) else None
        self._cpu_clock = None if self._schedstat is None else time.pthread_getcpuclockid(self._main)

    def begin(self) -> None:
        """A new piece of work begins: a script, a function or a cell."""
        self.ring.begin(self.rank, self._queued())
        self._is_held = False
        self.checks.begin()

    def end(self, returned: bool, is_last: bool) -> None:
        self.ring.end(self.rank, self._queued())
        for call in self.handles.unwaited(is_last and returned):
            self.checks.tell("on_unwaited", call)
        self.checks.tell("on_end", returned)

    def on_call(self, invocation: torch_internals.Invocation, caller: FrameType) -> Any:
        start, queued, cpu = self._clocks()
        group, ordering = self.groups.lookup(invocation.group)
        payload = read_payload(invocation.operator, invocation.buffers, invocation.options, len(group.members))
        if payload.device == "meta":  # torch.compile is tracing
            return invocation.dispatch(invocation.boxed_group)
        place, origin, from_python = origins.trace_call(caller)
        signature = Signature(payload.op, place, group, payload.dtype, payload.reduce_op, origin, payload.device)
        peer = group.members[payload.peer] if payload.peer in range(len(group.members)) else NOBODY  # type: ignore[index]
        call = Call(self.rank, signature, peer, payload.tag, payload.size, payload.nbytes, start=start, cpu_start=cpu)
        call.queued_start = queued if threading.get_ident() == self._main else math.nan
        if payload.op == "monitored_barrier":
            limit = timedelta(milliseconds=invocation.options["timeout"])
            with self._blocking(call, self._terms(call, payload), judged=limit > _REAL_TIMEOUT):
                return invocation.dispatch(invocation.boxed_group)

        is_async = invocation.options.get("async_op", True) and not origins.is_blocking_message(caller)
        is_functional = is_async and not from_python and not origin.startswith("DDP")
        is_bucket = not from_python and origin == "DDP gradients"
        if self._is_held or not (is_bucket or is_functional or (is_async and from_python)):
            call.blocked, call.queued_blocked, call.cpu_blocked = start, queued, cpu
        with ordering:  # threads must enter gloo in the order in which their calls are numbered
            terms = self._terms(call, payload)
            is_examined = self.checks.examines((place, payload.op, payload.size, payload.is_flat))
            if is_examined:
                self.checks.tell("on_call", call, payload, terms)
            self._open(call)  # first, since gloo may abort the process at once
            try:
                if self._is_in_conflict(terms, accepted=False):
                    if payload.device == "cpu":
                        torch_internals.try_arguments(invocation)  # a call that torch rejects is no mismatch
                    self._stop_at(call)
                result = invocation.dispatch(invocation.boxed_group)
            except BaseException:
                self._withdraw(call, terms)
                raise
            if self.agreement:
                self.agreement.settle(self.rank, terms, accepted=True)
        if call.seq:
            self.latest[call.channel] = call
        self._follow(call, torch_internals.work_of(result), from_python, is_async)
        if is_bucket:
            self._will_be_waited_for(call)
        elif is_functional:
            self.handles.expect_wait_on(payload.outputs, call)
        elif is_examined and is_async and from_python and not origin:
            self.checks.tell("on_async", call, payload)
        return result

    def _clocks(self) -> tuple[float, float, float]:
        """The time, and how long the main thread has queued for a core and run on one."""
        return time.monotonic(), self._queued(), 0.0 if self._cpu_clock is None else time.clock_gettime(self._cpu_clock)

    def _queued(self) -> float:
        """Seconds that the main thread has waited for a core. Take them off, and it might have had one to itself."""
        return 0.0 if self._schedstat is None else int(os.pread(self._schedstat, 64, 0).split()[1]) / 1e9

    def _terms(self, call: Call, payload: Payload) -> list[Terms]:
        """Give the call its number, and list what the other ranks must agree with."""
        group = call.group
        if payload.op == "recv" and payload.peer is None:
            self._any_source.add((group, call.tag))
            return []
        if not group.key or not self._number(call):
            return []
        if payload.op == "recv" and (group, call.tag) in self._any_source:
            return []  # which message it gets is a matter of timing
        family = FAMILY.get(payload.op, payload.op)
        root = None if family == "message" else call.peer
        call.terms = digest((family, payload.dtype, payload.agreed_size, payload.reduce_op, root))
        terms = [(digest(call.channel), call.seq, call.terms)]
        if payload.splits:
            call.detail = "sends {}, expects {}".format(*payload.splits)
            for other, sent, expected in zip(group.members, *payload.splits):
                if other != self.rank:
                    terms.append((digest((group.key, self.rank, other)), call.seq, digest(sent)))
                    terms.append((digest((group.key, other, self.rank)), call.seq, digest(expected)))
        return terms

    def _number(self, call: Call) -> bool:
        channel = call.channel
        if channel not in self.counts and len(self.counts) >= _MOST_CHANNELS:
            self.groups.all_paired = False
            return False
        call.seq = self.counts[channel] = self.counts.get(channel, 0) + 1
        return True

    def _is_in_conflict(self, terms: list[Terms], accepted: bool) -> bool:
        if self.agreement is None:
            return False
        patience = time.monotonic() + _CONFLICT_SECONDS
        while conflict := self.agreement.post(self.rank, terms, accepted):
            if conflict.accepted or time.monotonic() > patience:
                return True
            time.sleep(0.001)
        return False

    def _open(self, call: Call) -> None:
        self.open[call] = None
        self.events += 1
        self.ring.add(call)

    def _stop_at(self, call: Call) -> None:
        self._on_mismatch(call)
        threading.Event().wait()

    def _withdraw(self, call: Call, terms: list[Terms]) -> None:
        if self.agreement:
            self.agreement.settle(self.rank, terms, accepted=False)
        self.open.pop(call, None)
        if call.seq:
            self.counts[call.channel] -= 1
        self.ring.withdraw(call)

    def _follow(self, call: Call, work: dist.Work | None, from_python: bool, is_async: bool) -> None:
        """Arrange to learn when the call ends."""
        if work is None:
            self._end(call)
            return
        future = torch_internals.future_of(work) if is_async or not from_python else None
        if future:
            self.open[call] = future
            future.add_done_callback(lambda _: self._end(call))
        if from_python or not future:
            self.handles.hold(work, call, is_users=from_python and not call.origin)

    def _will_be_waited_for(self, call: Call) -> None:
        """DDP waits for all its buckets, and for the futures of its hooks, once backward has computed everything."""
        self._unseen_waits[:] = *self._unseen_waits[-1000:], call
        if (backward := torch_internals.backward_pass()) not in (-1, self._backward):
            self._backward = backward
            torch_internals.after_backward(self._hold_after_backward)

    def _hold_after_backward(self) -> None:
        self._is_held = True  # a hook's further calls, from gloo's threads, hold this one up too
        self._block(*self._take_unseen_waits())
        torch_internals.after_backward(self._resume)  # which comes after DDP's own callback

    def _resume(self) -> None:
        self._is_held = False
        self._end_those_done()

    def _end_those_done(self) -> None:
        """A future's callback may have to queue for the GIL, and the rank's next work must not count as the call's."""
        for call, future in list(itertools.islice(self.open.items(), _MOST_POLLED)):
            if future and future.done():
                self._end(call)

    def _take_unseen_waits(self) -> list[Call]:
        calls, self._unseen_waits = self._unseen_waits, []
        return calls

    def _block(self, *calls: Call) -> None:
        for call in calls:
            if math.isnan(call.blocked):
                call.blocked, call.queued_blocked, call.cpu_blocked = self._clocks()
                self.ring.update(call)

    def _end(self, call: Call) -> None:
        clocks = self._clocks() if call in self.open else None
        if clocks and math.isnan(call.end):  # another thread may have come first meanwhile
            call.end, call.queued_end, call.cpu_end = clocks
            self.ring.update(call)
            self.open.pop(call, None)
            self.events += 1

    def _dropped(self, call: Call, is_users: bool) -> None:
        self.open.pop(call, None)
        self.events += 1
        if is_users:
            self.checks.tell("on_unwaited", call)

    @contextmanager
    def _blocking(self, call: Call, terms: list[Terms], judged: bool = True) -> Iterator[None]:
        call.blocked, call.queued_blocked, call.cpu_blocked = call.start, call.queued_start, call.cpu_start
        self._open(call)
        if self._is_in_conflict(terms, accepted=True):
            self._stop_at(call)
        if judged:
            self.waiting[threading.get_ident()] = call
        try:
            yield
        finally:
            self.waiting.pop(threading.get_ident(), None)
            self._end(call)

    def on_wait(self, wait: Callable, awaited: Any, *args: Any, **kwargs: Any) -> Any:
        """`awaited` is a handle, a future, or the result of a functional collective."""
        call, thread = self.handles.release(awaited), threading.get_ident()
        if call is not None:
            if call.blocked != call.start:  # or else it was never in flight beside the user's code
                self._block(call)
                self.checks.tell("on_wait", call)
        elif thread == self._main and isinstance(awaited, torch._C.Future):
            self._block(*self._take_unseen_waits())
        limit = args[0] if args else kwargs.get("timeout")
        if not (isinstance(limit, timedelta) and timedelta(0) < limit <= _REAL_TIMEOUT):
            self.waiting[thread] = call
        try:
            result = wait(awaited, *args, **kwargs)
            if call is not None and call.peer == NOBODY and call.op == "recv":
                call.peer = call.group.members[torch_internals.source_of(awaited)]
                self._number(call)
            return result
        finally:
            self.waiting.pop(thread, None)
            if call is None:
                self._end_those_done()
            else:
                self._end(call)

    def on_future(self, get_future: Callable, work: dist.Work) -> Any:
        future = get_future(work)
        if call := self.handles.release(work):
            self.checks.tell("on_wait", call)
            self._will_be_waited_for(call)
        return future

    def on_poll(self, is_completed: Callable, work: dist.Work) -> bool:
        done = is_completed(work)
        if done and (call := self.handles.release(work)):
            self._block(call)
            self.checks.tell("on_wait", call)
            self._end(call)
        return done

    def on_new_group(self, make: Callable, *args: Any, **kwargs: Any) -> Any:
        name, members, own_place, store = torch_internals.new_group_arguments(make, *args, **kwargs)
        if len(members) > 1 and not dist.is_initialized():
            self._on_store(store)
        group, port, self.port = self.groups.announce(self.rank, name, members, own_place), self.port, None
        if group is None:
            return make(*args, **kwargs)
        signature = Signature("new_group" if dist.is_initialized() else "init_process_group", users_place(), group)
        call = Call(self.rank, signature)
        call.start, call.queued_start, call.cpu_start = self._clocks()
        terms = []
        if self._number(call) and not self.groups.renumbered:
            call.terms = digest((members, port))
            terms.append((digest(call.channel), call.seq, call.terms))
        if port:  # no two processes may take the same rank
            call.detail = f"port {port}, as rank {own_place}"
            terms.append((digest((call.channel, port, own_place)), call.seq, os.getpid()))
        try:
            with self._blocking(call, terms):
                made, store = make(*args, **kwargs)
        except BaseException:
            self._withdraw(call, terms)
            raise
        self.groups.keep(made)
        return made, store

    def on_shutdown(self, shutdown: Callable, group: dist.ProcessGroup) -> Any:
        """NCCL blocks here until the others come too, so this is where a rank that skipped a call is found."""
        self.groups.left.add(self.groups.lookup(group)[0].key)
        return shutdown(group)


@contextmanager
def span(name: str) -> Iterator[None]:
    """Label a stretch of this rank's timeline. Does nothing outside a watched rank."""
    recorder = _current
    if recorder is None:
        yield
        return
    signature = Signature(str(name)[:200], users_place(sys._getframe(2)), kind="span")
    row = Call(recorder.rank, signature)
    row.start, row.queued_start, row.cpu_start = recorder._clocks()
    recorder.ring.add(row)
    try:
        yield
    finally:
        row.end, row.queued_end, row.cpu_end = recorder._clocks()
        recorder.ring.update(row)
