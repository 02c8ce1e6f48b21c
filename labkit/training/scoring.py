"""Score a model: the loss as a true mean over the rows, and the metric in one call on all of them."""

import collections
import contextlib
import math
import random
import tempfile
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.data import Dataset

from labkit.common.notices import warn
from labkit.common.tensors import fingerprint
from labkit.training.task import Task, evaluating, fetch, one_number, seeded, weight_of
from labkit.training.weights import tensors_of

SAMPLE_ROWS = 2048
_FEWEST_ROWS = 128
_CHEAP_SAMPLE = 2_000_000  # so many activations take a few milliseconds
_MOST_IN_MEMORY = 256 << 20  # bytes of one output for all the rows; a larger one is kept in a file


class Score(NamedTuple):
    loss: float = math.nan
    metric: float = math.nan


def sample(dataset: Dataset, most: int | None) -> np.ndarray:
    """Random, since every n-th row of sorted or alternating data is no sample. Always the same, to compare by."""
    rows = len(dataset)  # type: ignore[arg-type]
    if most is None or rows <= most:
        return np.arange(rows)
    return np.sort(np.random.default_rng(0).choice(rows, most, replace=False))


def score(
    task: Task, model: nn.Module, dataset: Dataset | None, batch_size: int, most: int | None = None, metric: bool = True
) -> Score:
    """On the whole dataset, or on a sample of `most` rows."""
    if dataset is None:
        return Score()
    rows = sample(dataset, most)
    with evaluating(model), seeded(0):  # random masks or crops are the same each time, and training's are left alone
        if not metric or task.metric is None:
            return Score(_mean_loss(task, model, dataset, rows, batch_size))
        pile = _Pile(task, dataset, rows) if _has_rows_first(task, model, dataset, rows[:1]) else None
        loss = _mean_loss(task, model, dataset, rows, batch_size, pile)
        output, y = (pile and pile.whole()) or _forward(task, model, dataset, rows)
        try:
            value = task.metric(output, y)
        except (ValueError, ArithmeticError):  # a sample may lack a class, and a diverged model gives NaN
            if math.isfinite(loss) and len(rows) == len(dataset):  # type: ignore[arg-type]
                raise
            return Score(loss)
    return Score(loss, one_number("The Task's metric(output, y)", value))


