"""What averaging by hand needs when some gradients are missing or sparse."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

MISSING, SPARSE, DENSE = range(3)


def used_by_any_rank(parameters: Iterable[nn.Parameter]) -> list[Any]:
    """Those that have a gradient on some rank. Afterwards they have one on every rank, in the same layout.

    Calls pair up by order alone, so a rank whose rows did not use a parameter must bring zeros for it. A parameter
    that no rank used keeps None, so that the optimizer leaves it alone. Finding this out takes one small all_reduce.
    """
    parameters = list(parameters)
    if not parameters:
        return []
    own = [_layout(parameter.grad) for parameter in parameters]
    layouts = torch.tensor(own, dtype=torch.uint8, device=parameters[0].device)
    dist.all_reduce(layouts, dist.ReduceOp.MAX)
    for parameter, ours, layout in zip(parameters, own, layouts.tolist()):
        if ours != layout:
            grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = grad.to_sparse(1) if layout == SPARSE else grad.to_dense()
    return [parameter for parameter in parameters if parameter.grad is not None]


def _layout(grad: torch.Tensor | None) -> int:
    if grad is None:
        return MISSING
    return SPARSE if grad.is_sparse else DENSE
