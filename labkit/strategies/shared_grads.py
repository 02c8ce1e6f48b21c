"""One model in shared memory. The workers add their gradients into a shared buffer, and rank 0 steps."""

import torch
import torch.distributed as dist

from labkit.training.job import Job
from labkit.training.needs import Needs


@Needs(weights="shared", combines="gradients")
def shared_grads(job: Job) -> None:
    model = job.shared_model()
    optimizer = job.optimizer(model.parameters())
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    totals = [job.share(torch.zeros_like(parameter)) for parameter in trained]
    # A gradient of zero is not the same to an optimizer as none, nor a sparse one as a dense one.
    used, dense = job.share(torch.zeros(2, len(trained), dtype=torch.bool)).numpy()
    for x, y in job.batches:
        optimizer.zero_grad()
        job.loss(model(x), y).backward()
        with job.lock:
            for index, parameter in enumerate(trained):
                if parameter.grad is not None:
                    totals[index].add_(parameter.grad)  # in place: a new tensor would not be shared
                    used[index] = True
                    dense[index] |= not parameter.grad.is_sparse
        dist.barrier()  # every gradient is in
        if job.rank == 0:
            for index in used.nonzero()[0]:
                mean = totals[index] / job.ranks
                trained[index].grad = mean if dense[index] else mean.to_sparse(1)
                totals[index].zero_()
            used[:] = dense[:] = False
            optimizer.step()
        dist.barrier()  # the weights are new
