"""While a loop is being timed, its all_reduces go straight to gloo, by the short cut of repeats.py.

    dist.all_reduce    --> torch's Python --> the dispatcher --> our kernel --> the recorder --> gloo     at first
    dist.all_reduce    --> Repeats.make -------------------------------------------------------> gloo     from then on
    DDP's only bucket  --> a comm hook --> Repeats.make ---------------------------------------> gloo

Any kernel in Python costs a small step a tenth of its time. What is passed over here costs about as much as the short
cut does, so the loop takes about as long as it would unwatched. No profiler or mode sees these calls, so only `train`
does this.
"""

import functools
import sys
from collections.abc import Callable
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


def shorten_all_reduce(recorder: Recorder) -> patches.Patch:
    """Until it is undone. A call that names its group or is asynchronous goes the long way."""
    known: dict[tuple, tuple] = {}
    make = recorder.repeats.make

    def make_hook(all_reduce: Callable) -> Callable:
        def hook(tensor: Any, op: Any = dist.ReduceOp.SUM, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or args or kwargs or type(tensor) is not torch.Tensor:
                return all_reduce(tensor, op, *args, **kwargs)
            frame = sys._getframe(1)
            kind = tensor.dtype, tensor.numel(), tensor.is_cpu, tensor.is_sparse, tensor.requires_grad
            key = _address(frame.f_code), frame.f_lasti, _address(op), kind
            if key in known and not recorder.groups.left:
                repeat, options, *_ = known[key]
                if make(repeat, tensor, options):
                    return None
            recorder.last_template = None
            all_reduce(tensor, op)
            template = recorder.last_template
            is_plain = tensor.is_cpu and not (tensor.is_sparse or tensor.requires_grad or tensor.is_complex())
            is_this_line = template and template.signature.place[:2] == (frame.f_code.co_filename, frame.f_lineno)
            if template and template.gloo and is_plain and is_this_line and len(known) < MOST_REPEATS:
                options = dist.AllreduceOptions()
                options.reduceOp = op
                known[key] = recorder.repeats.from_here(template), options, frame.f_code, op  # held for their addresses
            return None

        return functools.wraps(all_reduce)(never_compiled(hook))

    return patches.replace(dist, "all_reduce", make_hook)


def shorten_ddp(recorder: Recorder, wrapper: DistributedDataParallel) -> None:
    """For good, if the wrapper has one bucket, and nothing but the plain mean to compute."""
    group = wrapper.process_group
    share = torch.tensor(1 / group.size(), dtype=torch.float64, device="cpu")
    done: dict[torch.Tensor, torch.futures.Future] = {}  # for the bucket, which is made anew once

    def average(_: None, bucket: dist.GradBucket) -> torch.futures.Future:
        tensor = bucket.buffer().mul_(share)
        repeat = recorder.repeats.only_bucket(tensor)
        if not (repeat and recorder.repeats.make(repeat, tensor)):
            return group.allreduce([tensor]).get_future().then(lambda future: future.value()[0])
        if tensor not in done:
            done[tensor] = torch.futures.Future()
            done[tensor].set_result(tensor)
        return done[tensor]

    if torch_internals.gloo_of(group) and torch_internals.has_one_plain_bucket(wrapper):
        torch_internals.give_comm_hook(wrapper, never_compiled(average))
