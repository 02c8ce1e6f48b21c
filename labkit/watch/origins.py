"""Who made a call: the user's line, and the part of torch or the package that made it on the user's behalf."""

import functools
from types import FrameType

from labkit.common.frames import LABKIT, TORCH, Place, is_launcher, is_users, package_of, place_of, users_place

_API = TORCH + "distributed/distributed_c10d.py"
_PASSING_THROUGH = (
    _API,
    *(TORCH + name for name in ("distributed/c10d_logger", "_dynamo/", "overrides", "utils/_dev")),
)
_OTHER = "torch"
# The functions and the files of torch that make calls on the user's behalf.
_ORIGINS = {
    "_verify_param_shape_across_processes": "DDP set-up",
    "_sync_module_buffers": "DDP buffers",
    "_match_all_reduce_for_bwd_pass": "DDP Join",
    "_sync_final_model": "DDP Join",
    "DistributedDataParallel.__init__": "DDP set-up",
    "DistributedDataParallel._pre_forward": "DDP bucket order",
    "_engine_run_backward": "DDP gradients",
}
_PARTS = {
    "distributed/algorithms/ddp_comm_hooks/": "DDP comm hook",
    "distributed/algorithms/join": "Join",
    "distributed/fsdp/": "FSDP",
    "distributed/optim/": "distributed optimizer",
    "distributed/_functional_collectives": "functional collective",
    "distributed/nn/": "differentiable collective",
}


def trace_call(caller: FrameType) -> tuple[Place, str, bool]:
    """The user's line, who made the call on the user's behalf if anyone did, and whether Python gets the handle."""
    origin = ""
    frame: FrameType | None = caller
    while frame is not None:
        code = frame.f_code
        if is_users(code.co_filename):
            break
        if origin in ("", _OTHER):
            origin = _origin(code.co_filename, code.co_qualname) or origin
        frame = frame.f_back
    place = place_of(frame) if frame and not is_launcher(frame) else users_place(caller)
    return place, origin, caller.f_code.co_filename == _API


@functools.cache
def _origin(filename: str, function: str) -> str:
    if filename.startswith((LABKIT, *_PASSING_THROUGH)):
        return ""
    if not filename.startswith(TORCH):
        return package_of(filename).replace("typing_extensions", "")  # which only marks a function as deprecated
    by_path = next((part for prefix, part in _PARTS.items() if filename.startswith(TORCH + prefix)), _OTHER)
    return _ORIGINS.get(function) or _ORIGINS.get(function.rpartition(".")[2]) or by_path


def is_blocking_message(caller: FrameType) -> bool:
    """send and recv call isend and irecv, and wait at once."""
    outer = caller.f_back
    return outer is not None and outer.f_code.co_name in ("send", "recv") and outer.f_code.co_filename == _API