def try_out(task: Task, model: nn.Module, batch_size: int, samples: int) -> int:
    """Meet the task's errors before training. Returns how many rows a curve can afford, if `samples` are trained on."""
    dataset, rows, activations = task.train, sample(task.train, min(batch_size, _FEWEST_ROWS)), list[int]()

    def count(_layer: nn.Module, _inputs: Any, output: Any) -> None:
        activations.extend(leaf.numel() for leaf in pytree.tree_leaves(output) if torch.is_tensor(leaf))

    with contextlib.ExitStack() as hooks, evaluating(model):
        for layer in model.modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(count))
        try:
            _mean_loss(task, model, dataset, rows, batch_size)
        except Exception as error:
            if isinstance(fetch(task, dataset, rows)[1], Mapping) and not task.collate:
                error.add_note("The model and the loss each get the dict of a batch. To split it, give collate=.")
            raise
    score(task, model, task.val, batch_size, _FEWEST_ROWS)
    # Counted, not timed, so that the same call always gives the same curve.
    cheap = _CHEAP_SAMPLE * len(rows) // (sum(activations) or _CHEAP_SAMPLE * len(rows))
    return min(max(cheap, samples // 128, _FEWEST_ROWS), SAMPLE_ROWS)


def warn_unless_shards_add_up(task: Task, model: nn.Module) -> None:
    """Best on trained weights: with the first ones every row has much the same loss, however it is weighted."""
    differs = task.weight is None and torch.is_tensor(getattr(task.loss, "weight", None))
    differs &= isinstance(task.loss, nn.CrossEntropyLoss | nn.NLLLoss)  # a sample may miss the rare class
    rows = np.random.default_rng(0).permutation(sample(task.train, 256))
    with evaluating(model):
        output, y = _forward(task, model, task.train, rows[:16])
        values = filter(torch.is_tensor, pytree.tree_leaves([tensors_of(model)[0], output, task.loss(output, y)]))
        rounding = max([1e-4, *(8 * torch.finfo(value.dtype).eps for value in values if value.is_floating_point())])
        for batch in np.array_split(rows, math.ceil(len(rows) / 16)):
            whole, parts = (_mean_loss(task, model, task.train, batch, size) for size in (16, 5))
            if math.isfinite(whole) and not math.isclose(whole, parts, rel_tol=rounding, abs_tol=rounding / 10):
                differs = whole == _mean_loss(task, model, task.train, batch, 16)  # or else it is random
                break
    if differs:
        warn(
            f"the loss of {task.name!r} is not a mean over {'weight(y)' if task.weight else 'the rows'}, so "
            "the ranks' shards do not add up to the batch, and loss and val_loss are off. With padding or class "
            "weights, give the Task weight=, as in lambda y: (y != -100).sum() or lambda y: class_weights[y].sum()."
        )


def _forward(task: Task, model: nn.Module, dataset: Dataset, rows: np.ndarray) -> tuple[Any, Any]:
    x, y = fetch(task, dataset, rows, tensors_of(model)[0].device)
    return model(x), y


def _has_rows_first(task: Task, model: nn.Module, dataset: Dataset, row: np.ndarray) -> bool:
    """Whether one more row lengthens the first dimension, and no other. A size alone may match by chance."""
    two, three = (pytree.tree_leaves(_forward(task, model, dataset, row.repeat(count))) for count in (2, 3))
    tensors = [(one, other) for one, other in zip(two, three) if torch.is_tensor(one)]
    return all(one.shape[:1] == (2,) and other.shape == (3, *one.shape[1:]) for one, other in tensors)


def _mean_loss(
    task: Task, model: nn.Module, dataset: Dataset, rows: np.ndarray, size: int, pile: "_Pile | None" = None
) -> float:
    total = weights = 0.0
    starts = list(range(0, len(rows), size))
    if task.collate:
        random.Random(0).shuffle(starts)  # or rows sorted by length would widen the pile at every batch
    for start in starts:
        place = slice(start, start + size)
        output, y = _forward(task, model, dataset, rows[place])
        if pile:
            pile.add(place, (output, y))
        if weight := weight_of(task, y, len(rows[place])):
            total += one_number("The Task's loss(output, y)", task.loss(output, y)) * weight
            weights += weight
    return total / weights if weights else math.nan


class _Pile:
    """The `(output, y)` of every batch, joined as if the rows had been one batch."""

    def __init__(self, task: Task, dataset: Dataset, rows: np.ndarray) -> None:
        self._task, self._dataset, self._rows = task, dataset, rows
        self._leaves: list[Any] = []
        self._shapes: list[tuple[slice, list[tuple]]] = []  # of each batch's leaves, without the rows
        self._structure: Any = None
        self._joins = True

    def add(self, place: slice, pair: tuple[Any, Any]) -> None:
        leaves, structure = pytree.tree_flatten(pair)
        rows = (len(self._rows[place]),)
        self._joins &= all(leaf is None or (torch.is_tensor(leaf) and leaf.shape[:1] == rows) for leaf in leaves)
        self._joins &= not self._leaves or structure == self._structure
        if not self._joins:
            return
        self._structure, self._leaves = structure, self._leaves or [None] * len(leaves)
        self._shapes.append((place, [() if leaf is None else tuple(leaf.shape[1:]) for leaf in leaves]))
        for index, (whole, part) in enumerate(zip(self._leaves, leaves)):
            if part is None:
                continue
            shape = len(self._rows), *(part.shape[1:] if whole is None else map(max, part.shape[1:], whole.shape[1:]))
            if whole is None or whole.shape != shape:
                self._leaves[index] = _zeros(shape, part)
                if whole is not None:
                    self._leaves[index][tuple(map(slice, whole.shape))] = whole
            self._leaves[index][(place, *map(slice, part.shape[1:]))] = part

    def whole(self) -> tuple[Any, Any] | None:
        """None unless everything in a batch is a tensor with the rows first, padded in a way that can be copied."""
        if not self._joins:
            return None
        pair = pytree.tree_unflatten(self._leaves, self._structure)
        outputs = len(pytree.tree_leaves(pair[0]))
        for index, whole in enumerate(self._leaves):
            if len({shapes[index] for _, shapes in self._shapes}) > 1:
                if (padding := self._padding(index, is_output=index < outputs)) is None:
                    return None
                for place, shapes in self._shapes:
                    whole[place] = padding.widen(whole[(place, *map(slice, shapes[index]))], whole.shape)
        return pair

    def _padding(self, index: int, is_output: bool) -> "_Padding | None":
        """See what `collate` does to a narrow batch beside a wide one. Outputs get zeros, on the same side."""
        by_size = sorted(self._shapes, key=lambda batch: math.prod(batch[1][index]))
        narrow, wide = self._rows[by_size[0][0]], self._rows[by_size[-1][0]]
        batches = (fetch(self._task, self._dataset, rows) for rows in (narrow, wide, np.concatenate([narrow, wide])))
        leaves = list(zip(*map(pytree.tree_leaves, batches)))
        if not is_output:
            return _Padding.of(*leaves[index - len(self._leaves)])
        sides = {padding.on_the_left for leaf in leaves if (padding := _Padding.of(*leaf))}
        return _Padding(sides.pop(), 0) if len(sides) == 1 else None


class _Padding(NamedTuple):
    on_the_left: bool
    value: Any

    @classmethod
    def of(cls, narrow: Any, wide: Any, both: Any) -> "_Padding | None":
        """The one that makes `both` of the others, in any order of the rows, since `collate` may sort them."""
        if not (torch.is_tensor(both) and both.dim() > 1 and both.numel() and narrow.shape[1:] != both.shape[1:]):
            return None
        wanted, rows = sorted(map(fingerprint, both)), both.flatten(1)
        for on_the_left, edge in ((False, rows[:, -1]), (True, rows[:, 0])):
            for value, _ in collections.Counter(edge.tolist()).most_common(3):
                padding = cls(on_the_left, value)
                parts = [padding.widen(part, both.shape) for part in (narrow, wide)]
                if sorted(map(fingerprint, torch.cat(parts))) == wanted:
                    return padding
        return None

    def widen(self, part: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        widened = part.new_full((len(part), *shape[1:]), self.value)
        sizes = zip(part.shape, widened.shape)
        widened[tuple(slice(full - own, None) if self.on_the_left else slice(own) for own, full in sizes)] = part
        return widened


def _zeros(shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    if (size := math.prod(shape) * like.element_size()) <= _MOST_IN_MEMORY:
        return like.new_zeros(shape)
    with tempfile.TemporaryFile() as file:  # the system can drop a file's pages whenever it needs the memory
        return torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=size)).view(like.dtype).view(shape)
