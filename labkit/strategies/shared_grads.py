"""One model in shared memory. The workers add their gradients into a shared buffer, and rank 0 steps."""

import torch
import torch.distributed as dist

from labkit.training.job import Job


def shared_grads(job: Job) -> None:
    model = job.shared_model()
    optimizer = job.optimizer(model.parameters())
    totals = {p: job.share(torch.zeros_like(p)) for p in model.parameters() if p.requires_grad}
    for x, y in job.batches:
        optimizer.zero_grad()
        job.loss(model(x), y).backward()
        with job.lock:
            for parameter, total in totals.items():
                if parameter.grad is not None:
                    total.add_(parameter.grad)  # in place: a new tensor would not be shared
        dist.barrier()  # every gradient is in
        if job.rank == 0:
            for parameter, total in totals.items():
                if parameter.grad is not None or total.any():
                    parameter.grad = total / job.ranks
                    total.zero_()
            optimizer.step()
        dist.barrier()  # the weights are new
