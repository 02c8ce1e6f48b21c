"""Every rank has a replica, and the gradients are averaged by hand: one all_reduce per tensor, after backward."""

import torch.distributed as dist

from labkit.strategies._gradients import used_by_any_rank
from labkit.training.job import Job
from labkit.training.needs import Needs


@Needs(weights="replicas", combines="gradients")
def allreduce(job: Job) -> None:
    model = job.model
    optimizer = job.optimizer(model.parameters())
    for x, y in job.batches:
        optimizer.zero_grad()
        job.loss(model(x), y).backward()
        for parameter in used_by_any_rank(model.parameters()):
            dist.all_reduce(parameter.grad)
            parameter.grad /= job.ranks
        optimizer.step()
