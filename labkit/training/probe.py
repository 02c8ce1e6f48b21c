"""Try a task on one batch before training, to meet its errors early and to measure what labkit must know of it.

The hard question is how the loss combines over shards. It is answered with gradients, since at the first weights every
row has much the same loss, however the rows are weighted:

    the probe batch --> loss --> gradient --------------------------+
          |                                                         +--> their relative distance
          +--> four uneven shards --> losses --> weighted gradient -+

The shards are weighted as for a mean, and then as for a sum. What counts as the same is measured too, by taking the
whole batch twice, which allows for half precision and for a loss that draws random numbers.
"""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from labkit.common.tensors import fingerprint, leaves, map_leaves, tensors_in
from labkit.training.optimizers import gradient_norm
from labkit.training.scoring import FEWEST_ROWS, MOST_ROWS, Scorer, sample
from labkit.training.task import (
    CPU,
    Task,
    evaluating,
    fetch,
    is_plain,
    loss_on,
    moved,
    one_number,
    random_states,
    seeded,
    weight_of,
)
from labkit.training.weights import device_of

_CHEAP = 2_000_000  # so many activations take a few milliseconds
_ROUNDING = 2e-3  # rounding may tip a ReLU, which changes a gradient by far more than the last digit
_WHOLE = slice(None)
Part = Callable[[slice], tuple[Any, Any]]  # gives some rows of the probe batch, as (x, y)


