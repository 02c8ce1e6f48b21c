"""While a loop is being timed, the calls that it repeats go straight to gloo, by the short cut of repeats.py.

    dist.all_reduce, ... --> torch's Python --> the dispatcher --> the recorder --> gloo     the first time at a line
    dist.all_reduce, ... --> Repeats ---------------------------------------------> gloo     from then on
    DDP's only bucket --> a comm hook --> Repeats --------------------------------> gloo

Any kernel in Python costs a small step a tenth of its time. What is passed over here costs about as much as the short
cut does, so the loop takes about as long as it would unwatched. No profiler or mode sees these calls, so only `train`
does this.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_compiling
from torch.nn.parallel import DistributedDataParallel

from labkit.common import patches
from labkit.common.frames import is_users
from labkit.common.torch_internals import never_compiled
from labkit.watch import torch_internals
from labkit.watch.agreement import Agreement
from labkit.watch.recorder import Recorder
from labkit.watch.repeats import MOST_REPEATS
from labkit.watch.templates import Template

# The functions that have a short cut, and how many tensors each takes. torch 2.13 renamed the last two.
_TENSORS = {"barrier": 0, "all_reduce": 1, "broadcast": 1, "all_gather_single": 2, "reduce_scatter_single": 2}
_TENSORS |= {"all_gather_into_tensor": 2, "reduce_scatter_tensor": 2}
_later_hooks: weakref.WeakKeyDictionary[DistributedDataParallel, list[Callable]] = weakref.WeakKeyDictionary()
_address = object.__hash__  # as good as id(), which would call every audit hook


def shorten(recorder: Recorder, wrappers: Iterable[DistributedDataParallel]) -> list[patches.Patch]:
    """Until the patches are undone, and these wrappers for good."""
    for wrapper in wrappers:
        _shorten_ddp(recorder, wrapper)
    names = [name for name in _TENSORS if hasattr(dist, name)]
    made = [patches.replace(dist, name, functools.partial(_shortened, recorder, _TENSORS[name])) for name in names]
    return [*made, patches.wrap(DistributedDataParallel, "register_comm_hook", _register_later)]


def _shortened(recorder: Recorder, tensor_count: int, original: Callable) -> Callable:
    known: dict[tuple, tuple] = {}  # by the line and the arguments: a Repeat, and what begins it

    def hook(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or recorder.groups.left or threading.get_ident() != recorder.main_thread:
            return original(*args, **kwargs)
        frame = sys._getframe(1)
        code = frame.f_code
        while not is_users(code.co_filename) and frame.f_back:
            frame = frame.f_back
            code = frame.f_code
        parts = [_address(code), frame.f_lasti, *kwargs]
        tensors, others = [], []
        for value in *args, *kwargs.values():
            if type(value) is torch.Tensor:
                tensors.append(value)
                parts += value.dtype, value.numel(), value.is_cpu, value.is_sparse, value.requires_grad
            else:
                others.append(value)
                parts.append(_address(value))
        key = tuple(parts)
        if key in known:
            repeat, begin, _ = known[key]
            work = recorder.repeats.launch(repeat, Agreement.post_without_lock, begin, *tensors)
            if work and repeat.template.is_handle:
                return work
            if work:
                recorder.repeats.finish(work)
                return None

        recorder.last_template = None
        result = original(*args, **kwargs)
        template = recorder.last_template
        if template and len(tensors) == tensor_count and len(known) < MOST_REPEATS and _is_plain(template, tensors):
            held = code, others  # so that nothing else gets their addresses
            known[key] = recorder.repeats.from_here(template), _beginning(template), held
        return result

    return functools.wraps(original)(never_compiled(hook))


def _is_plain(template: Template, tensors: list[torch.Tensor]) -> bool:
    """Whether gloo got the tensors just as they were given, and the wait for it follows at once."""
    signature = template.signature
    if not template.gloo or any(tensor.requires_grad or not tensor.is_cpu for tensor in tensors):
        return False
    if any((str(own.dtype), own.numel()) != (f"torch.{signature.dtype}", template.size) for own in tensors[-1:]):
        return False
    return not template.is_handle or signature.origin == "distributed optimizer"


def _beginning(template: Template) -> Callable[..., dist.Work]:
    """gloo's own method for the call, as a function of the tensors."""
    signature = template.signature
    method, options = torch_internals.method_of(template.gloo, signature.op)
    if signature.reduce_op:
        options.reduceOp = getattr(dist.ReduceOp, signature.reduce_op)
    if signature.op == "broadcast":
        options.rootRank = signature.group.members.index(template.peer)
    if signature.op in ("all_reduce", "broadcast"):
        return lambda tensor: method([tensor], options)
    return lambda *tensors: method(*tensors, options)


def _shorten_ddp(recorder: Recorder, wrapper: DistributedDataParallel) -> None:
    """If the wrapper has one bucket, and nothing but the plain mean to compute."""
    group = wrapper.process_group
    gloo = torch_internals.gloo_of(group)
    if not (gloo and torch_internals.has_one_plain_bucket(wrapper)):
        return
    allreduce = gloo.allreduce
    share = torch.tensor(1 / group.size(), dtype=torch.float64, device="cpu")
    options = dist.AllreduceOptions()
    later: list[Callable] = []
    done: dict[torch.Tensor, torch.futures.Future] = {}  # for the bucket, which is made anew once

    def average(_: None, bucket: dist.GradBucket) -> torch.futures.Future:
        if later:
            return later[0](bucket)
        tensor = bucket.buffer().mul_(share)
        repeat = recorder.repeats.only_bucket(tensor)
        work = repeat and recorder.repeats.launch(repeat, Agreement.post_without_lock, allreduce, [tensor], options)
        if not work:
            return group.allreduce([tensor]).get_future().then(lambda future: future.value()[0])
        recorder.repeats.finish(work)
        if tensor not in done:
            done[tensor] = torch.futures.Future()
            done[tensor].set_result(tensor)
        return done[tensor]

    if torch_internals.give_comm_hook(wrapper, never_compiled(average)):
        _later_hooks[wrapper] = later


def _register_later(register: Callable, wrapper: DistributedDataParallel, state: Any, hook: Callable) -> None:
    """A wrapper takes one comm hook in its life, so ours hands over to one that the strategy brings later."""
    if wrapper in _later_hooks:
        _later_hooks.pop(wrapper).append(functools.partial(hook, state))
    else:
        register(wrapper, state, hook)
