"""Which rows each rank gets at each step. Every strategy sees the same global batches in the same order."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import Dataset, TensorDataset, default_collate

from labkit.training.plan import Plan

_CPU = torch.device("cpu")


class Share(NamedTuple):
    indices: torch.Tensor
    rows: int
    weight: float  # 1 for an even share; the weights of one batch add up to the number of ranks


def shares(plan: Plan, rank: int, epoch: int) -> Iterator[Share]:
    order = np.random.default_rng([plan.seed, epoch]).permutation(plan.rows)  # NumPy slices far quicker than torch
    owners = None if plan.task.split_by is None else _owners(np.asarray(plan.task.split_by), plan.ranks)
    ranks = plan.ranks
    for start in range(0, plan.rows, plan.batch_size):
        batch = order[start : start + plan.batch_size]
        size = len(batch)
        if owners is None:
            own = batch[math.ceil(size * rank / ranks) : math.ceil(size * (rank + 1) / ranks)]
        else:
            own = batch[owners[batch] == rank]
        # A rank with no rows still has to take part, so it borrows some at a weight of 0.
        yield Share(torch.from_numpy(own if len(own) else batch[:2]), len(own), len(own) * ranks / size)


def _owners(labels: np.ndarray, ranks: int) -> np.ndarray:
    distinct, positions = np.unique(labels, return_inverse=True)
    return positions * ranks // len(distinct)


def fetch(dataset: Dataset, indices: torch.Tensor, device: torch.device) -> tuple[Any, Any]:
    if type(dataset) is TensorDataset:
        batch: Any = [tensor.index_select(0, indices) for tensor in dataset.tensors]
    else:
        batch = default_collate([dataset[index] for index in indices.tolist()])
    if not isinstance(batch, (list, tuple)) or len(batch) != 2:
        got = f"{len(batch)} values" if isinstance(batch, list | tuple) else f"a {type(batch).__name__}"
        raise TypeError(
            f"A Task's dataset must yield (x, y) pairs, and this one yields {got}. Group the inputs into x."
        )
    if device != _CPU:
        batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch)
    return batch[0], batch[1]
