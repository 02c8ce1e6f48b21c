"""Where watching enters torch: the hooks that hand each call to the recorder, and the private names that they need.

All of torch.distributed, DDP's C++ included, goes through the `c10d::` operators. BackendSelect is the last dispatch
key before the CPU and CUDA kernels, so a kernel registered there sees each call just before gloo or NCCL does.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from labkit.common import patches
from labkit.watch.recorder import current_recorder
from labkit.watch.registry import debugger
from labkit.watch.torch_internals import MAKE_GROUP, Invocation, Target, out_of_sight

_patches: list[patches.Patch] = []


before_call: list[Callable[[], None]] = []  # run just before each watched call
_libraries: list[torch.library.Library] = []


def install() -> str | None:
    """Put the hooks in place. If this torch lacks something that they need, leave it untouched and say what."""
    if _libraries:
        return None
    try:
        _ = dist.ProcessGroup.unbox, dist.Work.unbox, dist.Work._source_rank, torch._C._current_graph_task_id
        _ = dist.distributed_c10d._world.pg_map, torch.autograd.Variable._execution_engine.queue_callback
        helper = inspect.signature(dist.distributed_c10d._new_process_group_helper)
        helper.bind_partial(group_size=0, group_rank=0, global_ranks_in_group=[], group_name="", store=None)
        _libraries.extend(torch.library.Library(name, "IMPL") for name in ("c10d", "_c10d_functional"))
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        # Every operator that this torch has, known to labkit or not: one that passed unseen would upset the count.
        for name in torch._C._dispatch_get_all_op_names():
            if name.startswith("c10d::") and (kernel := _kernel(name.removeprefix("c10d::"), below)):
                _libraries[0].impl(name.removeprefix("c10d::"), kernel, "BackendSelect", with_keyset=True)
        _libraries[1].impl("wait_tensor", _wait_kernel(below), "BackendSelect", with_keyset=True)
        _hand_over((dist.Work, "wait"), "on_wait")
        _hand_over((dist.Work, "get_future"), "on_future")
        _hand_over((dist.Work, "is_completed"), "on_poll")
        _hand_over((torch._C.Future, "wait"), "on_wait")
        _hand_over(MAKE_GROUP, "on_new_group")
        _hand_over((dist.ProcessGroup, "shutdown"), "on_shutdown")
        debugger.install(_patches)
    except (AttributeError, ImportError, TypeError, RuntimeError) as error:
        uninstall()
        return str(error)
    return None


def _kernel(operator: str, below: Any) -> Callable | None:
    packet, _, variant = operator.partition(".")
    overload = getattr(getattr(torch.ops.c10d, packet), variant or "default")
    names = [argument.name for argument in overload._schema.arguments]
    at = next((at for at, known in enumerate(overload._schema.arguments) if "ProcessGroup" in str(known.type)), None)
    if at is None:
        return None

    @out_of_sight
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        def dispatch(group: Any) -> Any:
            return overload.redispatch(keyset & below, *args[:at], group, *args[at + 1 :], **kwargs)

        recorder = current_recorder()
        if recorder is None:
            return dispatch(args[at])
        for callback in before_call:
            callback()
        options = dict(zip(names[at + 1 :], args[at + 1 :]))  # trailing defaults are left out of args
        invocation = Invocation(packet, args[:at], dist.ProcessGroup.unbox(args[at]), options, dispatch, args[at])
        # A thread of torch's C++, such as autograd's on a GPU, has no caller in Python: it works for the main thread.
        caller = sys._getframe(1).f_back or sys._current_frames()[threading.main_thread().ident or 0]
        return recorder.on_call(invocation, caller)

    return kernel


def _wait_kernel(below: Any) -> Callable:
    """A functional collective, such as DTensor's, is waited for through its result and not through a handle."""
    overload = torch.ops._c10d_functional.wait_tensor.default

    @out_of_sight
    def kernel(keyset: Any, tensor: torch.Tensor) -> torch.Tensor:
        wait = functools.partial(overload.redispatch, keyset & below)
        recorder = current_recorder()
        return wait(tensor) if recorder is None else recorder.on_wait(wait, tensor)

    return kernel


def uninstall() -> None:
    _libraries.clear()  # torch removes a library's kernels along with it
    while _patches:
        _patches.pop().undo()


def _hand_over(target: Target, handler: str) -> None:
    """The recorder's method is given the original function, to call when it sees fit."""

    def make_hook(original: Callable) -> Callable:
        @functools.wraps(original)
        @out_of_sight
        def hook(*args: Any, **kwargs: Any) -> Any:
            recorder = current_recorder()
            if recorder is None:
                return original(*args, **kwargs)
            return getattr(recorder, handler)(original, *args, **kwargs)

        return hook

    _patches.append(patches.replace(*target, make_hook))
