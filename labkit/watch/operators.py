"""Read a c10d operator's arguments: what is sent, and what the other ranks must agree with."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from labkit.watch import torch_internals

# operator: its name in torch.distributed, and the family of operators that gloo lets it pair with
OPERATORS = {
    "allreduce_": ("all_reduce", "all_reduce"),
    "allreduce_coalesced_": ("all_reduce_coalesced", "all_reduce"),
    "allgather_": ("all_gather", "all_gather"),
    "_allgather_base_": ("all_gather_into_tensor", "all_gather"),
    "allgather_coalesced_": ("all_gather_coalesced", "all_gather"),
    "allgather_into_tensor_coalesced_": ("all_gather_coalesced", "all_gather"),
    "reduce_scatter_": ("reduce_scatter", "reduce_scatter"),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", "reduce_scatter_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor", "reduce_scatter_tensor"),
    "alltoall_": ("all_to_all", "all_to_all"),
    "alltoall_base_": ("all_to_all_single", "all_to_all"),
    "broadcast_": ("broadcast", "broadcast"),
    "reduce_": ("reduce", "reduce"),
    "gather_": ("gather", "gather"),
    "gather_into_tensor_": ("gather_into_tensor", "gather"),
    "scatter_": ("scatter", "scatter"),
    "barrier": ("barrier", "barrier"),
    "monitored_barrier_": ("monitored_barrier", "monitored_barrier"),
    "send": ("send", "message"),
    "recv_": ("recv", "message"),
    "recv_any_source_": ("recv", "message"),
}
FAMILY = dict(OPERATORS.values())
_REDUCE_OPS = dict(enumerate(["SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM"]))


class Invocation(NamedTuple):
    """A call that is about to be made."""

    operator: str
    buffers: tuple  # the arguments before the group: (tensors,) or (outputs, inputs)
    group: dist.ProcessGroup
    options: dict[str, Any]  # those after it, by name
    dispatch: Callable[[dist.ProcessGroup | None], tuple[Any, dist.Work | None]]  # makes it, on another group if given


class Payload(NamedTuple):
    op: str
    outputs: list[torch.Tensor]  # for a call that works in place, the same list as `inputs`
    inputs: list[torch.Tensor]
    device: str = "cpu"
    dtype: str = ""
    size: int = 0
    nbytes: int = 0
    reduce_op: str = ""
    peer: int | None = None  # the root or the other end, as a rank of the group
    tag: int = 0
    agreed_size: Any = None  # what must be the same on every rank
    splits: tuple[list[int], list[int]] | None = None  # all_to_all: elements for, and from, each rank

    @property
    def is_flat(self) -> bool:
        return all([tensor.is_sparse or tensor.is_contiguous() for tensor in self.outputs + self.inputs])


def read_payload(invocation: Invocation, group_size: int) -> Payload:
    operator, buffers, options = invocation.operator, invocation.buffers, invocation.options
    op = OPERATORS[operator][0] if operator in OPERATORS else operator.strip("_")
    outputs = _flat(buffers[0]) if buffers else []
    inputs = _flat(buffers[-1]) if len(buffers) > 1 else outputs
    own = outputs if op == "scatter" else inputs
    if not own:
        return Payload(op, outputs, inputs)
    first = own[0]
    device = "cpu" if first.is_cpu else first.device.type
    if op.endswith("barrier"):
        return Payload(op, [], [], device)

    size = sum([tensor.numel() for tensor in own])
    dtype = str(first.dtype).removeprefix("torch.")
    # Of an operator that is newer than labkit, only the name is known to have to agree.
    agreed_size: Any = size if operator in OPERATORS else None
    splits = None
    if first.is_sparse:
        dtype = f"sparse {dtype}"
        nbytes = torch_internals.sparse_bytes(first)
    else:
        nbytes = size * first.element_size()
    if op == "all_gather" and len({tensor.numel() for tensor in outputs}) > 1:  # NCCL takes uneven parts
        agreed_size = tuple(tensor.numel() for tensor in outputs)
    elif op == "all_to_all":
        agreed_size, splits = None, ([part.numel() for part in inputs], [part.numel() for part in outputs])
    elif op == "all_to_all_single":
        sent = _split(first, options.get("input_split_sizes"), group_size)
        agreed_size, splits = None, (sent, _split(outputs[0], options.get("output_split_sizes"), group_size))

    reduce_op = _REDUCE_OPS.get(options["reduce_op"], "?") if "reduce_op" in options else ""
    peer = options.get("root_rank", options.get("dst", options.get("src")))
    tag = options.get("tag", 0)
    return Payload(op, outputs, inputs, device, dtype, size, nbytes, reduce_op, peer, tag, agreed_size, splits)


def _flat(buffer: Any) -> list[torch.Tensor]:
    if not isinstance(buffer, list):
        return [buffer] if isinstance(buffer, torch.Tensor) else []
    return [tensor for part in buffer for tensor in part] if buffer and isinstance(buffer[0], list) else buffer


def _split(tensor: torch.Tensor, rows: list[int] | None, group_size: int) -> list[int]:
    if not rows:
        return [tensor.numel() // group_size] * group_size
    return [count * tensor.shape[1:].numel() for count in rows]
