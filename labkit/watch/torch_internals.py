"""The private names of torch that the recorder needs. None is touched at import."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
Target = tuple[Any, str]  # a class or a module, and the name of one of its functions
MAKE_GROUP: Target = dist.distributed_c10d, "_new_process_group_helper"
_FIRST_BUCKET_BYTES = 1 << 20  # of DDP
_trials: list[dist.ProcessGroup] = []


class Operator(NamedTuple):
    name: str
    arguments: list[str]
    types: list[str]  # of the arguments, by their last names
    call: Callable  # given a kernel's key set and the arguments, it goes on to the kernels below BackendSelect


def check_names() -> None:
    """Raise if this torch lacks a name that the functions below need."""
    _ = (
        dist.ProcessGroup.unbox,
        dist.Work.unbox,
        dist.Work.boxed,
        dist.Work._source_rank,
        torch._C._current_graph_task_id,
    )
    _ = dist.distributed_c10d._world.pg_map, torch.autograd.Variable._execution_engine.queue_callback
    _ = dist.ProcessGroup._get_backend, dist._register_comm_hook
    helper = inspect.signature(getattr(*MAKE_GROUP))
    helper.bind_partial(group_size=0, group_rank=0, global_ranks_in_group=[], group_name="", store=None)


def operators(namespace: str) -> Iterator[Operator]:
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def call(redispatch: Callable, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        return redispatch(keyset & below, *args, **kwargs)

    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, name = qualified.partition("::")
        if space == namespace:
            packet, _, variant = name.partition(".")
            overload = getattr(getattr(getattr(torch.ops, space), packet), variant or "default")
            arguments = overload._schema.arguments
            types = [str(argument.type).rpartition(".")[2] for argument in arguments]
            yield Operator(name, [own.name for own in arguments], types, functools.partial(call, overload.redispatch))


def future_class() -> type:
    return torch._C.Future


def gloo_of(group: dist.ProcessGroup) -> Any:
    """The group's backend for CPU tensors if that is gloo, or else None."""
    try:
        backend = group._get_backend(torch.device("cpu"))
    except RuntimeError:
        return None
    return backend if backend.name() == "gloo" else None


def method_of(gloo: Any, op: str) -> tuple[Callable, Any]:
    """The backend's own method for one of the calls of training, and fresh options for it."""
    method, options = {
        "barrier": ("barrier", "BarrierOptions"),
        "all_reduce": ("allreduce", "AllreduceOptions"),
        "broadcast": ("broadcast", "BroadcastOptions"),
        "all_gather_into_tensor": ("_allgather_base", "AllgatherOptions"),
        "reduce_scatter_tensor": ("_reduce_scatter_base", "ReduceScatterOptions"),
    }[op]
    return getattr(gloo, method), getattr(torch._C._distributed_c10d, options)()


def has_one_plain_bucket(wrapper: Any) -> bool:
    """Whether DDP sends all its gradients in one dense CPU tensor, in each pass, and nothing else."""
    if wrapper.find_unused_parameters or wrapper.static_graph or wrapper._join_config.enable:
        return False
    parameters = [parameter for parameter in wrapper.module.parameters() if parameter.requires_grad]
    is_small = sum(parameter.nbytes for parameter in parameters) < min(wrapper.bucket_bytes_cap, _FIRST_BUCKET_BYTES)
    is_sparse = any(getattr(module, "sparse", False) for module in wrapper.modules())
    kinds = {(parameter.dtype, parameter.is_cpu) for parameter in parameters}
    return is_small and not is_sparse and kinds in ({(torch.float32, True)}, {(torch.float64, True)})


def give_comm_hook(wrapper: Any, hook: Callable) -> bool:
    """False if it has one. The hook goes to the reducer alone, so the wrapper can still be copied and pickled."""
    try:
        dist._register_comm_hook(wrapper.reducer, None, hook)
    except RuntimeError:
        return False
    return True


def sparse_bytes(tensor: torch.Tensor) -> int:
    return tensor._values().nbytes + tensor._indices().nbytes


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


def try_arguments(real: dist.ProcessGroup, dispatch: Callable[[dist.ProcessGroup], object]) -> None:
    """Raise what gloo would raise for a call's arguments, by making it on a group that never connects."""
    rank, size = real.rank(), real.size()
    gloo, kind = dist.ProcessGroupGloo, dist.ProcessGroup.BackendType.GLOO
    try:
        options = gloo._Options()  # type: ignore[attr-defined]
        options._devices = [gloo.create_device(interface=LOOPBACK, lazy_init=True)]
        store = dist.HashStore()
        options._timeout = timedelta(milliseconds=20)  # the call then gives up, so that the group can be freed
        store.set_timeout(options._timeout)
        group = dist.ProcessGroup(store, rank, size)
        group._set_default_backend(kind)
        group._register_backend(torch.device("cpu"), kind, gloo(store, rank, size, options))  # type: ignore[arg-type]
    except (AttributeError, TypeError, RuntimeError):  # macOS's transport cannot put off connecting
        return
    _trials.append(group)  # a group with a call in flight would block in its destructor
    try:
        dispatch(group)
    except Exception:
        _trials.remove(group)
        raise
