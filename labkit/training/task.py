"""What to train: a model, data, a loss and an optimizer. And how to make the model, and fetch rows, from it."""

import contextlib
import copy
import functools
import math
import numbers
import pickle
import random
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, TensorDataset, default_collate

from labkit.common.tensors import fingerprint, map_leaves
from labkit.world.options import whole_number

CPU = torch.device("cpu")
_generators_in_use = threading.RLock()
_ARGUMENTS = {  # of the fields that are functions
    "model": "",
    "loss": "output, y",
    "optimizer": "parameters",
    "metric": "output, y",
    "collate": "rows",
    "weight": "y",
    "schedule": "optimizer",
    "score": "model",
}


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    """A model to train, with its data, its loss and its optimizer.

    The datasets yield `(x, y)`, or rows that `collate(rows)` makes into that. Instead of a dataset, `train` may be a
    function `train(model, seeds)` that draws a batch with a row for each seed; an epoch then has `epoch_rows` rows.

    `loss(output, y)` is a mean or a sum over the rows, or else a mean over whatever `weight(y)` counts. The metric is
    either `metric(output, y)` of the whole validation set, or `score(model)`.

    `split_by` has a label for each training row, and sends the rows with one label to one rank. `schedule(optimizer)`
    makes a scheduler that advances with each batch. `clip` limits the gradient's norm.
    """

    model: Callable[[], nn.Module]
    train: Any  # a Dataset, or a function that draws batches
    val: Dataset | None
    loss: Callable[[Any, Any], torch.Tensor]
    optimizer: Callable[[Any], torch.optim.Optimizer]
    metric: Callable[[Any, Any], torch.Tensor | float] | None = None
    higher_is_better: bool = True
    split_by: Sequence[int] | torch.Tensor | None = None
    name: str = "task"
    collate: Callable[[list], tuple[Any, Any]] | None = None
    weight: Callable[[Any], torch.Tensor | float] | None = None
    schedule: Callable[[torch.optim.Optimizer], torch.optim.lr_scheduler.LRScheduler] | None = None
    clip: float | None = None
    score: Callable[[nn.Module], torch.Tensor | float] | None = None
    epoch_rows: int = 1024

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
        for name, arguments in _ARGUMENTS.items():
            value = getattr(self, name)
            if not callable(value) and (value is not None or name in ("model", "loss", "optimizer")):
                raise TypeError(
                    f"{name} must be a function, to call as {name}({arguments}); got {type(value).__name__}."
                )
        if self.metric and self.score:
            raise ValueError("metric(output, y) and score(model) both give the metric. Pass only one of them.")
        is_number = isinstance(self.clip, numbers.Real) and not isinstance(self.clip, bool)
        if self.clip is not None and not (is_number and 0 < self.clip <= math.inf):
            raise ValueError(f"clip must be a norm above 0, or None; got {self.clip!r}.")
        if self.draws_batches and (self.collate or self.split_by is not None):
            raise ValueError("collate and split_by are for the rows of a dataset, and train is a function.")
        rows = self.rows
        if self.val is not None:
            _length("val", self.val)
        if self.split_by is not None and np.shape(self.split_by) != (rows,):
            raise ValueError(f"split_by must have one label for each of the {rows:,} training rows.")

    @functools.cached_property
    def draws_batches(self) -> bool:
        return callable(self.train) and not hasattr(self.train, "__getitem__")

    @property
    def rows(self) -> int:
        """How many rows an epoch has."""
        return whole_number("epoch_rows", self.epoch_rows) if self.draws_batches else _length("train", self.train)

    @property
    def can_be_evaluated(self) -> bool:
        return self.val is not None or self.score is not None

    @functools.cached_property
    def key(self) -> str:
        """This tells the runs of two tasks apart, even if the tasks have one name and the runs have been saved."""
        return secrets.token_hex(8)

    def batch(self, rows: int = 8) -> tuple[Any, Any]:
        """The first training rows as `(x, y)`, to try the model and the loss on."""
        return fetch(self, self.train, np.arange(min(rows, self.rows)), self.model() if self.draws_batches else None)

    def __repr__(self) -> str:
        val = "no" if self.val is None else f"{_length('val', self.val):,}"
        return f"<Task {self.name!r}: {self.rows:,} training rows, {val} validation rows>"


def _length(name: str, dataset: Any) -> int:
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__"):
        raise TypeError(
            f"{name} must be a Dataset with __len__ and __getitem__, so that ranks can share out its rows; got "
            f"{type(dataset).__name__}. For a DataLoader, pass its .dataset. For a stream, pass a function "
            "train(model, seeds) that returns a batch."
        )
    if isinstance(dataset, torch.Tensor) or (isinstance(dataset, tuple) and all(map(torch.is_tensor, dataset))):
        raise TypeError(f"{name} must yield (x, y) pairs. Pass {name}=TensorDataset(x, y).")
    if not len(dataset):
        raise ValueError(f"The {name} dataset is empty. Give it at least one row. Only val may be None.")
    return len(dataset)


