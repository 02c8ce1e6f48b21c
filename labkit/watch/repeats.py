"""A short cut for a call that a loop makes again and again. It loses nothing of the record.

    DDP's only bucket --> our kernel --+-- seen before? --> launch: its number, the agreement, its row, gloo
    timed.py --------------------------+                    finish: the wait, and its end
                                       +-- otherwise -----> the recorder, whose Template serves next time

In a training step the recorder's code has always left the cache, so its cost follows the number of lines that it runs
through. Here that is very few.
"""

import functools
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
from labkit.watch.record import Call, Signature
from labkit.watch.ring import Ring
from labkit.watch.templates import Template

MOST_REPEATS = 10_000
_NAN = math.nan


class Repeat(NamedTuple):
    """A call that has been made before, from one place."""

    template: Template
    signature: Signature
    row: tuple[int, ...]  # the columns before its seq


Reading = tuple[float, float, float]  # of the clocks
Made = tuple[Repeat, int, int, Reading]  # a call, with its seq, its index and its start


class Repeats:
    """Those of one piece of work, in the main thread."""

    def __init__(self, recorder: Any) -> None:
        self.under_way: dict[dist.Work, Made] = {}
        self._recorder = recorder
        self._ring: Ring = recorder.ring
        self._clocks: Clocks = recorder.clocks
        self._counts: dict[str, int] = recorder.counts
        self._agreement: Agreement | None = recorder.agreement
        self._main = threading.get_ident()
        self._wait = dist.Work.wait.__wrapped__  # type: ignore[attr-defined]
        self._sum = dist.AllreduceOptions()
        self._known: dict[tuple[Template, Caller], Repeat] = {}
        self._latest: Made | None = None
        self._awaited: Made | None = None

    def latest(self) -> list[Call]:
        """The last call that came this way, if any has."""
        return self._as_calls(self._latest)

    def open(self) -> list[Call]:
        return self._as_calls(*self.under_way.values())

    def awaited(self) -> list[Call]:
        return self._as_calls(self._awaited)

    def _as_calls(self, *made: Made | None) -> list[Call]:
        calls = []
        for own in filter(None, made):
            (template, signature, _), seq, index, (start, _, _) = own
            # timed.py knows a call by its line alone, which may be reached in several ways.
            if own is self._awaited:
                signature = signature._replace(place=users_place(sys._current_frames()[self._main]))
            numbers = template.peer, 0, template.size, template.nbytes, seq, template.terms
            calls.append(Call(self._recorder.rank, signature, *numbers, start=start, index=index))
        return calls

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
            row = self._ring.number(signature), template.peer, 0, template.size, template.nbytes
            repeat = self._known[template, caller] = Repeat(template, signature, row)
        return repeat

    def only_bucket(self, tensor: torch.Tensor) -> Repeat | None:
        """If DDP is sending this tensor, and sent nothing else in its last pass."""
        template = getattr(tensor, "labkit_template", None)
        is_free = not self.under_way and threading.get_ident() == self._main
        if template and template.is_only_bucket and is_free and torch_internals.backward_pass() != -1:
            return self.from_here(template)
        return None

    def send_bucket(self, tensors: list[torch.Tensor]) -> Any:
        """In the place of the operator: what that gives, or None if the call is left to the recorder."""
        repeat = self.only_bucket(tensors[0])
        work = repeat and self.launch(repeat, Agreement.post, repeat.template.gloo.allreduce, tensors, self._sum)
        if not work:
            return None
        torch_internals.after_backward(functools.partial(self._before_ddp_waits, work))
        return tensors, work.boxed()

    def _before_ddp_waits(self, work: dist.Work) -> None:
        try:
            self.finish_later(work)
        except RuntimeError:  # DDP's own wait raises it
            return

    def launch(self, repeat: Repeat, post: Callable, begin: Callable, *args: Any) -> dist.Work | None:
        """Begin the call with a method of gloo's. None if it differs from another rank's, or its group is old."""
        template, _, row = repeat
        started = start, queued, cpu = self._clocks.read()
        with template.ordering:
            seq = self._counts.get(template.channel, 0) + 1
            terms = [(template.channel_digest, seq, template.terms)]
            if seq == 1 or (self._agreement and post(self._agreement, self._recorder.rank, terms, True)):
                return None
            self._counts[template.channel] = seq
            self._recorder.waits.events += 1
            index = self._ring.add_row(
                *row, seq, template.terms, start, _NAN, _NAN, queued, _NAN, _NAN, cpu, _NAN, _NAN
            )
            self._latest = repeat, seq, index, started
            work = begin(*args)
        self.under_way[work] = self._latest
        return work

    def finish_later(self, work: dist.Work) -> bool:
        """Wait for a call that has gone on beside other work."""
        _, _, index, started = self.under_way[work]
        blocked = self._clocks.read()
        self._ring.set_times(index, started, blocked, (_NAN, _NAN, _NAN))  # the wait may never end
        return self.finish(work, blocked)

    def finish(self, work: dist.Work, blocked: Reading | None = None) -> bool:
        """Wait for the call, which the rank has been `blocked` in since then, or else since its start."""
        self._awaited = _, _, index, started = self.under_way[work]
        try:
            return self._wait(work)
        finally:
            self._awaited = None
            del self.under_way[work]
            self._ring.set_times(index, started, blocked or started, self._clocks.read())
