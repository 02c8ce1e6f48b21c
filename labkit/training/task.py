"""What to train: a model, data, a loss and an optimizer."""

from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    """Datasets yield `(x, y)`. `loss(output, y)` and `metric(output, y)` give a mean over the rows.

    `split_by` has a label for each training row, and sends all the rows with one label to one rank.
    """

    model: Callable[[], nn.Module]
    train: Dataset
    val: Dataset | None
    loss: Callable[[Any, Any], torch.Tensor]
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    metric: Callable[[Any, Any], torch.Tensor | float] | None = None
    higher_is_better: bool = True
    split_by: Sequence[int] | torch.Tensor | None = None
    name: str = "task"

    def __post_init__(self) -> None:
        if isinstance(self.model, nn.Module):
            raise TypeError(
                "model must be a function that makes the model, so that every run starts afresh. Pass the class, or "
                f"model=lambda: {type(self.model).__name__}(...)."
            )
        if isinstance(self.optimizer, torch.optim.Optimizer):
            raise TypeError(
                "optimizer must be a function of the parameters, since each rank makes its own. Pass "
                f"optimizer=lambda parameters: torch.optim.{type(self.optimizer).__name__}(parameters, ...)."
            )
        if isinstance(self.loss, type):
            raise TypeError(f"loss must be ready to call as loss(output, y). Pass loss={self.loss.__name__}().")
        if getattr(self.loss, "reduction", "mean") not in ("mean", "batchmean"):
            raise ValueError(
                "loss must be a mean over the rows, for the ranks' shares to add up: use reduction='mean'."
            )
        for name in ("model", "loss", "optimizer", "metric"):
            if not callable(value := getattr(self, name)) and (name, value) != ("metric", None):
                raise TypeError(f"{name} must be a function; got {type(value).__name__}.")
        rows = _length("train", self.train)
        if self.val is not None:
            _length("val", self.val)
        if self.split_by is not None and np.shape(self.split_by) != (rows,):
            raise ValueError(f"split_by must have one label for each of the {rows:,} training rows.")

    def __repr__(self) -> str:
        val = "no" if self.val is None else f"{_length('val', self.val):,}"
        return f"<Task {self.name!r}: {_length('train', self.train):,} training rows, {val} validation rows>"


def _length(name: str, dataset: Any) -> int:
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__"):
        raise TypeError(
            f"{name} must be a Dataset with __len__ and __getitem__, so that ranks can share out its rows; got "
            f"{type(dataset).__name__}. For a DataLoader, pass its .dataset."
        )
    if isinstance(dataset, torch.Tensor) or (isinstance(dataset, tuple) and all(map(torch.is_tensor, dataset))):
        raise TypeError(f"{name} must yield (x, y) pairs. Pass {name}=TensorDataset(x, y).")
    if not len(dataset):
        raise ValueError(
            f"The {name} dataset is empty. Give it at least one row{', or pass val=None' * (name == 'val')}."
        )
    return len(dataset)
