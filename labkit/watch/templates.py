"""What is known of a call before it is made. Most of that is the same each time that a loop comes round."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from labkit.common.words import name_ranks
from labkit.watch.agreement import digest
from labkit.watch.handles import KnownGroup
from labkit.watch.operators import FAMILY, Invocation, Payload
from labkit.watch.origins import Caller
from labkit.watch.record import NOBODY, POINT_TO_POINT, Call, Signature


@dataclass(slots=True, eq=False)
class Template:
    signature: Signature
    peer: int
    tag: int
    size: int
    nbytes: int
    channel: str  # empty if the call cannot be paired
    channel_digest: int
    terms: int  # a digest of what the other members must agree with
    sample: Hashable  # the checks examine a sample of the calls that are alike in this
    ordering: threading.RLock  # its group's
    gloo: Any  # the backend that makes it, if that is gloo; only there is it harmless to take a call's future
    # Who waits for it, if not the caller at once:
    is_handle: bool  # the caller, later
    is_bucket: bool  # DDP, when backward ends
    is_functional: bool  # whatever first uses its result
    is_only_bucket: bool = False  # as it was in the last backward pass


def repeat_key(invocation: Invocation, caller: Caller) -> Hashable | None:
    """Calls with equal keys have the same template. Only a dense all_reduce has a key."""
    if invocation.operator != "allreduce_" or len(invocation.buffers[0]) != 1:
        return None
    tensor, options = invocation.buffers[0][0], invocation.options
    if tensor.layout is not torch.strided or not tensor.is_contiguous():
        return None
    kind = tensor.dtype, tensor.numel(), tensor.device
    return caller, invocation.group, kind, options["reduce_op"], options.get("async_op")


def make_template(rank: int, invocation: Invocation, payload: Payload, caller: Caller, known: KnownGroup) -> Template:
    op, group = payload.op, known.group
    has_peer = payload.peer in range(len(group.members))
    if op in POINT_TO_POINT and payload.peer is not None and not has_peer:
        # gloo does not check this, and waits for ever or crashes.
        raise ValueError(
            f"{op} names rank {payload.peer}, which does not exist: there are {name_ranks(group.members)}."
        )
    peer = group.members[payload.peer or 0] if has_peer else NOBODY
    backend = dist.get_backend(invocation.group) if group.key else ""
    on_gloo = known.gloo is not None and (payload.device == "cpu" or backend == "gloo")
    on_nccl = not on_gloo and "nccl" in backend
    tag = 0 if on_nccl else payload.tag  # NCCL pairs messages by their order alone
    signature = Signature(op, caller.place, group, payload.dtype, payload.reduce_op, caller.origin, payload.device)
    is_paired = group.key and not (op == "recv" and peer == NOBODY)
    channel = Call(rank, signature, peer, tag).channel if is_paired else ""
    family = FAMILY.get(op, op)
    root = None if family == "message" else peer
    is_async = invocation.options.get("async_op", True) and not caller.waits_at_once
    return Template(
        signature,
        peer,
        tag,
        payload.size,
        payload.nbytes,
        channel,
        digest(channel),
        terms=digest((family, payload.dtype, payload.agreed_size, payload.reduce_op, root)),
        sample=hash((caller.place, op, payload.size, payload.is_flat)),
        ordering=known.ordering,
        gloo=known.gloo if on_gloo else None,
        is_handle=is_async and caller.from_python,
        is_bucket=not caller.from_python and caller.origin == "DDP gradients",
        is_functional=is_async and not caller.from_python and not caller.origin.startswith("DDP"),
    )
