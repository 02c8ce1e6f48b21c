"""A short cut for a call that a loop makes again and again. It loses nothing of the record.

    DDP's only bucket --> our kernel --+-- seen before? --> _launch: its number, the agreement, its row, gloo
    timed.py --------------------------+                    _finish: the wait, and its end
                                       +-- otherwise -----> the recorder, whose Template serves next time

In a training step the recorder's code has always left the cache, so its cost follows the number of lines that it runs
through. Here that is very few.
"""

import math
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from labkit.common.frames import users_place
from labkit.watch import torch_internals
from labkit.watch.agreement import Agreement
from labkit.watch.clocks import Clocks
from labkit.watch.origins import Caller, identify
from labkit.watch.record import NOBODY, Call, Signature
from labkit.watch.ring import Ring
from labkit.watch.templates import Template

MOST_REPEATS = 10_000
_NAN = math.nan


class Repeat(NamedTuple):
    """A call that has been made before, from one place."""

    template: Template
    signature: Signature
    row: tuple[int, ...]  # the columns before its seq


class Repeats:
    """Those of one piece of work, in the main thread. Only one is under way at a time."""

    def __init__(self, recorder: Any) -> None:
        self.is_waiting = False
        self._recorder = recorder
        self._ring: Ring = recorder.ring
        self._clocks: Clocks = recorder.clocks
        self._counts: dict[str, int] = recorder.counts
        self._agreement: Agreement | None = recorder.agreement
        self._main = threading.get_ident()
        self._wait = dist.Work.wait.__wrapped__  # type: ignore[attr-defined]
        self._sum = dist.AllreduceOptions()
        self._known: dict[tuple[Template, Caller], Repeat] = {}
        self._latest: tuple[Repeat, int, int, tuple[float, float, float]] | None = None  # its seq, index and start
        self._work: Any = None  # its handle, until it has ended

    def latest(self) -> list[Call]:
        """The last call that came this way, if any has."""
        if self._latest is None:
            return []
        (template, signature, _), seq, index, (start, _, _) = self._latest
        if self.is_waiting:  # timed.py knows a call by its line alone, which may be reached in several ways
            signature = signature._replace(place=users_place(sys._current_frames()[self._main]))
        call = Call(self._recorder.rank, signature, size=template.size, nbytes=template.nbytes, index=index)
        call.seq, call.terms, call.start = seq, template.terms, start
        return [call]

    def open(self) -> list[Call]:
        return self.latest() if self._work else []

    def forget(self) -> None:
        self._known.clear()

    def from_here(self, template: Template) -> Repeat:
        """The call of this template, as made from the present stack."""
        caller, self._recorder.last_frames = identify(sys._getframe(2))
        repeat = self._known.get((template, caller))
        if repeat is None:
            if len(self._known) >= MOST_REPEATS:
                self.forget()
            signature = template.signature._replace(place=caller.place)
            row = self._ring.number(signature), NOBODY, 0, template.size, template.nbytes
            repeat = self._known[template, caller] = Repeat(template, signature, row)
        return repeat

    def only_bucket(self, tensor: torch.Tensor) -> Repeat | None:
        """If DDP is sending this tensor, and sent nothing else in its last pass."""
        template = getattr(tensor, "labkit_template", None)
        if template and template.is_only_bucket and self._is_free() and torch_internals.backward_pass() != -1:
            return self.from_here(template)
        return None

    def send_bucket(self, tensors: list[torch.Tensor]) -> Any:
        """In the place of the operator: what that gives, or None if the call is left to the recorder."""
        repeat = self.only_bucket(tensors[0])
        if not (repeat and self._launch(repeat, Agreement.post, repeat.template.gloo.allreduce, tensors, self._sum)):
            return None
        torch_internals.after_backward(self._before_ddp_waits)
        return tensors, self._work.boxed()

    def _before_ddp_waits(self) -> None:
        assert self._latest
        _, _, index, started = self._latest
        blocked = self._clocks.read()
        self._ring.set_times(index, started, blocked, (_NAN, _NAN, _NAN))  # the wait may never end
        try:
            self._finish(blocked)
        except RuntimeError:  # DDP's own wait raises it
            return

    def make(self, repeat: Repeat, begin: Callable, *args: Any) -> bool:
        """Make the call with a method of gloo's, and wait for it. False if it is left to the recorder."""
        is_made = self._is_free() and self._launch(repeat, Agreement.post_without_lock, begin, *args)
        if is_made:
            self._finish()
        return is_made

    def _is_free(self) -> bool:
        return not self._work and threading.get_ident() == self._main

    def _launch(self, repeat: Repeat, post: Callable, begin: Callable, *args: Any) -> bool:
        """False if the call differs from another rank's, or its group is from before this recorder."""
        template, _, row = repeat
        started = start, queued, cpu = self._clocks.read()
        with template.ordering:
            seq = self._counts.get(template.channel, 0) + 1
            terms = [(template.channel_digest, seq, template.terms)]
            if seq == 1 or (self._agreement and post(self._agreement, self._recorder.rank, terms, True)):
                return False
            self._counts[template.channel] = seq
            self._recorder.waits.events += 1
            index = self._ring.add_row(
                *row, seq, template.terms, start, _NAN, _NAN, queued, _NAN, _NAN, cpu, _NAN, _NAN
            )
            self._latest = repeat, seq, index, started
            self._work = begin(*args)
        return True

    def _finish(self, blocked: tuple[float, float, float] | None = None) -> None:
        """Wait for the call, which the rank has been `blocked` in since then, or else since its start."""
        assert self._latest
        _, _, index, started = self._latest
        self.is_waiting = True
        try:
            self._wait(self._work)
        finally:
            self.is_waiting = False
            self._work = None
            self._ring.set_times(index, started, blocked or started, self._clocks.read())
