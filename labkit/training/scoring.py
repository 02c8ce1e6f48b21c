"""Score a model: the loss as a true mean over the rows, and the metric in one call on all of them."""

import math
import random
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from labkit.common.tensors import tensors_in
from labkit.training.joining import JoinedBatches
from labkit.training.task import CPU, Task, evaluating, fetch, loss_on, moved, one_number, seed_everything, weight_of
from labkit.training.weights import device_of

FEWEST_ROWS = 128  # in a sample that stands for a dataset
MOST_ROWS = 2048


class Score(NamedTuple):
    loss: float = math.nan
    metric: float = math.nan


def sample(rows: int, most: int | None) -> np.ndarray:
    """Random, since every n-th row of sorted or alternating data is no sample. Always the same, to compare by."""
    if most is None or rows <= most:
        return np.arange(rows)
    return np.sort(np.random.default_rng(0).choice(rows, most, replace=False))


class Scorer(NamedTuple):
    """Each scoring seeds the generators, so as to draw the same masks. Use it inside `seeded`, which restores them."""

    task: Task
    batch_size: int
    is_sum: bool = False  # the task's loss is a sum over the rows

    def training_loss(self, model: nn.Module, most: int) -> float:
        """On a sample of at most so many rows, or on one batch if the task has to draw them."""
        task = self.task
        rows = np.arange(self.batch_size) if task.draws_batches else sample(task.rows, most)
        seed_everything(0)
        with evaluating(model):
            return self._mean_loss(model, task.train, rows)

    def validate(self, model: nn.Module, most: int | None = None) -> Score:
        """On the whole validation set, or on a sample of `most` rows."""
        task = self.task
        seed_everything(0)
        with evaluating(model):
            score = Score() if task.val is None else self._on_dataset(model, task.val, most)
            if task.score:
                return Score(score.loss, one_number("The Task's score(model)", task.score(model)))
        return score

    def _on_dataset(self, model: nn.Module, dataset: Any, most: int | None) -> Score:
        rows = sample(len(dataset), most)
        if self.task.metric is None:
            return Score(self._mean_loss(model, dataset, rows))
        joined = None
        if len(rows) <= self.batch_size or self._has_rows_first(model, dataset, rows[:1]):
            joined = JoinedBatches(rows, lambda chosen: fetch(self.task, dataset, chosen, model))
        loss = self._mean_loss(model, dataset, rows, joined)
        output, y = (joined and joined.whole()) or moved(self._forward(model, dataset, rows), CPU)
        try:
            value = self.task.metric(output, y)
        except (ValueError, ArithmeticError):  # a sample may lack a class, and a diverged model gives NaN
            if math.isfinite(loss) and len(rows) == len(dataset):
                raise
            return Score(loss)
        return Score(loss, one_number("The Task's metric(output, y)", value))

    def _forward(self, model: nn.Module, dataset: Any, rows: np.ndarray) -> tuple[Any, Any]:
        """The model's output, and `y` as it was fetched."""
        x, y = fetch(self.task, dataset, rows, model)
        return model(moved(x, device_of(model))), y

    def _has_rows_first(self, model: nn.Module, dataset: Any, row: np.ndarray) -> bool:
        """Whether one more row lengthens the first dimension, and no other. A size alone may match by chance."""
        two, three = (tensors_in(self._forward(model, dataset, row.repeat(count))) for count in (2, 3))
        return all(one.shape[:1] == (2,) and other.shape == (3, *one.shape[1:]) for one, other in zip(two, three))

    def _mean_loss(
        self, model: nn.Module, dataset: Any, rows: np.ndarray, joined: JoinedBatches | None = None
    ) -> float:
        device = device_of(model)
        loss_of = loss_on(self.task, device)
        total = weights = 0.0
        starts = list(range(0, len(rows), self.batch_size))
        if self.task.collate:
            random.Random(0).shuffle(starts)  # or rows sorted by length would widen `joined` at every batch
        for start in starts:
            place = slice(start, start + self.batch_size)
            output, y = self._forward(model, dataset, rows[place])
            if joined:
                joined.add(place, (output, y))
            weight = weight_of(self.task, y, len(rows[place]))
            if weight:
                loss = one_number("The Task's loss(output, y)", loss_of(output, moved(y, device)))
                total += loss if self.is_sum else loss * weight
                weights += weight
        return total / weights if weights else math.nan
