"""Small models and data, what one process makes of them, and what a driver can observe of an answer."""

import copy
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

Batch = tuple[torch.Tensor, ...]
Named = dict[str, Any]  # a tensor for each parameter, or None for a gradient that it does not have

# Neither a world size nor a number of batches, so that a wrong factor tells which of them it came from.
OUTPUTS = 5


def mlp(hidden: int, outputs: int = OUTPUTS) -> nn.Sequential:
    return nn.Sequential(nn.Linear(4, hidden), nn.Tanh(), nn.Linear(hidden, outputs))


def shards(sizes: Iterable[int]) -> list[Batch]:
    """Regression data for `mlp`. Each shard has its own mean, so that no rank can stand in for the others."""
    return [(torch.randn(size, 4) + rank / 2, torch.randn(size, OUTPUTS) - rank) for rank, size in enumerate(sizes)]


def whole(batches: Iterable[Batch]) -> Batch:
    return tuple(torch.cat(parts) for parts in zip(*batches))


def weights(model: nn.Module) -> Named:
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def grads(model: nn.Module) -> Named:
    return {f"{name}.grad": parameter.grad for name, parameter in model.named_parameters()}


def gradient(model: nn.Module, batch: Batch, loss: Callable = nn.functional.mse_loss) -> Named:
    """Leaves the model as it was."""
    twin = copy.deepcopy(model)
    twin.zero_grad()
    loss(twin(batch[0]), batch[1]).backward()
    return grads(twin)


def added(*terms: Named, times: float = 1.0) -> Named:
    """Parameter by parameter, under the first term's names."""
    by_parameter = zip(terms[0], zip(*(term.values() for term in terms)))
    return {name: None if parts[0] is None else sum(parts) * times for name, parts in by_parameter}


@torch.no_grad()
def descend(model: nn.Module, direction: Named, lr: float) -> None:
    """By hand, because the first use of torch.optim would cost the notebook seconds of imports."""
    for parameter, part in zip(model.parameters(), direction.values()):
        if part is not None:
            parameter.sub_(part, alpha=lr)


def column(rows: Sequence[Sequence[Any]], index: int) -> list[Any]:
    """One of each rank's arguments, or one part of what each rank's driver returned."""
    return [row[index] for row in rows]


class Tanh(nn.Tanh):
    """Goes into the middle of an `mlp`. Unlike a hook, it also sees the rows of a direct call of `forward`."""

    def __init__(self, observe: Callable[[torch.Tensor], object]) -> None:
        super().__init__()
        self._observe = observe

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        output = hidden.tanh()
        self._observe(output)
        return output


def count_rows(model: nn.Sequential) -> list[int]:
    """In a rank: a list that gains the number of rows in each forward pass."""
    rows = [0]
    model[1] = Tanh(lambda output: rows.append(output.numel() // output.shape[-1]))
    return rows


def seed_own_generators() -> Callable[[], bool]:
    """In a rank: give it random numbers of its own. The function returned says whether they have not been reset."""
    seed = 7_654_321 + dist.get_rank()
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)

    def draws() -> list[float]:
        return [torch.rand((), dtype=torch.float64).item(), np.random.rand(), random.random()]

    earlier = draws()

    def were_kept() -> bool:
        later: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(later, draws())
        are_fresh = all(len({old, *new}) == 1 + len(new) for old, *new in zip(earlier, *later))
        return are_fresh and torch.initial_seed() == seed

    return were_kept
