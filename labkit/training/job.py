"""What a strategy is given. The measuring happens in here, so that a strategy holds nothing but its algorithm."""

import math
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from labkit.training import cluster
from labkit.training.channels import Lock, Queue
from labkit.training.data import fetch, shares
from labkit.training.evaluation import WHILE_OTHERS_TRAIN, Evaluator
from labkit.training.memory import (
    CURVE_POINTS,
    MOST_CURVE_POINTS,
    SAMPLES,
    STARTED,
    STOP,
    UPDATES_BEGUN,
    UPDATES_DONE,
    Memory,
)
from labkit.training.optimizers import share_state
from labkit.training.plan import NEED_SHARED_WEIGHTS, Plan, refusal_without_shared_weights
from labkit.training.report import Point, Report
from labkit.training.scoring import copies_that_fit, copy_of, weights_of


class Job:
    """One rank's part in a run: `rank`, `ranks`, `device`, `step` (counting from 1) and `epoch` (likewise)."""

    def __init__(self, plan: Plan, model: nn.Module, memory: Memory, report: Report, epochs: range) -> None:
        self.rank, self.ranks = report.rank, plan.ranks
        self.device = weights_of(model)[0].device
        self.epoch, self.step = epochs.start, epochs.start * plan.steps_per_epoch
        self._plan, self._model, self._memory, self._report, self._epochs = plan, model, memory, report, epochs
        self._evaluator = Evaluator(plan, model, memory, report, self.rank == 0 and plan.evaluate != "dedicated")
        self._homes = [memory.allocate_like(tensor) for tensor in weights_of(model)]
        self._lock, self._queue = Lock(memory, report, self._note_read), Queue(memory, report, plan.delay)
        self._optimizers: list[torch.optim.Optimizer] = []
        self._is_gated = self._ran_out = False
        self._weight, self._read_at = 1.0, 0
        self._loss: torch.Tensor | None = None
        self._between_points = plan.rows * plan.epochs / (1 + min(MOST_CURVE_POINTS - 1, copies_that_fit(model)))

    @property
    def model(self) -> nn.Module:
        """This rank's replica, on its device. Every rank starts with the same weights. Train it in place."""
        return self._model

    @property
    def batches(self) -> Iterator[tuple[Any, Any]]:
        """This rank's share `(x, y)` of each global batch, through all the epochs. Every rank loops over it once."""
        if self._report.started:
            raise RuntimeError("job.batches runs through every epoch by itself. Loop over it once.")
        return self._batches()

    def loss(self, output: Any, y: Any) -> torch.Tensor:
        """The task's loss, weighted by this rank's rows, so that a plain mean over ranks is the whole batch's loss."""
        loss = self._loss = self._plan.task.loss(output, y)
        return loss if self._weight == 1 else loss * self._weight

    def optimizer(self, parameters: Iterable[nn.Parameter], *, shared: bool = False) -> torch.optim.Optimizer:
        """The task's optimizer. With `shared`, all the ranks use one state, and all must ask for it."""
        optimizer = self._plan.task.optimizer(parameters)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(
                f"The Task's optimizer(parameters) must return an optimizer; got {type(optimizer).__name__}."
            )
        if shared:
            share_state(optimizer, self.share)
        else:
            if self._report.optimizers:
                optimizer.load_state_dict(self._report.optimizers.pop(0))
            self._optimizers.append(optimizer)
        optimizer.register_step_pre_hook(self._before_update)
        optimizer.register_step_post_hook(self._after_update)
        return optimizer

    def shared_model(self, *, asynchronous: bool = False) -> nn.Module:
        """`job.model`, with its weights moved to memory that all ranks share. Every rank must call it.

        `asynchronous` says that ranks never wait for each other, so each may stop as soon as patience runs out.
        """
        self._need_shared_memory()
        if self.device.type != "cpu":
            raise ValueError("job.shared_model keeps the weights in the CPU's shared memory. Run it on the CPU.")
        for tensor, home in zip(weights_of(self._model), self._homes):
            tensor.data = home.copy_(tensor.data) if self.rank == 0 else home
        self._evaluator.is_shared, self._evaluator.is_asynchronous = True, asynchronous
        self._is_gated = self._plan.evaluate in WHILE_OTHERS_TRAIN
        self._evaluator.barrier()
        return self._model

    def share(self, tensor: torch.Tensor) -> torch.Tensor:
        """A CPU tensor that all ranks share, with rank 0's values. Every rank must call it, in the same order."""
        self._need_shared_memory()
        shared = self._memory.allocate_like(tensor)
        if self.rank == 0 and self._epochs.start == 0:  # restarted workers go on with what is there
            shared.copy_(tensor.detach())
        self._evaluator.barrier()
        return shared

    @property
    def lock(self) -> Lock:
        """One lock for all the ranks: `with job.lock: ...`."""
        self._need_shared_memory()
        return self._lock

    @property
    def queue(self) -> Queue:
        """One queue for all the ranks, with `put(item)` and `get()`. A large item blocks until it is read."""
        self._need_shared_memory()
        return self._queue

    def _need_shared_memory(self) -> None:
        if self._plan.joined:
            raise ValueError(cluster.no_shared_memory(self._plan.name))

    def _batches(self) -> Iterator[tuple[Any, Any]]:
        plan, memory, report, evaluator = self._plan, self._memory, self._report, self._evaluator
        if plan.evaluate in NEED_SHARED_WEIGHTS and not evaluator.is_shared:
            raise ValueError(refusal_without_shared_weights(plan.evaluate, plan.name))
        slowness = plan.slow_rank.get(self.rank)
        report.now(self.device)
        evaluator.barrier()
        _move_to_own_core(self.rank)
        report.started, memory.counts[STARTED] = time.monotonic(), 1
        for epoch in self._epochs:
            self.epoch = epoch + 1
            for share in shares(plan, self.rank, epoch):
                if evaluator.is_asynchronous and memory.counts[STOP]:
                    return
                self._keep_point_if_due()
                batch = fetch(plan.task.train, share.indices, self.device)
                self.step, self._weight, self._loss = self.step + 1, share.weight, None
                self._note_read()
                if slowness:
                    time.sleep(slowness)
                yield batch
                report.samples += share.rows
                memory.add(SAMPLES, self.rank, share.rows)
            if epoch != self._epochs[-1] and evaluator.after_epoch(self.epoch, is_last=False):
                return
        self._ran_out = True

    def _keep_point_if_due(self) -> None:
        plan, memory = self._plan, self._memory
        if self._evaluator.is_asynchronous:
            samples = memory.total(SAMPLES)  # whichever worker notices takes it: rank 0 may have finished
        elif self.rank == 0:
            epochs, steps = divmod(self.step, plan.steps_per_epoch)
            samples = epochs * plan.rows + steps * plan.batch_size
        else:
            return
        if (due := int(samples / self._between_points)) > memory.counts[CURVE_POINTS]:
            memory.counts[CURVE_POINTS] = due
            seconds = self._report.now(self.device)
            self._report.points.append(Point(samples, seconds, copy_of(self._model)))
            memory.previews[due] = samples, seconds, math.nan if self._loss is None else self._loss.item()

    def _note_read(self) -> None:
        """The weights are about to be read: at the start of a step, or once a lock round the whole step is held."""
        if self._loss is None:
            self._read_at = self._others_updates()

    def _others_updates(self) -> int:
        if not self._evaluator.is_shared:
            return 0
        return self._memory.total(UPDATES_DONE) - self._memory.own(UPDATES_DONE, self.rank)

    def _before_update(self, *_: Any) -> None:
        if self._is_gated:
            asked = time.monotonic()
            self._memory.acquire(Memory.gate(self.rank))
            self._report.waiting += time.monotonic() - asked
        self._memory.add(UPDATES_BEGUN, self.rank)
        self._report.staleness.append(self._others_updates() - self._read_at)

    def _after_update(self, *_: Any) -> None:
        self._memory.add(UPDATES_DONE, self.rank)
        self._report.update_times.append(self._report.now())
        if self._is_gated:
            self._memory.release(Memory.gate(self.rank))


def _move_to_own_core(rank: int) -> None:
    """Ranks that wake each other tend to land on one core, and Linux can be slow to part them."""
    if hasattr(os, "sched_setaffinity"):
        allowed = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [allowed[rank % len(allowed)]])
        os.sched_setaffinity(0, allowed)
