"""DistributedDataParallel averages the same gradients as allreduce, in buckets, while backward is still running."""

from torch.nn.parallel import DistributedDataParallel

from labkit.training.job import Job
from labkit.training.needs import Needs


@Needs(weights="replicas", combines="gradients")
def ddp(job: Job, find_unused_parameters: bool = False) -> None:
    model = DistributedDataParallel(job.model, find_unused_parameters=find_unused_parameters)
    optimizer = job.optimizer(model.parameters())
    for x, y in job.batches:
        optimizer.zero_grad()
        job.loss(model(x), y).backward()
        optimizer.step()
