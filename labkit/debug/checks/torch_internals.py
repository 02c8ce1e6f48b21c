"""The private names of torch that the checks need."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import dataloader

from labkit.common.frames import is_users
from labkit.watch.torch_internals import Target

# Private functions that checks listen to.
BACKWARD: Target = torch.autograd, "_engine_run_backward"
DDP_FORWARD: Target = DistributedDataParallel, "_pre_forward"
NEXT_BATCH: Target = getattr(dataloader, "_BaseDataLoaderIter", None), "__next__"
SAVE: Target = torch.serialization, "_open_zipfile_writer"  # torch.save opens its file in C++


def _frames_below_the_user() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame.f_code.co_filename):
        yield frame
        frame = frame.f_back


def is_called_by(function: Callable) -> bool:
    return any(frame.f_code is function.__code__ for frame in _frames_below_the_user())


def sharded_module() -> str:
    """The name of the module that FSDP is gathering, or whose gradients it is reducing, in this thread."""
    for frame in _frames_below_the_user():
        if frame.f_code.co_qualname in ("FSDPParamGroup.unshard", "FSDPParamGroup.post_backward"):
            return getattr(frame.f_locals["self"], "_module_fqn", None) or "the root"
    return ""


def sharded_inputs() -> Any:
    """The arguments of the forward pass that FSDP is gathering for, in this thread."""
    for frame in _frames_below_the_user():
        if frame.f_code.co_name == "_pre_forward":
            return frame.f_locals.get("args"), frame.f_locals.get("kwargs")
    return None


def loader_of(iterator: Any) -> tuple[Any, Any, int, int]:
    """Its dataset, its sampler of rows, its number of workers, and how many batches it has given in this epoch."""
    sampler = getattr(iterator._index_sampler, "sampler", iterator._index_sampler)
    return iterator._dataset, sampler, iterator._num_workers, iterator._num_yielded


def unused_now(wrapper: DistributedDataParallel) -> list[int]:
    """Indices of the parameters that the reducer has not heard from in this iteration."""
    try:
        return [index for index, used in enumerate(wrapper.reducer._get_local_used_map().tolist()) if not used]
    except (AttributeError, RuntimeError):
        return []


def ignored_parameters(module: torch.nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
