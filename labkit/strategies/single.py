"""One process takes every batch whole: the yardstick for the others."""

from labkit.training.job import Job
from labkit.training.needs import Needs


@Needs(weights="replicas", combines="nothing", one_rank=True)
def single(job: Job) -> None:
    model = job.model
    optimizer = job.optimizer(model.parameters())
    for x, y in job.batches:
        optimizer.zero_grad()
        job.loss(model(x), y).backward()
        optimizer.step()
