"""A short cut for a loop that is being timed: an all_reduce that has been seen before is only counted and timed.

    dist.all_reduce --> ProcessGroup.allreduce --+-- seen before? --> a row, two readings of the clocks, and gloo
    DDP's only bucket ------------> our kernel --+-- otherwise -----> the recorder, whose Template serves next time

In a training step the recorder's code has always left the cache, so its cost follows the number of functions that it
runs through. Here that is very few. The record stays whole, and a hang or a mismatch is still diagnosed.
"""

import math
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from labkit.common import patches
from labkit.common.torch_internals import never_compiled
from labkit.watch import torch_internals
from labkit.watch.origins import stack_key
from labkit.watch.record import NOBODY, Call
from labkit.watch.recorder import Recorder
from labkit.watch.templates import Template

_MOST_KNOWN = 10_000
_NAN = math.nan


class Repeats:
    """It is in force from when it is made until `close()`."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._main = threading.get_ident()
        self._known: dict[tuple, tuple[Template, int, Any]] = {}  # with its signature's number, and its backend
        self._waiting: tuple[Template, int, float, int] | None = None  # with the call's seq, start and index
        self._wait = dist.Work.wait.__wrapped__  # type: ignore[attr-defined]
        self._patch = patches.replace(dist.ProcessGroup, "allreduce", self._short_cut)
        recorder.repeats = self

    def close(self) -> None:
        self._recorder.repeats = None
        self._patch.undo()

    def waiting_in(self) -> list[Call]:
        """The call that the main thread is waiting in, if it came this way."""
        waiting = self._waiting
        if waiting is None:
            return []
        template, seq, start, index = waiting
        call = Call(self._recorder.rank, template.signature, size=template.size, nbytes=template.nbytes, index=index)
        call.seq, call.terms, call.start, call.blocked = seq, template.terms, start, start
        return [call]

    def _short_cut(self, allreduce: Callable) -> Callable:
        def hook(group: dist.ProcessGroup, tensors: Any, *args: Any, **kwargs: Any) -> Any:
            options: Any = args[0] if args else None
            is_blocking = type(options) is dist.AllreduceOptions and not options.asyncOp and len(tensors) == 1
            if not is_blocking or not _is_plain(tensors[0]) or threading.get_ident() != self._main:
                return allreduce(group, tensors, *args, **kwargs)
            key = stack_key(sys._getframe(1)), group, tensors[0].dtype, tensors[0].numel(), options.reduceOp.op
            known = self._known.get(key)
            if known and self._repeat(known, known[2].allreduce, tensors, options):
                return None  # as a backend does that has waited by itself
            work = allreduce(group, tensors, *args, **kwargs)
            self._learn(key, torch_internals.gloo_of(group))
            return work

        return never_compiled(hook)

    def around_kernel(self, kernel: Callable, redispatch: Callable, keyset: Any, tensors: list, *args: Any) -> Any:
        """DDP waits for its only bucket as soon as it has sent it, so that wait may as well be here."""
        if len(tensors) != 1 or not _is_plain(tensors[0]) or threading.get_ident() != self._main:
            return kernel(keyset, tensors, *args)
        key = stack_key(sys._getframe(1)), tensors[0].data_ptr(), tensors[0].numel()  # a bucket keeps its memory
        known = self._known.get(key)
        result = known and known[0].is_only_bucket and self._repeat(known, redispatch, keyset, tensors, *args)
        if not result:
            result = kernel(keyset, tensors, *args)
            template = self._recorder.last_template
            if template and template.is_bucket:
                self._learn(key, None)
        return result

    def _learn(self, key: tuple, backend: Any) -> None:
        template = self._recorder.last_template
        if template and template.channel and template.on_gloo and len(self._known) < _MOST_KNOWN:
            self._known[key] = template, self._recorder.ring.number(template.signature), backend

    def _repeat(self, known: tuple[Template, int, Any], make: Callable, *args: Any) -> Any:
        """Make the call and wait for it. If another rank's call differs, give None and leave it to the recorder."""
        template, signature, _ = known
        recorder = self._recorder
        start, queued, cpu = recorder.clocks.read()
        seq = recorder.counts[template.channel] + 1
        terms = template.channel_digest, seq, template.terms
        if recorder.agreement and not recorder.agreement.post_without_lock(recorder.rank, terms):
            return None
        recorder.counts[template.channel] = seq
        recorder.waits.events += 1
        row = signature, NOBODY, 0, template.size, template.nbytes, seq, template.terms
        index = recorder.ring.add_row(*row, start, start, _NAN, queued, queued, _NAN, cpu, cpu, _NAN)
        self._waiting = template, seq, start, index
        try:
            made = make(*args)
            self._wait(torch_internals.work_of(made) if type(made) is tuple else made)
            return made
        finally:
            self._waiting = None
            end, queued_end, cpu_end = recorder.clocks.read()
            recorder.ring.set_row(index, *row, start, start, end, queued, queued, queued_end, cpu, cpu, cpu_end)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether the dispatcher has nothing to do for it."""
    return type(tensor) is torch.Tensor and tensor.is_cpu and not (tensor.requires_grad or tensor.is_sparse)
