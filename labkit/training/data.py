"""Which rows each rank gets at each step. Every strategy sees the same global batches in the same order."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import Dataset, TensorDataset, default_collate

from labkit.training.plan import Plan


class Share(NamedTuple):
    indices: torch.Tensor
    rows: int
    weight: float  # 1 for an even share; the weights of one batch add up to the number of ranks


def shares(plan: Plan, rank: int, epoch: int) -> Iterator[Share]:
    order = torch.from_numpy(np.random.default_rng([plan.seed, epoch]).permutation(plan.rows))
    owners = None if plan.task.split_by is None else _owners(torch.as_tensor(plan.task.split_by), plan.ranks)
    for start in range(0, plan.rows, plan.batch_size):
        size = min(plan.batch_size, plan.rows - start)
        if owners is None:
            first, last = -(-size * rank // plan.ranks), -(-size * (rank + 1) // plan.ranks)
            own = order[start + first : start + last]
        else:
            batch = order[start : start + size]
            own = batch[owners[batch] == rank]
        rows = own.numel()
        # A rank with no rows still has to take part, so it borrows some at a weight of 0.
        yield Share(own if rows else order[start : start + min(size, 2)], rows, rows * plan.ranks / size)


def _owners(labels: torch.Tensor, ranks: int) -> torch.Tensor:
    distinct, positions = labels.unique(return_inverse=True)
    return positions * ranks // len(distinct)


def fetch(dataset: Dataset, indices: torch.Tensor, device: torch.device) -> tuple[Any, Any]:
    if type(dataset) is TensorDataset:
        batch: Any = [tensor[indices] for tensor in dataset.tensors]
    else:
        batch = default_collate([dataset[index] for index in indices.tolist()])
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        got = f"{len(batch)} values" if isinstance(batch, list | tuple) else f"a {type(batch).__name__}"
        raise TypeError(
            f"A Task's dataset must yield (x, y) pairs, and this one yields {got}. Group the inputs into x."
        )
    if device.type != "cpu":
        batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch)
    return batch[0], batch[1]
