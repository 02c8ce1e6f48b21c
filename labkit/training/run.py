"""What `train` gives back."""

import math
from typing import TYPE_CHECKING

import torch
from torch import nn

from labkit.training.plan import Plan
from labkit.training.report import Point, Report
from labkit.training.scoring import Weights, load, score
from labkit.watch.findings import counted
from labkit.world.options import usable_cores
from labkit.world.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Run:
    """A trained `model` on the CPU, and what was measured on the way. Times count from the first step."""

    def __init__(
        self, plan: Plan, model: nn.Module, first: Weights, reports: list[Report], results: list[Result]
    ) -> None:
        from labkit.training import tables

        workers = [report for report in reports if 0 <= report.rank < plan.ranks]
        origin = min(report.started for report in workers)
        last = [report.weights for report in workers if report.weights][-1]
        best = next((report.best for report in reports if report.best), None)
        model.to(plan.world.devices[0])

        self._plan = plan
        self.strategy = plan.name
        self.findings = [finding for result in results for finding in result.findings]
        self.seconds = max(report.started + report.trained for report in workers) - origin
        self.samples = sum(report.samples for report in workers)
        self.best_epoch = best[0] if best else None

        points = [point._replace(seconds=point.seconds + r.started - origin) for r in workers for point in r.points]
        points = sorted({point.samples: point for point in points}.values(), key=lambda point: point.samples)
        self.history = tables.history(
            plan, model, [Point(0, 0.0, first), *points, Point(self.samples, self.seconds, last)]
        )
        self.history["seconds"] = self.history["seconds"].cummax()  # two workers may have kept points at one moment
        self.evaluations = tables.evaluations(plan, model, reports, origin)
        self.updates = tables.updates(workers, origin)
        self.wall_seconds = max([self.seconds, *self.evaluations["end"]])
        self.time_split = tables.time_split(plan, workers, results, self.wall_seconds)

        load(model, best[1] if best else last)
        self.loss = score(plan, model, plan.task.train, tables.CURVE_ROWS).loss
        self.val_loss, self.metric = score(plan, model, plan.task.val)
        self.diverged = not math.isfinite(self.history["loss"].iloc[-1])
        self.model = model.to(torch.device("cpu"))

    def plot(self) -> "Figure":
        """Loss against samples and against seconds, and where the time went."""
        from labkit.show import curves

        return curves.draw({self.strategy: [self]}, conditions([self._plan]))

    def timeline(self, start: float | None = None, end: float | None = None) -> "Figure":
        """A lane per process, with each update and each evaluation's window."""
        from labkit.show import evaluations

        title = f"{self.strategy}, evaluate={self._plan.evaluate!r}\n{conditions([self._plan])}"
        window = start or 0.0, self.wall_seconds if end is None else end
        if not window[0] < window[1]:
            raise ValueError(f"start must be before end; got {window}. The run lasted {self.wall_seconds:.3g} seconds.")
        return evaluations.draw(self.updates, self.evaluations, self._plan.ranks, window, title)

    def __repr__(self) -> str:
        outcome = "diverged" if self.diverged else f"loss {self.loss:.3g}"
        outcome += f", metric {self.metric:.3g}" * (not self.diverged and math.isfinite(self.metric))
        outcome += f", weights of epoch {self.best_epoch}" * (self.best_epoch is not None)
        ranks = counted(self._plan.ranks, "rank")
        return f"<Run of {self.strategy} on {ranks}: {outcome}; {self.samples:,} samples in {self.seconds:.3g} s>"


def conditions(plans: list[Plan]) -> str:
    """What a reader must know to trust a figure of these runs."""
    cores = usable_cores()
    busiest = max(plan.processes * plan.world.threads for plan in plans)
    ranks = sorted({plan.ranks for plan in plans if plan.name != "single"}) or [1]
    where = "under torchrun" if plans[0].joined else f"on {counted(cores, 'core')}"
    words = [plans[0].task.name, f"{'/'.join(map(str, ranks))} rank{'s' * (ranks != [1])} {where}"]
    if busiest > cores and not plans[0].joined:
        words.append(f"oversubscribed: {busiest} busy threads share the cores")
    words += {f"{plan.world.backend} on GPU": 0 for plan in plans if plan.world.devices[0] != "cpu"}
    words += {
        f"rank {rank} slowed by {seconds * 1e3:g} ms a step": 0
        for plan in plans
        for rank, seconds in plan.slow_rank.items()
    }
    words += {f"{plan.delay * 1e3:g} ms delay a call": 0 for plan in plans if plan.delay}
    return "; ".join(words)
