"""The evaluation policies: who evaluates, on which weights, and what the others do meanwhile."""

import contextlib
import copy
import math
import time

import torch
import torch.distributed as dist
from torch import nn

from labkit.training.memory import FINISHED, SAMPLES, STARTED, STOP, UPDATES_BEGUN, UPDATES_DONE, Memory
from labkit.training.plan import Plan
from labkit.training.report import Evaluation, Report
from labkit.training.scoring import Score, Weights, copies_that_fit, copy_of, has_changed, load, score, weights_of

WHILE_OTHERS_TRAIN = ("every_worker", "one_worker", "dedicated", "snapshot")


class Evaluator:
    def __init__(self, plan: Plan, model: nn.Module, memory: Memory, report: Report, decides: bool) -> None:
        """Exactly one process `decides` when to stop early."""
        self.is_shared = self.is_asynchronous = False
        self._plan, self._model, self._memory, self._report, self._decides = plan, model, memory, report, decides
        self._device = weights_of(model)[0].device
        self._spare = copy.deepcopy(model) if plan.evaluate == "snapshot" and report.rank == 0 else None
        self._best, self._evaluations_since_best = -math.inf, 0
        self._room_for_copies = copies_that_fit(model)

    def after_epoch(self, epoch: int, is_last: bool) -> bool:
        """Called by every worker. Returns whether to stop."""
        policy, is_first = self._plan.evaluate, self._report.rank == 0
        if policy == "pause" or (policy == "end" and is_last):
            self.barrier()
            if is_first:
                self.evaluate(epoch)
            self.barrier()
        elif policy == "every_worker" or (policy in ("one_worker", "snapshot") and is_first):
            self.evaluate(epoch)

        stop = bool(self._memory.counts[STOP])
        if self._plan.patience and self._plan.ranks > 1 and not (is_last or self.is_asynchronous):
            verdict = torch.tensor([int(stop)], device=self._device)  # ranks in step must stop at the same one
            dist.broadcast(verdict, src=0)
            stop = bool(verdict)
        return stop

    def follow_the_workers(self) -> None:
        """The life of the dedicated process. If it falls behind, it skips to the latest epoch."""
        memory, evaluated, finished = self._memory, 0, False
        while not memory.counts[STARTED]:
            time.sleep(0.001)
        self._report.started = time.monotonic()
        while not finished and not memory.counts[STOP]:
            finished = memory.total(FINISHED) == self._plan.ranks
            epoch = memory.total(SAMPLES) // self._plan.rows
            if epoch > evaluated:
                self.evaluate(evaluated := epoch)
            elif not finished:
                time.sleep(0.001)

    def evaluate(self, epoch: int) -> None:
        if self._plan.task.val is None:
            return
        start = self._report.now(self._device)
        # Every policy takes a still copy, as the yardstick for `torn`; only snapshot evaluates a copy.
        with self._memory.no_updates() if self.is_shared else contextlib.nullcontext():
            updates_before = self._updates(UPDATES_DONE)
            still = copy_of(self._model)
            read = self._model if self._spare is None else load(self._spare, weights_of(self._model))
        result = score(self._plan, read, self._plan.task.val)
        torn = has_changed(read, still)
        updates = self._updates(UPDATES_BEGUN) - updates_before
        self._room_for_copies -= torn
        kept = still if torn and self._room_for_copies >= 0 else None
        end = self._report.now(self._device)
        self._report.evaluations.append(Evaluation(epoch, start, end, result, updates, torn, kept))
        if self._decides and self._plan.patience:
            self._consider_stopping(epoch, result, still)

    def _updates(self, counter: int) -> int:
        return self._memory.total(counter) if self.is_shared else self._memory.own(counter, max(self._report.rank, 0))

    def _consider_stopping(self, epoch: int, result: Score, weights: Weights) -> None:
        task = self._plan.task
        merit = -result.loss if task.metric is None else result.metric if task.higher_is_better else -result.metric
        self._evaluations_since_best += 1
        if merit > self._best and math.isfinite(result.loss):
            self._best, self._evaluations_since_best, self._report.best = merit, 0, (epoch, weights)
        elif self._evaluations_since_best >= (self._plan.patience or 0):
            self._memory.counts[STOP] = 1

    def barrier(self) -> None:
        if self._plan.ranks > 1:
            dist.barrier()
