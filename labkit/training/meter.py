"""Count what a strategy does in one rank: the rows that it trains on, its updates and their staleness, and its memory.

the worker:  begin_batch --> (the strategy's turn) --> end_batch
meanwhile:   job.loss or a backward pass --> the batch counts as trained on
             any optimizer's step        --> an update, with its time and its staleness
"""

import contextlib
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from labkit.common import patches, steps
from labkit.common.tensors import tensors_in
from labkit.training.feeder import Shard
from labkit.training.memory import PeakMemory
from labkit.training.plan import Plan
from labkit.training.replica import Replica
from labkit.training.report import Report
from labkit.training.shared import Shared
from labkit.training.turns import Turns

_MEMORY_SAMPLES = 8  # steps in a run


class Meter:
    def __init__(
        self, plan: Plan, replica: Replica, shared: Shared, report: Report, turns: Turns, peak: PeakMemory
    ) -> None:
        self.shards_used = 0  # a checksum of which parameters had gradients, step by step
        self._plan = plan
        self._replica = replica
        self._shared = shared
        self._report = report
        self._turns = turns
        self._peak = peak
        self._sample_every = max(1, plan.epochs * plan.steps_per_epoch // _MEMORY_SAMPLES)
        self._samples_memory = False
        self._update_lock: Any = None
        self._read_at = 0  # how many updates the others had made when this rank read the weights

        self._y: Any = None  # of the latest batch
        self._weight = 1.0
        self._is_trained_on = False
        # Earlier batches that the strategy still holds, by the id of their y: its weight, or None if it was not used.
        self._earlier: dict[int, tuple[weakref.ref, float | None]] = {}

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Hear of every backward pass and every step, since a strategy may have a loss or an optimizer of its own."""
        with (
            steps.subscribe(self._before_update, self._after_update),
            patches.wrap(torch.autograd, "backward", self._on_backward),
            patches.wrap(torch.autograd, "grad", self._on_backward),
        ):
            yield

    def begin_batch(self, step: int, shard: Shard, y: Any) -> None:
        tensor = _first_tensor(self._y)
        if tensor is not None:
            key = id(tensor)
            reference = weakref.ref(tensor, lambda _: self._earlier.pop(key, None))
            self._earlier[key] = reference, self._weight if self._is_trained_on else None
        self._y = y
        self._weight = shard.weight
        self._is_trained_on = False
        self._samples_memory = step % self._sample_every == 2 % self._sample_every
        self.note_read()

    def end_batch(self, step: int, shard: Shard) -> None:
        if self._samples_memory:
            self._peak.sample_between_steps()
        self._report.offered += shard.samples
        if self._is_trained_on:
            self._report.samples += shard.samples
        else:
            self._report.skipped[step] = shard.samples
        self._shared.samples[self._report.rank] += shard.samples

    def on_loss(self, y: Any, ran_out: bool) -> float:
        """Give the weight of the batch that `y` is from."""
        weight: float | None = self._weight
        tensor = None if y is self._y else _first_tensor(y)
        if tensor is not None and tensor is not _first_tensor(self._y):
            if id(tensor) in self._earlier:
                _, weight = self._earlier[id(tensor)]
            elif ran_out and self._report.samples < self._report.offered and torch.is_grad_enabled():
                weight = None  # a copy of a batch that was fetched ahead
        if weight is None:
            raise RuntimeError(
                f"{self._plan.name} took a later batch before it gave this one to job.loss. job.step, the schedule, "
                "the evaluations and the curve all go by the latest batch, so use each before you take the next."
            )
        self._note_training()
        return weight

    def note_read(self) -> None:
        """The weights are about to be read: at the start of a step, or once a lock round the whole step is held."""
        if not self._is_trained_on:
            self._read_at = self._others_updates()

    def _note_training(self) -> None:
        self._is_trained_on = True
        if self._samples_memory:
            self._peak.sample()

    def _on_backward(self, backward: Callable, *args: Any, **kwargs: Any) -> Any:
        self._note_training()
        return backward(*args, **kwargs)

    def _others_updates(self) -> int:
        done = self._shared.updates_done
        return sum(done) - done[self._report.rank] if self._replica.is_shared else 0

    def _before_update(self, optimizer: Optimizer) -> None:
        replica, report = self._replica, self._report
        if not report.started:
            return
        if not report.staleness:
            report.steps_other_parameters = set(replica.model.parameters()).isdisjoint(steps.parameters_of(optimizer))
        if replica.is_sharded and not replica.gather:
            used = bytes(parameter.grad is not None for parameter in replica.model.parameters())
            self.shards_used = zlib.crc32(used, self.shards_used)
        if self._samples_memory:
            self._peak.sample()
        self._turns.before_update()
        if replica.is_shared and self._plan.policy.others_train:  # an evaluator must not copy half an update
            self._update_lock = self._shared.update_locks[report.rank]
            self._update_lock.__enter__()
        self._shared.updates_begun[report.rank] += 1
        report.staleness.append(self._others_updates() - self._read_at)

    def _after_update(self, _: Optimizer) -> None:
        report = self._report
        if report.started:
            self._shared.updates_done[report.rank] += 1
            report.update_times.append(report.now())
            if self._update_lock:
                self._update_lock.__exit__()


def _first_tensor(y: Any) -> torch.Tensor | None:
    """It stands for its batch, even if the strategy has put it in another container."""
    return next(tensors_in(y), None)
