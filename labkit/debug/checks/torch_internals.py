"""The private names of torch that the checks need. None is touched at import."""

import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from labkit.common.frames import walk

# Private functions that are listened to.
BACKWARD = torch.autograd, "_engine_run_backward"
COMPILE = "torch._dynamo.convert_frame", "_compile"
DDP_FORWARD = nn.parallel.DistributedDataParallel, "_pre_forward"
FORWARD = nn.Module, "_call_impl"
NEXT_BATCH = "torch.utils.data.dataloader:_BaseDataLoaderIter", "__next__"
SAVE = torch.serialization, "_open_zipfile_writer"  # torch.save opens its file in C++


def version(tensor: torch.Tensor) -> int:
    """Counts this process's writes in place, except those through `.data`."""
    try:
        return tensor._version
    except RuntimeError:  # it was made under inference_mode
        return 0


def memory_name(tensor: torch.Tensor) -> str:
    """A name for shared memory that is the same in every process that has it."""
    storage: Any = tensor.untyped_storage()
    try:
        name = storage.filename or os.fstat(storage._get_shared_fd()).st_ino
    except (RuntimeError, OSError):  # under torch's file_system strategy, only the shape can tell two apart
        name = tensor.shape
    return f"{os.uname().nodename} {name} {tensor.storage_offset()}"


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return vars(module).get("_parameters", {})


def children(module: nn.Module) -> dict[str, Any]:
    return dict(vars(module).get("_modules", {}).items())


def parameters(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """As `named_parameters`, but it runs none of the module's own code, which may be odd."""
    parts: list[tuple[str, Any]] = [("", module)]
    seen = {id(None)}
    while parts:
        name, part = parts.pop()
        if id(part) not in seen:
            seen.add(id(part))
            if isinstance(part, torch.Tensor):
                yield name[1:], part
            else:
                inside = [*own_parameters(part).items(), *children(part).items()]
                parts += [(f"{name}.{key}", value) for key, value in reversed(inside)]


def ignored_parameters(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def unused_now(wrapper: Any) -> list[int]:
    """Indices of the parameters that DDP's reducer has not heard from in this iteration."""
    try:
        return [index for index, used in enumerate(wrapper.reducer._get_local_used_map().tolist()) if not used]
    except (AttributeError, RuntimeError):
        return []


def sharded_module() -> str:
    """The name of the module that FSDP is gathering, or whose gradients it is reducing, in this thread."""
    for frame in walk(sys._getframe()):
        if frame.f_code.co_qualname in ("FSDPParamGroup.unshard", "FSDPParamGroup.post_backward"):
            return frame.f_locals["self"]._module_fqn or "the root"
    return ""


def loader_of(iterator: Any) -> tuple[Any, int, int]:
    """Its sampler of rows, its number of workers, and how many batches it has given in this epoch."""
    sampler = getattr(iterator._index_sampler, "sampler", iterator._index_sampler)
    return sampler, iterator._num_workers, iterator._num_yielded
