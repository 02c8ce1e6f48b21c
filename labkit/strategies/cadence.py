"""Selective updates: each named submodule steps only every few steps, and only what is due is sent."""

from collections.abc import Mapping

import torch.distributed as dist

from labkit.strategies._gradients import used_by_any_rank
from labkit.training.job import Job
from labkit.training.needs import Needs, steps_by_name


@Needs(
    weights="replicas",
    combines="gradients",
    options={"every": steps_by_name},
    submodules="every",
    carries_over="accumulate",
)
def cadence(job: Job, every: Mapping[str, int] | None = None, accumulate: bool = False) -> None:
    """With `accumulate`, a part steps on the mean of its gradients since its last step, and not on the latest."""
    model = job.model
    optimizer = job.optimizer(model.parameters())
    period = dict.fromkeys(model.parameters(), 1)
    for name, steps in sorted((every or {}).items()):  # sorted, so that "policy.0" overrides "policy"
        period |= dict.fromkeys(model.get_submodule(name).parameters(), steps)
    for x, y in job.batches:
        job.loss(model(x), y).backward()
        due = [parameter for parameter in period if job.step % period[parameter] == 0]
        waiting = {parameter: parameter.grad for parameter in period if job.step % period[parameter]}
        for parameter in used_by_any_rank(due):
            dist.all_reduce(parameter.grad)
            parameter.grad /= job.ranks * period[parameter] if accumulate else job.ranks
        for parameter in waiting:
            parameter.grad = None  # not zeros, on which momentum and weight decay would still move it
        optimizer.step()
        model.zero_grad()
        if accumulate:
            for parameter, grad in waiting.items():
                parameter.grad = grad
