"""Who made a call: the user's line, and the part of torch or the package that made it on the user's behalf."""

import dis
import functools
import itertools
import linecache
import operator
import sys
import threading
from dataclasses import dataclass
from types import CodeType, FrameType

from labkit.common.frames import (
    LABKIT,
    MOST_FRAMES,
    TORCH,
    Place,
    Role,
    is_users,
    package_of,
    place_of,
    role_of,
    users_frames,
    walk,
)
from labkit.watch.torch_internals import backward_pass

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
    "_check_global_requires_backward_grad_sync": "DDP Join",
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


_MOST_CALLERS = 4096


@dataclass(frozen=True, eq=False, slots=True)
class Caller:
    """What the stack says of a call. A loop makes the same stack again and again, so it is worked out once."""

    place: Place
    origin: str  # empty if the user made the call
    from_python: bool  # so Python gets the handle, and not torch's C++
    waits_at_once: bool  # send and recv call isend and irecv, and wait
    last_frames: dict[int, int]  # by depth, the lines of the user's frames after whose return the program ends
    codes: list[CodeType]  # held, so that no other code gets their addresses


outermost: FrameType | None = None  # the frame of labkit's that called the work; those beyond it say nothing
_address = object.__hash__  # as good as id(), which would call every audit hook
_code_of = operator.attrgetter("f_code")
_instruction_of = operator.attrgetter("f_lasti")
_callers: dict[tuple[int, ...], Caller] = {}


def identify(frame: FrameType | None) -> tuple[Caller, dict[FrameType, int]]:
    """The caller of the call at hand, and the lines of its frames that may be kept (see `_last_frames`)."""
    frames = []
    last = outermost
    while frame and frame is not last:  # not `walk`, since this runs at every call
        frames.append(frame)
        frame = frame.f_back
    key = *map(_address, map(_code_of, frames)), *map(_instruction_of, frames)
    caller = _callers.get(key)
    if caller is None and _works_for_main_thread(frames):
        return _caller([*frames, *walk(sys._current_frames()[threading.main_thread().ident or 0])]), {}
    if caller is None:
        if len(_callers) >= _MOST_CALLERS:
            _callers.clear()
        caller = _callers[key] = _caller(frames)
    return caller, {frames[depth]: lineno for depth, lineno in caller.last_frames.items()}


def _works_for_main_thread(frames: list[FrameType]) -> bool:
    """Whether torch's C++ started this thread, as it does for backward on a GPU, so the user's line is elsewhere."""
    if threading.get_ident() == threading.main_thread().ident:
        return False
    if frames and frames[-1].f_code.co_filename == threading.__file__:
        return False
    return backward_pass() != -1 or not any(is_users(frame.f_code.co_filename) for frame in frames)


def _caller(frames: list[FrameType]) -> Caller:
    own = users_frames(frames)
    codes = [frame.f_code for frame in frames if role_of(frame.f_code.co_filename) is not Role.HOOK]
    below_the_user = itertools.takewhile(lambda code: not is_users(code.co_filename), codes)
    origins = [_origin(code.co_filename, code.co_qualname) for code in below_the_user]
    origin = next((name for name in origins if name not in ("", _OTHER)), _OTHER if _OTHER in origins else "")
    return Caller(
        place_of(*own or frames[:1]),
        origin,
        from_python=any(code.co_filename == _API for code in codes[:1]),
        waits_at_once=any(code.co_filename == _API and code.co_name in ("send", "recv") for code in codes[1:2]),
        last_frames={frames.index(frame): frame.f_lineno for frame in _last_frames(own)},
        codes=[frame.f_code for frame in frames],
    )


def _last_frames(own: list[FrameType]) -> list[FrameType]:
    """The user's outermost frame, and each further one that its caller has nothing to do after.

    These can be kept, to show the values of a rank that has returned. To keep any other would put off the freeing of
    its tensors and the closing of its files while the program goes on.
    """
    if not 0 < len(own) < MOST_FRAMES or not is_users(own[0].f_code.co_filename):
        return []
    kept = [own[-1]]
    for frame in reversed(own[:-1]):
        if frame.f_back is not kept[0] or not _has_nothing_left(kept[0]):
            break
        kept.insert(0, frame)
    return kept


def _has_nothing_left(frame: FrameType) -> bool:
    """Whether it is in no loop, and has no later line that calls anything but destroy_process_group."""
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset <= frame.f_lasti:
            continue
        lineno = instruction.positions and instruction.positions.lineno
        if "JUMP_BACKWARD" in instruction.opname and instruction.argval <= frame.f_lasti:
            return False
        is_later_call = instruction.opname.startswith("CALL") and lineno and lineno != frame.f_lineno
        if is_later_call and "destroy_process_group(" not in linecache.getline(frame.f_code.co_filename, lineno or 0):
            return False
    return True


@functools.cache
def _origin(filename: str, function: str) -> str:
    if filename.startswith((LABKIT, *_PASSING_THROUGH)):
        return ""
    if not filename.startswith(TORCH):
        return package_of(filename).replace("typing_extensions", "")  # which only marks a function as deprecated
    by_path = next((part for prefix, part in _PARTS.items() if filename.startswith(TORCH + prefix)), _OTHER)
    return _ORIGINS.get(function) or _ORIGINS.get(function.rpartition(".")[2]) or by_path
