"""NCCL's rules, applied to a script's calls before gloo makes them. They come from torch's ProcessGroupNCCL.cpp.

NCCL refuses some calls that gloo takes, and it runs a group's calls one after another. So here a call first waits for
the isend or irecv before it, and a script that would deadlock on NCCL deadlocks here, where it is diagnosed.
"""

import functools
import inspect
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from labkit.common.tensors import tensors_in
from labkit.debug.scripts.rehearsal.devices import CPU, device_of

CALLS = (
    "send recv isend irecv batch_isend_irecv broadcast reduce gather scatter all_reduce all_to_all all_to_all_single "
    "all_gather all_gather_into_tensor all_gather_single reduce_scatter reduce_scatter_tensor reduce_scatter_single"
)

_backends: dict[str, str | None] = {}  # as the script asked for them, by the group's name
_in_flight: dict[str, Any] = {}  # the latest isend or irecv, by the group's name
_waited_for: weakref.WeakSet[dist.Work] = weakref.WeakSet()


def note_backend(group: Any, backend: str | None = None, **_: Any) -> None:
    """`group` is what new_group or init_process_group has returned."""
    if group != dist.GroupMember.NON_GROUP_MEMBER:
        _backends[_name(group)] = backend and backend.lower()


def backend_of(group: Any = None) -> str:
    return _backends.get(_name(group)) or _backends.get(_name(None)) or "nccl"


def _name(group: Any) -> str:
    return getattr(group or dist.group.WORLD, "group_name", "")


def following_the_rules(call: Callable) -> Callable:
    """One of the CALLS, as it behaves on NCCL."""
    name = call.__name__

    @functools.wraps(call)
    def on_nccl(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(call).bind(*args, **kwargs).arguments
        group = given.get("group")
        tensors = list(tensors_in(given))
        for message in given.get("p2p_op_list", ()):
            group = message.group
            tensors.append(message.tensor)
        if not _takes(group, tensors):
            return call(*args, **kwargs)

        if name in ("recv", "irecv") and given.get("src") is None and given.get("group_src") is None:
            raise RuntimeError("NCCL cannot receive from any source. Pass src.")
        if given.get("op") in (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR):
            raise ValueError("NCCL has no bitwise reductions. For flags, use ReduceOp.MIN or ReduceOp.MAX.")
        if name.startswith(("all_", "reduce", "broadcast")):  # the others, and lists of tensors, are copied first
            for tensor in filter(torch.is_tensor, given.values()):
                if not tensor.is_contiguous(memory_format=torch._prims_common.suggest_memory_format(tensor)):
                    raise ValueError(f"NCCL takes only contiguous tensors. Give {name} tensor.contiguous().")

        earlier = _in_flight.pop(_name(group), None)
        if earlier and not earlier.is_completed():
            earlier.wait()
            _waited_for.add(earlier)
        is_average = name == "all_reduce" and given.get("op") == dist.ReduceOp.AVG and not given.get("async_op")
        if is_average and tensors[0].dtype in (torch.int32, torch.int64):  # which NCCL averages, and gloo cannot
            call(tensors[0], group=group)
            tensors[0].div_(dist.get_world_size(group), rounding_mode="trunc")
            return None
        result = call(*args, **kwargs)
        if name in ("isend", "irecv"):
            _in_flight[_name(group)] = result
        return result

    return on_nccl


def wait_once(wait: Callable, work: dist.Work, *args: Any, **kwargs: Any) -> bool:
    """A second wait for one of gloo's messages would never end."""
    return work in _waited_for or wait(work, *args, **kwargs)


def check_wrapped(model: Any) -> None:
    """DDP makes its calls from C++, so its parameters are judged when it wraps them."""
    parameters = model._module_parameters
    embeddings = torch.nn.Embedding, torch.nn.EmbeddingBag
    sparse = {layer.weight for layer in model.modules() if isinstance(layer, embeddings) and layer.sparse}
    if _takes(model.process_group, parameters) and any(weight.requires_grad for weight in sparse & set(parameters)):
        raise RuntimeError("NCCL cannot all_reduce the gradient of an embedding with sparse=True. Use gloo for it.")


def _takes(group: Any, tensors: list[torch.Tensor]) -> bool:
    """Whether these would go to NCCL. Raises if it would refuse them."""
    group = group or dist.group.WORLD
    backend = backend_of(group)
    devices = set(map(device_of, tensors))
    on_gpus = [device for device in devices if device.type == "cuda"]
    # A backend such as "cpu:gloo,cuda:nccl" gives NCCL only the tensors on a GPU.
    if not isinstance(group, dist.ProcessGroup) or "nccl" not in backend or ("gloo" in backend and not on_gpus):
        return False
    if CPU in devices:
        raise RuntimeError("NCCL takes no tensor that is on the CPU. Move it with .to(device), or use a gloo group.")
    if any(tensor.is_sparse for tensor in tensors):
        raise RuntimeError("NCCL takes no sparse tensor. Use .to_dense(), or a gloo group.")
    rank = str(dist.get_rank())
    for device in on_gpus:
        key = f"labkit/{os.environ.get('CUDA_VISIBLE_DEVICES')}/{device}"
        first = group.get_group_store().compare_set(key, "", rank).decode()
        if first != rank:
            raise RuntimeError(
                f"NCCL needs a GPU for each rank, but ranks {first} and {rank} both use {device}. Call "
                "torch.cuda.set_device(local_rank) first, or name the rank's own GPU."
            )
    return True