class Probe(NamedTuple):
    is_sum: bool = False  # the loss is a sum over the rows, and not a mean
    error: float = 0.0  # how far the shards' combined gradient is from the whole batch's; 0 if it is the same
    refusal: str = ""  # why ranks cannot combine their shards' gradients, if they cannot
    has_random_weights: bool = False  # weight(y) changes from one fetch of a row to the next
    is_sparse: bool = False  # some gradient is
    cheap_rows: int = 0  # so many rows can be scored in a few milliseconds
    submodules: tuple[str, ...] = ()

    def curve_rows(self, samples: int) -> int:
        """How many rows each point of a curve can afford. It is counted, not timed, so that a curve repeats."""
        return min(max(self.cheap_rows, samples // 128, FEWEST_ROWS), MOST_ROWS)


def probe(task: Task, model: nn.Module, batch_size: int) -> Probe:
    rows = _choose_rows(task, min(max(batch_size, 12), 64))
    # cuDNN has no backward pass for a recurrent layer in evaluation mode.
    without_cudnn = torch.backends.cudnn.flags(enabled=False) if device_of(model) != CPU else contextlib.nullcontext()
    in_training = [module for module in model.modules() if module.training]
    with evaluating(model), without_cudnn:
        activations = _count_activations(task, model, rows)
        _as_later_in_training(task, model, rows, in_training)
        is_sum, error, is_loss_at_fault = _combination(task, model, rows)
        model.eval()
    Scorer(task, batch_size, is_sum).validate(model, FEWEST_ROWS)

    refusal = ""
    has_class_weights = isinstance(task.loss, nn.CrossEntropyLoss | nn.NLLLoss) and task.loss.weight is not None
    # The probe batch may lack the rare class. With probabilities for targets, such a loss is a plain mean.
    if has_class_weights and not is_sum and not fetch(task, task.train, rows, model)[1].is_floating_point():
        is_loss_at_fault |= len(task.loss.weight.unique()) > 1  # type: ignore[attr-defined]
    if is_loss_at_fault and task.weight is None:
        refusal = (
            "Its loss is neither a mean nor a sum over the rows, so the shards' gradients would not add up to the "
            "batch's. Say what it is a mean over with weight=, as in weight=lambda y: (y != -100).sum() for padding, "
            "or weight=lambda y: class_weights[y].sum(). If no weight can make it exact, as with a contrastive loss, "
            "weight=len trains all the same, with a finding."
        )

    def weights(seed: int) -> list[float]:
        if task.weight is None or is_plain(task, task.train):
            return []
        with seeded(seed):
            return [weight_of(task, fetch(task, task.train, row, model)[1], 1) for row in rows.reshape(-1, 1)]

    first_weights = weights(0)
    if weights(0) != first_weights:
        refusal = (
            "Each rank must know the weight= of every other rank's shard, and here the same rows weigh something else "
            "each time. Have collate and the dataset draw from the default generators, not from one of their own."
        )
    return Probe(
        is_sum,
        error,
        refusal,
        has_random_weights=task.draws_batches or weights(1) != first_weights,
        is_sparse=any(parameter.grad is not None and parameter.grad.is_sparse for parameter in model.parameters()),
        cheap_rows=_CHEAP * len(rows) // activations if activations else 0,
        submodules=tuple(name for name, _ in model.named_modules(remove_duplicate=False)),
    )


def _choose_rows(task: Task, count: int) -> np.ndarray:
    """A random sample. Where the labels can be seen, it has the rarest, since that may weigh the most."""
    rows = np.resize(np.random.default_rng(0).permutation(sample(task.rows, count)), count)
    labels = task.train.tensors[-1] if is_plain(task, task.train) else None
    if labels is not None and labels.dim() == 1 and not labels.is_floating_point():
        _, first_rows, counts = np.unique(labels.cpu(), return_index=True, return_counts=True)
        rows[0] = first_rows[counts.argmin()]
    return rows


def _count_activations(task: Task, model: nn.Module, rows: np.ndarray) -> int:
    sizes: list[int] = []

    def count(_layer: nn.Module, _inputs: Any, output: Any) -> None:
        sizes.extend(tensor.numel() for tensor in tensors_in(output))

    x, y = moved(fetch(task, task.train, rows, model), device_of(model))
    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(count))
        try:
            one_number("The Task's loss(output, y)", loss_on(task, device_of(model))(model(x), y))
        except Exception as error:
            if isinstance(y, Mapping) and not task.collate:
                error.add_note("The model and the loss each get the dict of a batch. To split it, give collate=.")
            raise
    return sum(sizes)


def _as_later_in_training(task: Task, model: nn.Module, rows: np.ndarray, in_training: list[nn.Module]) -> None:
    """Bring out terms of the loss that weights of zero hide, or that the user's own modules add only in training."""
    for parameter in model.parameters():
        if parameter.requires_grad and not parameter.any():
            parameter.normal_(std=0.05)
    x, _ = moved(fetch(task, task.train, rows, model), device_of(model))
    for module in in_training:  # but not torch's own, since dropout and BatchNorm are known not to add up
        module.training = not str(getattr(module.forward, "__module__", "torch.")).startswith("torch.")
    before = fingerprint([*model.buffers()]), random_states()
    model(x)
    if before != (fingerprint([*model.buffers()]), random_states()):  # the shards could not add up, whatever the loss
        model.eval()


def _combination(task: Task, model: nn.Module, rows: np.ndarray) -> tuple[bool, float, bool]:
    """Whether the loss is a sum, how far the shards are from adding up, and whether that is the fault of the loss."""

    def fetched(place: slice) -> tuple[Any, Any]:
        return fetch(task, task.train, rows[place], model)

    is_sum, distance, allowed = _best_weighting(task, model, fetched, len(rows))
    if distance <= _ROUNDING:
        return is_sum, 0.0, False
    error = distance if distance > allowed else 0.0

    # A shard that is fetched by itself may have other padding or other random masks. A slice of one batch has not.
    batch = fetched(_WHOLE)
    if all(torch.is_tensor(leaf) and leaf.shape[:1] == rows.shape for leaf in leaves(batch)):
        with contextlib.suppress(RuntimeError, ValueError, IndexError):  # the model may need the padding to fit
            is_sum, distance, allowed = _best_weighting(
                task, model, lambda place: map_leaves(lambda tensor: tensor[place].clone(), batch), len(rows)
            )
    if distance > allowed:
        return False, distance, True
    return is_sum, error, False


def _best_weighting(task: Task, model: nn.Module, part: Part, rows: int) -> tuple[bool, float, float]:
    """Whether a sum fits better than a mean, the distance that is then left, and the most that noise explains."""
    places = [slice(2), slice(2, 5), slice(5, 9), slice(9, rows)]
    shards = [part(place) for place in places]
    weights = [weight_of(task, y, len(range(rows)[place])) for (_, y), place in zip(shards, places)]
    shares = [(weight / sum(weights), shard) for weight, shard in zip(weights, shards) if weight]
    as_mean = _distance(task, model, part(_WHOLE), shares)
    if as_mean <= _ROUNDING:
        return False, as_mean, _ROUNDING
    as_sum = _distance(task, model, part(_WHOLE), [(1, part(place)) for place in places])
    noise = _distance(task, model, part(_WHOLE), [(0.3, part(_WHOLE)), (0.7, part(_WHOLE))])
    return as_sum < as_mean, min(as_sum, as_mean), _ROUNDING + 4 * noise


@torch.enable_grad()
def _distance(task: Task, model: nn.Module, whole: tuple, shards: list[tuple[float, tuple]]) -> float:
    """The relative distance of the weighted shards' loss from the whole batch's, plus that of their gradients."""
    device = device_of(model)

    def add_gradient(factor: float, batch: tuple) -> float:
        x, y = moved(batch, device)
        loss = factor * loss_on(task, device)(model(x), y)
        if getattr(loss, "requires_grad", False):
            loss.backward()
        return one_number("The Task's loss(output, y)", loss)

    model.zero_grad()
    losses = [add_gradient(1, whole)]
    norm = gradient_norm(model.parameters()).item()
    if not math.isfinite(losses[0] + norm):  # nothing can be learnt from this batch
        return 0.0
    losses += [add_gradient(-factor, shard) for factor, shard in shards]
    distance = abs(sum(losses)) / (sum(map(abs, losses)) or 1) + gradient_norm(model.parameters()).item() / (norm or 1)
    return math.inf if math.isnan(distance) else distance
