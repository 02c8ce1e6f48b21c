"""The private names of torch that the recorder needs. None is touched at import."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
Target = tuple[Any, str]  # a class or a module, and the name of one of its functions
MAKE_GROUP: Target = dist.distributed_c10d, "_new_process_group_helper"
_trials: list[dist.ProcessGroup] = []


class Invocation(NamedTuple):
    operator: str
    buffers: tuple
    group: dist.ProcessGroup
    options: dict[str, Any]
    dispatch: Callable[[Any], Any]  # makes the call on a boxed group
    boxed_group: Any


def never_compiled(function: Callable) -> Callable:
    """torch.compile passes over this one function, and treats what it calls as it would without labkit."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


def out_of_sight(function: Callable) -> Callable:
    """torch.compile touches neither this function nor what it calls. Much cheaper than torch.compiler.disable."""
    set_compiler = torch._C._dynamo.eval_frame.set_eval_frame

    def uncompiled(*args: Any, **kwargs: Any) -> Any:
        compiler = set_compiler(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_compiler(compiler)

    vars(uncompiled)["_torchdynamo_disable"] = True
    return never_compiled(uncompiled)


def work_of(result: Any) -> dist.Work | None:
    """The handle in an operator's result: the very object that the user gets, for as long as it is held."""
    boxed = result[-1] if isinstance(result, tuple) else result
    return dist.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None


def future_of(work: dist.Work) -> torch.Future | None:
    try:
        return dist.Work.get_future.__wrapped__(work)  # type: ignore[attr-defined]
    except RuntimeError:  # gloo's sends and receives have no future
        return None


def source_of(work: dist.Work) -> int:
    return work._source_rank()


def backward_pass() -> int:
    """A number for the backward pass that this thread is running, or -1."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Called once this backward pass has computed everything, after the callbacks that were queued before it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def new_group_arguments(helper: Callable, *args: Any, **kwargs: Any) -> tuple[str, tuple[int, ...], int | None, Any]:
    """The group's name, its members (none for the default group of size n: all n), this rank's place, its store."""
    given = inspect.signature(helper).bind(*args, **kwargs).arguments
    members = given["global_ranks_in_group"] or range(given["group_size"])
    return str(given["group_name"]), tuple(members), given["group_rank"], given["store"]


def is_registered(group: dist.ProcessGroup) -> bool:
    return group in dist.distributed_c10d._world.pg_map


def try_arguments(invocation: Invocation) -> None:
    """Raise what gloo would raise for these arguments, by making the call on a group that never connects."""
    if invocation.operator.startswith(("send", "recv")):
        tensor = invocation.buffers[0][0]
        if not tensor.is_sparse and tensor.is_contiguous():
            return  # gloo takes these, and would block here while it tried to connect
    rank, size = invocation.group.rank(), invocation.group.size()
    gloo, kind = dist.ProcessGroupGloo, dist.ProcessGroup.BackendType.GLOO
    try:
        options = gloo._Options()  # type: ignore[attr-defined]
        options._devices = [gloo.create_device(interface=LOOPBACK, lazy_init=True)]
        store = dist.HashStore()
        group = dist.ProcessGroup(store, rank, size)
        group._set_default_backend(kind)
        group._register_backend(torch.device("cpu"), kind, gloo(store, rank, size, options))  # type: ignore[arg-type]
    except (AttributeError, TypeError, RuntimeError):  # macOS's transport cannot put off connecting
        return
    _trials.append(group)  # a group with a call in flight would block in its destructor
    try:
        invocation.dispatch(group.boxed())
    except Exception:
        _trials.remove(group)
        raise
