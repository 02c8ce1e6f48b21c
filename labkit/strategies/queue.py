"""One model in shared memory. The workers send their gradients to rank 0 through a queue, and rank 0 steps."""

import torch.distributed as dist

from labkit.training.job import Job
from labkit.training.needs import Needs


@Needs(weights="shared", combines="gradients")
def queue(job: Job) -> None:
    model = job.shared_model()
    optimizer = job.optimizer(model.parameters())
    for x, y in job.batches:
        optimizer.zero_grad()
        (job.loss(model(x), y) / job.ranks).backward()
        if job.rank > 0:
            job.queue.put([parameter.grad for parameter in model.parameters()])
        else:
            for _ in range(job.ranks - 1):
                for parameter, grad in zip(model.parameters(), job.queue.get()):
                    if grad is not None:
                        parameter.grad = grad if parameter.grad is None else parameter.grad + grad
            optimizer.step()
        dist.barrier()  # the weights are new
