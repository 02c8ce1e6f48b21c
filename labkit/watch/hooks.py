"""Where watching enters torch: the hooks that hand each call, and each wait for one, to the recorder.

    dist.all_reduce, DDP's C++, DTensor, ...  ->  a c10d:: operator  ->  our kernel  ->  recorder  ->  gloo or NCCL

All of torch.distributed goes through the operators, so the kernels see everything.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from labkit.common import patches
from labkit.common.torch_internals import out_of_sight
from labkit.watch import queues, recorder, torch_internals
from labkit.watch.operators import Invocation
from labkit.watch.recorder import current_recorder
from labkit.watch.torch_internals import MAKE_GROUP, Operator, Target

before_call: list[Callable[[str], None]] = []  # each is given the operator's name, just before each watched call

_patches: list[patches.Patch] = []
_libraries: list[torch.library.Library] = []


def install() -> str | None:
    """Put the hooks in place. If this torch lacks something that they need, leave it untouched and say what."""
    if _libraries:
        return None
    try:
        torch_internals.check_names()
        _install_kernels()
        _hand_over((dist.Work, "wait"), "on_wait")
        _hand_over((dist.Work, "get_future"), "on_future")
        _hand_over((dist.Work, "is_completed"), "on_poll")
        _hand_over((torch_internals.future_class(), "wait"), "on_wait")
        _hand_over(MAKE_GROUP, "on_new_group")
        _hand_over((dist.ProcessGroup, "shutdown"), "on_shutdown")
        # Nothing may look at a tensor or a stream while CUDA captures a graph.
        _patches.append(patches.wrap(torch.cuda.CUDAGraph, "capture_begin", recorder.pause_from))
        _patches.append(patches.wrap(torch.cuda.CUDAGraph, "capture_end", recorder.resume_after))
        _patches.extend(queues.install())
    except (AttributeError, ImportError, TypeError, RuntimeError) as error:
        uninstall()
        return str(error)
    return None


def uninstall() -> None:
    _libraries.clear()  # torch removes a library's kernels along with it
    while _patches:
        _patches.pop().undo()


def _install_kernels() -> None:
    """BackendSelect is the last dispatch key before the CPU and CUDA kernels."""
    calls = torch.library.Library("c10d", "IMPL")
    waits = torch.library.Library("_c10d_functional", "IMPL")
    _libraries.extend([calls, waits])
    # Every operator that this torch has, known to labkit or not: one that passed unseen would upset the count.
    for operator in torch_internals.operators("c10d"):
        if "ProcessGroup" in operator.types:
            calls.impl(operator.name, _call_kernel(operator), "BackendSelect", with_keyset=True)
    for operator in torch_internals.operators("_c10d_functional"):
        if operator.name in ("wait_tensor", "wait_tensors"):
            waits.impl(operator.name, _wait_kernel(operator), "BackendSelect", with_keyset=True)


def _call_kernel(operator: Operator) -> Callable:
    name = operator.name.partition(".")[0]
    at = operator.types.index("ProcessGroup")
    option_names = operator.arguments[at + 1 :]

    @out_of_sight
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        watching = current_recorder()
        if watching is None:
            return operator.call(keyset, *args, **kwargs)
        if name == "allreduce_" and not before_call:
            made = watching.repeats.send_bucket(args[0])
            if made:
                return made
        return record(watching, keyset, *args, **kwargs)

    def record(watching: recorder.Recorder, keyset: Any, *args: Any, **kwargs: Any) -> Any:
        def dispatch(trial: dist.ProcessGroup | None) -> tuple[Any, dist.Work | None]:
            group = args[at] if trial is None else trial.boxed()
            result = operator.call(keyset, *args[:at], group, *args[at + 1 :], **kwargs)
            return result, torch_internals.work_of(result)

        for callback in before_call:
            callback(name)
        options = dict(zip(option_names, args[at + 1 :]))  # trailing defaults are left out of args
        if "reduce_op" in options:
            options["reduce_op"] = options["reduce_op"].op()
        invocation = Invocation(name, args[:at], dist.ProcessGroup.unbox(args[at]), options, dispatch)
        return watching.on_call(invocation, sys._getframe())

    return kernel


def _wait_kernel(operator: Operator) -> Callable:
    """A functional collective, such as DTensor's, is waited for through its results and not through a handle."""

    @out_of_sight
    def kernel(keyset: Any, results: Any) -> Any:
        wait = functools.partial(operator.call, keyset)
        watching = current_recorder()
        return wait(results) if watching is None else watching.on_wait(wait, results)

    return kernel


def _hand_over(target: Target, handler: str) -> None:
    """The recorder's method is given the original function, to call when it sees fit."""

    def make_hook(original: Callable) -> Callable:
        @functools.wraps(original)
        @out_of_sight
        def hook(*args: Any, **kwargs: Any) -> Any:
            watching = current_recorder()
            if watching is None:
                return original(*args, **kwargs)
            return getattr(watching, handler)(original, *args, **kwargs)

        return hook

    _patches.append(patches.replace(*target, make_hook))
