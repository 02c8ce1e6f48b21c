"""Keep copies of the weights at even intervals during a run. The caller scores them when the clock has stopped."""

import math

import torch

from labkit.training.plan import Plan
from labkit.training.replica import Replica
from labkit.training.report import Point, Report
from labkit.training.shared import MOST_CURVE_POINTS, Shared
from labkit.training.weights import Weights, copies_that_fit


class Curve:
    def __init__(self, plan: Plan, replica: Replica, shared: Shared, report: Report, first_epoch: int) -> None:
        self._plan = plan
        self._replica = replica
        self._shared = shared
        self._report = report
        points = 1 + min(MOST_CURVE_POINTS - 1, copies_that_fit(replica.model))
        self._interval = plan.rows * plan.epochs / points  # in samples
        last_batch = (plan.rows - 1) % plan.batch_size + 1
        # Restarted workers go on from where the last ones were, which is before their last batch.
        self._kept = max(0, int((first_epoch * plan.rows - last_batch) / self._interval))
        self._samples = 0

    def is_due(self, steps_done: int) -> bool:
        """Whether this rank is to keep a point now. If so, `keep` must follow."""
        plan, replica = self._plan, self._replica
        replicas_are_alike = replica.is_shared or plan.needs.combines == "gradients"
        if replica.is_asynchronous:  # whichever worker notices keeps it, since rank 0 may have finished
            self._samples = sum(self._shared.samples)
            self._kept = self._shared.curve_points[0]
        elif self._report.rank == 0 or replica.is_sharded or not replicas_are_alike:
            epochs, steps = divmod(steps_done, plan.steps_per_epoch)
            self._samples = epochs * plan.rows + steps * plan.batch_size
        return int(self._samples / self._interval) > self._kept

    def keep(self, latest_loss: torch.Tensor | None) -> Weights:
        self._kept = self._shared.curve_points[0] = int(self._samples / self._interval)
        seconds = self._report.now(self._replica.device)
        weights = self._replica.copy_weights()
        self._report.points.append(Point(self._samples, seconds, weights))
        self._shared.previews[self._kept] = (
            self._samples,
            seconds,
            math.nan if latest_loss is None else latest_loss.item(),
        )
        return weights
