"""While a loop is being timed, its commonest calls go straight to gloo, by the short cut of repeats.py.

    dist.all_reduce, dist.barrier --> torch's Python --> the dispatcher --> the recorder --> gloo     at first
    dist.all_reduce, dist.barrier --> Repeats.make ----------------------------------------> gloo     from then on
    DDP's only bucket --> a comm hook --> Repeats.make ------------------------------------> gloo

Any kernel in Python costs a small step a tenth of its time. What is passed over here costs about as much as the short
cut does, so the loop takes about as long as it would unwatched. No profiler or mode sees these calls, so only `train`
does this.
"""

import functools
import sys
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_compiling
from torch.nn.parallel import DistributedDataParallel

from labkit.common import patches
from labkit.common.torch_internals import never_compiled
from labkit.watch import torch_internals
from labkit.watch.recorder import Recorder
from labkit.watch.repeats import MOST_REPEATS

_address = object.__hash__  # as good as id(), which would call every audit hook


class _Lines(dict[tuple, tuple]):
    """For each line that has made a call: its Repeat, gloo's method and options, and what the key has addresses of."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def learn(self, key: tuple, frame: FrameType, method: str, options: Any, op: Any = None) -> None:
        """From the call that has just gone the long way, if the frame's line is the one that the record has for it."""
        template, self._recorder.last_template = self._recorder.last_template, None
        is_this_line = template and template.signature.place[:2] == (frame.f_code.co_filename, frame.f_lineno)
        if template and template.gloo and is_this_line and len(self) < MOST_REPEATS:
            repeat = self._recorder.repeats.from_here(template)
            self[key] = repeat, getattr(template.gloo, method), options, (frame.f_code, op)


def shorten_all_reduce(recorder: Recorder) -> patches.Patch:
    """Until it is undone. A call that names its group or is asynchronous goes the long way."""
    lines = _Lines(recorder)
    all_reduce = dist.all_reduce

    def hook(tensor: Any, op: Any = dist.ReduceOp.SUM, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or args or kwargs or type(tensor) is not torch.Tensor or recorder.groups.left:
            return all_reduce(tensor, op, *args, **kwargs)
        frame = sys._getframe(1)
        kind = tensor.dtype, tensor.numel(), tensor.is_cpu, tensor.is_sparse, tensor.requires_grad
        key = _address(frame.f_code), frame.f_lasti, _address(op), kind
        if key in lines:
            repeat, begin, options, _ = lines[key]
            if recorder.repeats.make(repeat, begin, [tensor], options):
                return None
        all_reduce(tensor, op)
        if tensor.is_cpu and not (tensor.is_sparse or tensor.requires_grad or tensor.is_complex()):
            options = dist.AllreduceOptions()
            options.reduceOp = op
            lines.learn(key, frame, "allreduce", options, op)
        return None

    return patches.replace(dist, "all_reduce", lambda _: functools.wraps(all_reduce)(never_compiled(hook)))


def shorten_barrier(recorder: Recorder) -> patches.Patch:
    lines = _Lines(recorder)
    barrier = dist.barrier

    def hook(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or args or kwargs or recorder.groups.left:
            return barrier(*args, **kwargs)
        frame = sys._getframe(1)
        key = _address(frame.f_code), frame.f_lasti
        if not (key in lines and recorder.repeats.make(*lines[key][:3])):
            barrier()
            lines.learn(key, frame, "barrier", dist.BarrierOptions())
        return None

    return patches.replace(dist, "barrier", lambda _: functools.wraps(barrier)(never_compiled(hook)))


def shorten_ddp(recorder: Recorder, wrapper: DistributedDataParallel) -> None:
    """For good, if the wrapper has one bucket, and nothing but the plain mean to compute."""
    group = wrapper.process_group
    share = torch.tensor(1 / group.size(), dtype=torch.float64, device="cpu")
    options = dist.AllreduceOptions()
    done: dict[torch.Tensor, torch.futures.Future] = {}  # for the bucket, which is made anew once

    def average(_: None, bucket: dist.GradBucket) -> torch.futures.Future:
        tensor = bucket.buffer().mul_(share)
        repeat = recorder.repeats.only_bucket(tensor)
        if not (repeat and recorder.repeats.make(repeat, repeat.template.gloo.allreduce, [tensor], options)):
            return group.allreduce([tensor]).get_future().then(lambda future: future.value()[0])
        if tensor not in done:
            done[tensor] = torch.futures.Future()
            done[tensor].set_result(tensor)
        return done[tensor]

    if torch_internals.gloo_of(group) and torch_internals.has_one_plain_bucket(wrapper):
        torch_internals.give_comm_hook(wrapper, never_compiled(average))