def fetch(task: Task, dataset: Any, rows: np.ndarray, model: Any) -> tuple[Any, Any]:
    """These rows as one batch. If the task draws its batches, the rows' numbers are their seeds."""
    if is_plain(task, dataset):
        indices = torch.from_numpy(rows)
        batch: Any = [tensor.index_select(0, indices) for tensor in dataset.tensors]
    elif task.draws_batches and dataset is task.train:
        with evaluating(model):
            batch = dataset(model, rows.tolist())
    else:
        items = [dataset[row] for row in rows.tolist()]
        try:
            batch = (task.collate or default_collate)(items)
        except (RuntimeError, TypeError) as error:
            if task.collate:
                raise
            raise TypeError(f"The rows do not stack: {error}. Give the Task collate(rows) -> (x, y).") from None
    if isinstance(batch, Mapping):
        batch = batch, batch
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        got = f"{len(batch)} values" if isinstance(batch, list | tuple) else f"a {type(batch).__name__}"
        raise TypeError(f"A Task's dataset, or its collate, must give (x, y) pairs, not {got}. Group the inputs in x.")
    return batch[0], batch[1]


def is_plain(task: Task, dataset: Dataset) -> bool:
    return type(dataset) is TensorDataset and task.collate is None


def moved(value: Any, device: torch.device) -> Any:
    """A nested value, with each part that has a `to` method on the device."""
    return map_leaves(lambda part: part.to(device) if _can_move(part) else part, value, is_leaf=_can_move)


def _can_move(part: object) -> bool:
    return hasattr(part, "to")


def loss_on(task: Task, device: torch.device) -> Callable[[Any, Any], torch.Tensor]:
    """The task's loss. One that is a module, with class weights for example, is copied to a GPU."""
    if isinstance(task.loss, nn.Module) and device != CPU:
        return copy.deepcopy(task.loss).to(device)
    return task.loss


def weight_of(task: Task, y: Any, rows: int) -> float:
    """What the loss of these rows is a mean over. `y` is as it was fetched, and has not been moved to a GPU."""
    weight = rows if task.weight is None else one_number("weight(y)", task.weight(y))
    if not 0 <= weight < math.inf:
        raise ValueError(f"The Task's weight(y) must be 0 or more; got {weight}.")
    return weight


def one_number(call: str, value: Any) -> float:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        if math.prod(value.shape) == 1:
            return float(value.item())
        raise TypeError(f"{call} must give one number, not an array of shape {tuple(value.shape)}. Take its mean.")
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{call} must give one number, not {'None' if value is None else type(value).__name__}.")
    return float(value)


def build(task: Task, seed: int) -> nn.Module:
    """Models are built wherever they are needed: a copy would lose hooks, and closures over the original."""
    with seeded(seed):
        model = task.model()
        if not isinstance(model, nn.Module):
            raise TypeError(f"The Task's model() must return an nn.Module; got {type(model).__name__}.")
        if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
            model(fetch(task, task.train, np.arange(2) % task.rows, model)[0])
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("The Task's model has no parameter that requires a gradient, so there is nothing to train.")
    return model


def build_own(task: Task, seed: int) -> nn.Module:
    """A model that may be overwritten, even if `task.model` hands out the same layers each time."""
    model = build(task, seed)
    if set(model.parameters()).isdisjoint(build(task, seed).parameters()):
        return model
    own = copy.deepcopy(model)
    reached: list[nn.Module] = []
    with contextlib.ExitStack() as hooks, seeded(seed), evaluating(own):
        for layer in model.modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: reached.append(layer)))
        x, _ = fetch(task, task.train, np.zeros(2, int), own)
        own(moved(x, next(own.parameters()).device))
    if reached:
        raise ValueError(
            "The Task's model() hands out the same layers each time, and a copy of them still calls the originals, as "
            "a lambda over self does. Make the layers inside model(), and load their weights there."
        )
    return own


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    is_training = any(training for _, training in modes)
    if is_training:
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        if is_training:
            model.train(modes[0][1])  # which may do more than set the flags
            for module, training in modes:
                module.training = training


def seed_everything(seed: int) -> None:
    for generator in _torchs_generators():
        generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def random_states() -> tuple:
    """Changes whenever a default generator is drawn from."""
    states = [generator.get_state() for generator in _torchs_generators()]
    return fingerprint(states), pickle.dumps(np.random.get_state()), random.getstate()


def _torchs_generators() -> tuple[torch.Generator, ...]:
    """The GPUs' are among them once CUDA is in use."""
    return torch.default_generator, *torch.cuda.default_generators


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Borrow the process's random generators, one thread at a time, and give them back as they were."""
    with _generators_in_use, contextlib.ExitStack() as give_back:
        for generator in _torchs_generators():
            give_back.callback(generator.set_state, generator.get_state())
        give_back.callback(np.random.set_state, np.random.get_state())
        give_back.callback(random.setstate, random.getstate())
        seed_everything(seed)
        yield
