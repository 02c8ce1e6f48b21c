"""Follow the plan's evaluation policy in one process, and stop the run when its patience has run out."""

import contextlib
import math
import time

import torch
import torch.distributed as dist

from labkit.training.plan import Plan
from labkit.training.replica import Replica
from labkit.training.report import Evaluation, Report
from labkit.training.scoring import Score
from labkit.training.shared import Shared
from labkit.training.task import seeded
from labkit.training.weights import Weights, copies_that_fit, copy_of, gathered, has_changed, load


class Evaluator:
    def __init__(self, plan: Plan, replica: Replica, shared: Shared, report: Report) -> None:
        self._plan = plan
        self._replica = replica
        self._shared = shared
        self._report = report
        self._best = -math.inf
        self._evaluations_since_best = 0
        self._room_for_copies = copies_that_fit(replica.model)

    def after_epoch(self, epoch: int, is_last: bool) -> bool:
        """Every worker calls this. It returns whether to stop."""
        plan, replica, policy = self._plan, self._replica, self._plan.policy
        if policy.by in ("rank 0", "every rank") and (policy.each_epoch or is_last):
            if not policy.others_train:
                replica.barrier()
            whole = None  # the model to evaluate, if it is not this rank's own
            if replica.is_sharded:
                whole = gathered(replica.copy_weights())
            elif plan.needs.combines == "weights" and not is_last:
                whole = replica.averaged(replica.copy_weights())
            if (policy.by == "every rank" or self._report.rank == 0) and whole != []:
                self.evaluate(epoch, whole)
            if not policy.others_train:
                replica.barrier()

        stop = bool(self._shared.stop[0])
        if plan.patience and plan.workers > 1 and not (is_last or replica.is_asynchronous):
            verdict = torch.tensor([int(stop)], device=replica.device)  # ranks in step must stop at the same one
            dist.broadcast(verdict, src=0)
            stop = bool(verdict)
        return stop

    def follow_the_workers(self) -> None:
        """This is the life of the extra process. If it falls behind, it skips to the latest epoch."""
        shared = self._shared
        self._replica.share(shared, with_own_values=False)
        while not any(shared.started):
            time.sleep(0.001)
        self._report.started = time.monotonic()
        evaluated = 0
        finished = False
        while not finished and not shared.stop[0]:
            finished = all(shared.finished)
            epoch = sum(shared.samples) // self._plan.rows
            if epoch > evaluated:
                self.evaluate(epoch)
                evaluated = epoch
            elif not finished:
                time.sleep(0.001)

    def evaluate(self, epoch: int, whole: Weights | None = None) -> None:
        plan, replica, shared, report = self._plan, self._replica, self._shared, self._report
        if not plan.task.can_be_evaluated:
            return
        start = report.now(replica.device)
        # Every policy takes a still copy, as the yardstick for `torn`; only snapshot evaluates a copy.
        with contextlib.ExitStack() as no_updates:
            for lock in shared.update_locks if replica.is_shared else ():
                no_updates.enter_context(lock)
            updates_before = sum(shared.updates_done)
            still = whole or copy_of(replica.model)
        model = load(replica.spare, still) if whole or plan.policy.on_a_copy else replica.model
        with seeded(0):
            score = plan.scorer.validate(model)
        torn = has_changed(model, still)
        updates = sum(shared.updates_begun) - updates_before if replica.is_shared else 0
        self._room_for_copies -= torn
        kept = still if torn and self._room_for_copies >= 0 else None
        report.evaluations.append(Evaluation(epoch, start, report.now(replica.device), score, updates, torn, kept))
        if plan.patience and (plan.policy.by != "every rank" or report.rank == 0):
            self._consider_stopping(epoch, score, still)

    def _consider_stopping(self, epoch: int, score: Score, weights: Weights) -> None:
        task = self._plan.task
        merit = -score.loss
        if task.metric or task.score:
            merit = score.metric if task.higher_is_better else -score.metric
        self._evaluations_since_best += 1
        if merit > self._best and (task.val is None or math.isfinite(score.loss)):
            self._best = merit
            self._evaluations_since_best = 0
            self._report.best = epoch, weights
        elif self._evaluations_since_best >= (self._plan.patience or 0):
            self._shared.stop[0] = 1
