"""In a rank: number each call, compare it with the other ranks' before it starts, and write it down.

    hooks --on_call--> a Template says what it is --> a Call gets its number --> the checks see a sample
                       --> the ring has its row --> the agreement has its terms --> the backend makes it
    hooks --on_wait--> Waits marks the thread as waiting --> the row gets its end

`status.py` reads `counts` and `waits` from another thread, to tell whether this rank is stuck.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from types import FrameType
from typing import Any

import torch.distributed as dist

from labkit.common.frames import users_place
from labkit.watch import origins, queues, torch_internals
from labkit.watch.agreement import Agreement, Terms, digest
from labkit.watch.clocks import Clocks
from labkit.watch.handles import Groups
from labkit.watch.operators import Invocation, Payload, read_payload
from labkit.watch.record import NOBODY, POINT_TO_POINT, Call, Group, Signature
from labkit.watch.registry import debugger
from labkit.watch.repeats import Repeats
from labkit.watch.ring import Ring
from labkit.watch.stacks import Stack, snapshot
from labkit.watch.templates import Template, make_template, repeat_key
from labkit.watch.waits import Waits

_MOST_CHANNELS = 10_000  # each tag of send and recv makes one
_MOST_TEMPLATES = 10_000
_CONFLICT_SECONDS = 3.0  # NCCL's first call blocks until every rank has come, so it is never seen to be accepted
_REAL_TIMEOUT = timedelta(seconds=60)  # a wait with a shorter limit is meant to run out, so it is no deadlock

_current: "Recorder | None" = None
_paused: "Recorder | None" = None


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


def pause_from(function: Callable, *args: Any, **kwargs: Any) -> Any:
    """Call the function, and watch nothing from then until `resume_after`."""
    global _current, _paused
    result = function(*args, **kwargs)
    _current, _paused = None, _current or _paused
    return result


def resume_after(function: Callable, *args: Any, **kwargs: Any) -> Any:
    global _current, _paused
    try:
        return function(*args, **kwargs)
    finally:
        _current, _paused = _current or _paused, None


class Recorder:
    def __init__(
        self,
        rank: int,
        ring: Ring,
        agreement: Agreement | None,
        on_mismatch: Callable[[Call], None],
        on_store: Callable,
    ) -> None:
        self.rank = rank
        self.main_thread = threading.get_ident()
        self.ring = ring
        self.agreement = agreement
        self.clocks = Clocks()
        self.groups = Groups()
        self.checks = debugger.make_checks(self)
        self.waits = Waits(ring, self.clocks, self.checks)
        self.counts: dict[str, int] = {}  # calls made, by channel
        self.latest: dict[str, Call] = {}  # by channel
        self.entering: dict[int, Call] = {}  # by thread: a call that the backend has yet to return from
        self.port: int | None = None  # that the next group is asked to meet on
        self.last_frames: dict[FrameType, int] = {}  # the user's outermost, kept for the values that they return with
        self.last_stack: Stack = []
        self.last_template: Template | None = None
        self.repeats = Repeats(self)
        self._on_mismatch = on_mismatch
        self._on_store = on_store
        self._templates: dict[Hashable, Template] = {}
        self._any_source: set[tuple[Group, int]] = set()

    def begin(self) -> None:
        """A new piece of work begins: a script, a function or a cell."""
        self.ring.begin(self.rank, self.clocks.read()[1])
        self.waits.is_held = False
        self.repeats = Repeats(self)
        self.last_stack = []
        queues.forget()
        self.checks.begin()

    def end(self, returned: bool, is_last: bool) -> None:
        self.ring.end(self.rank, self.clocks.read()[1])
        self.release_frames()
        for call in self.waits.handles.unwaited(is_last and returned):
            self.checks.tell("on_unwaited", call)
        self.checks.tell("on_end", returned)

    def release_frames(self) -> None:
        """Take the values from the frames that were kept, and let go of all else that they hold."""
        if self.last_frames:
            innermost, *_ = frames = list(self.last_frames)
            linenos = self.last_frames | {innermost: innermost.f_lineno}  # its callers are shown where they called it
            self.last_stack = snapshot(frames, list(linenos.values()))
            self.last_frames = {}

    # Calls

    def on_call(self, invocation: Invocation, innermost: FrameType | None) -> Any:
        start, queued, cpu = self.clocks.read()
        thread = threading.get_ident()
        known = self.groups.lookup(invocation.group)
        caller, last_frames = origins.identify(innermost)
        if thread == self.main_thread:
            self.last_frames = last_frames

        key = repeat_key(invocation, caller)
        template, payload = self._templates.get(key), None
        if template is None:
            payload = read_payload(invocation, len(known.group.members))
            if payload.device == "meta":  # torch.compile is tracing
                return invocation.dispatch(None)[0]
            template = make_template(self.rank, invocation, payload, caller, known)
            if key and len(self._templates) < _MOST_TEMPLATES:
                self._templates[key] = template
        if template.is_bucket and key:
            invocation.buffers[0][0].labkit_template = template  # DDP sends that very tensor in every pass
        is_examined = self.checks.examines(template.sample)
        if payload is None and (is_examined or template.is_functional):
            payload = read_payload(invocation, len(known.group.members))

        call = Call(self.rank, template.signature, template.peer, template.tag, template.size, template.nbytes)
        call.start, call.cpu_start = start, cpu
        if thread == self.main_thread:
            call.queued_start = queued
            self.last_template = template
        if invocation.operator == "monitored_barrier_":
            limit = timedelta(milliseconds=invocation.options["timeout"])
            with self._blocking(call, self._terms(call, template, payload), is_judged=limit > _REAL_TIMEOUT):
                return invocation.dispatch(None)[0]
        if self.waits.is_held or not (template.is_handle or template.is_bucket or template.is_functional):
            call.blocked, call.queued_blocked, call.cpu_blocked = start, queued, cpu

        with known.ordering:
            terms = self._terms(call, template, payload)
            if is_examined:
                self.checks.tell("on_call", call, payload, terms)
            result, work = self._make(call, terms, invocation, thread)
        if call.seq:
            self.latest[template.channel] = call

        self.waits.follow(call, work, template, caller.from_python)
        if payload and template.is_functional:
            self.waits.handles.expect_wait_on(payload.outputs, call)
        elif is_examined and template.is_handle and not caller.origin:
            self.checks.tell("on_async", call, payload)
        return result

    def _terms(self, call: Call, template: Template, payload: Payload | None) -> list[Terms]:
        """Give the call its number, and list what the other ranks must agree with."""
        op, _, group = template.signature[:3]
        if op == "recv" and call.peer == NOBODY:
            self._any_source.add((group, call.tag))
        if not template.channel or not self._number(call, template.channel):
            return []
        if op == "recv" and (group, call.tag) in self._any_source:
            return []  # which message it gets is a matter of timing
        call.terms = template.terms
        terms = [(template.channel_digest, call.seq, call.terms)]
        if payload and payload.splits:
            call.detail = "sends {}, expects {}".format(*payload.splits)
            for other, sent, expected in zip(group.members, *payload.splits):
                if other != self.rank:
                    terms.append((digest((group.key, self.rank, other)), call.seq, digest(sent)))
                    terms.append((digest((group.key, other, self.rank)), call.seq, digest(expected)))
        return terms

    def _number(self, call: Call, channel: str) -> bool:
        count = self.counts.get(channel, 0)
        if not count and len(self.counts) >= _MOST_CHANNELS:
            self.groups.all_paired = False
            return False
        call.seq = self.counts[channel] = count + 1
        return True

    def _make(self, call: Call, terms: list[Terms], invocation: Invocation, thread: int) -> tuple[Any, Any]:
        """Hand the call to the backend, unless it differs from another rank's."""
        self.waits.begin(call)  # first, since gloo may abort the process at once
        try:
            if self._is_in_conflict(terms, accepted=False):
                _try_arguments(call, invocation)  # a call that torch rejects is no mismatch
                self._stop_at(call)
            self.entering[thread] = call  # NCCL's barrier, and a group's first call, spin here until all have come
            made = invocation.dispatch(None)
        except BaseException:
            self._withdraw(call, terms)
            raise
        finally:
            self.entering.pop(thread, None)
        if self.agreement:
            self.agreement.settle(self.rank, terms, accepted=True)
        return made

    def _is_in_conflict(self, terms: list[Terms], accepted: bool) -> bool:
        if self.agreement is None:
            return False
        conflict = self.agreement.post(self.rank, terms, accepted)
        if conflict:
            patience = time.monotonic() + _CONFLICT_SECONDS
            while conflict and not conflict.accepted and time.monotonic() < patience:
                time.sleep(0.001)
                conflict = self.agreement.post(self.rank, terms, accepted)
        return conflict is not None

    def _stop_at(self, call: Call) -> None:
        self._on_mismatch(call)
        threading.Event().wait()

    def _withdraw(self, call: Call, terms: list[Terms]) -> None:
        if self.agreement:
            self.agreement.settle(self.rank, terms, accepted=False)
        self.waits.open.pop(call, None)
        if call.seq:
            self.counts[call.channel] -= 1
        self.ring.withdraw(call)

    @contextmanager
    def _blocking(self, call: Call, terms: list[Terms], is_judged: bool = True) -> Iterator[None]:
        """For a call that has no handle, and ends with the block."""
        call.blocked, call.queued_blocked, call.cpu_blocked = call.start, call.queued_start, call.cpu_start
        self.waits.begin(call)
        if self._is_in_conflict(terms, accepted=True):
            self._stop_at(call)
        if is_judged:
            self.waits.by_thread[threading.get_ident()] = [call]
        try:
            yield
        finally:
            self.waits.by_thread.pop(threading.get_ident(), None)
            self.waits.end(call)

    def on_wait(self, wait: Callable, awaited: Any, *args: Any, **kwargs: Any) -> Any:
        """`awaited` is a handle, a future, or the results of functional collectives."""
        if type(awaited) is dist.Work and awaited in self.repeats.under_way:
            return self.repeats.finish_later(awaited)
        limit = args[0] if args else kwargs.get("timeout")
        is_judged = not (isinstance(limit, timedelta) and timedelta(0) < limit <= _REAL_TIMEOUT)
        calls = self.waits.claim(awaited)

        def wait_and_find_sender(awaited: Any) -> Any:
            result = wait(awaited, *args, **kwargs)
            for call in calls:
                if call.peer == NOBODY and call.op == "recv":
                    call.peer = call.group.members[torch_internals.source_of(awaited)]
                    self._number(call, call.channel)
            return result

        return self.waits.wait(calls, wait_and_find_sender, awaited, is_judged)

    def on_future(self, get_future: Callable, work: dist.Work) -> Any:
        future = get_future(work)
        self.waits.hand_to_future(work)
        return future

    def on_poll(self, is_completed: Callable, work: dist.Work) -> bool:
        is_done = is_completed(work)
        for call in self.waits.claim(work) if is_done else ():
            self.waits.end(call)
        return is_done

    # Groups

    def on_new_group(self, make: Callable, *args: Any, **kwargs: Any) -> Any:
        name, members, own_place, store = torch_internals.new_group_arguments(make, *args, **kwargs)
        if len(members) > 1 and not dist.is_initialized():
            self._on_store(store)
        self._templates.clear()
        self.repeats.forget()
        if threading.get_ident() == self.main_thread:
            _, self.last_frames = origins.identify(sys._getframe(1))
        group = self.groups.announce(self.rank, name, members, own_place)
        port = self.port
        self.port = None
        if group is None:
            return make(*args, **kwargs)
        signature = Signature("new_group" if dist.is_initialized() else "init_process_group", users_place(), group)
        call = Call(self.rank, signature)
        call.start, call.queued_start, call.cpu_start = self.clocks.read()
        terms = []
        if self._number(call, call.channel) and not self.groups.renumbered:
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
        self.groups.left.add(self.groups.lookup(group).group.key)
        self._templates.clear()
        self.release_frames()
        return shutdown(group)


def _try_arguments(call: Call, invocation: Invocation) -> None:
    if call.signature.device != "cpu":
        return
    if call.op in POINT_TO_POINT:
        tensor = invocation.buffers[0][0]
        if not tensor.is_sparse and tensor.is_contiguous():
            return  # gloo takes these, and would block while it tried to connect
    torch_internals.try_arguments(invocation.group, invocation.dispatch)
