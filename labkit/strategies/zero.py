"""ZeRO, stage 1: as ddp, but each rank keeps the optimizer's state for only its share of the parameters."""

import inspect

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from labkit.training.job import Job
from labkit.training.needs import Needs


@Needs(weights="replicas", combines="gradients")
def zero(job: Job, find_unused_parameters: bool = False) -> None:
    optimizer = job.optimizer(job.model.parameters(), wrap=_sharded)
    model = DistributedDataParallel(job.model, find_unused_parameters=find_unused_parameters)
    for x, y in job.batches:
        optimizer.zero_grad()
        job.loss(model(x), y).backward()
        optimizer.step()  # each rank steps its share, and broadcasts the new weights


def _sharded(optimizer: Optimizer) -> Optimizer:
    from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

    arguments = inspect.signature(type(optimizer)).parameters
    defaults = {name: value for name, value in optimizer.defaults.items() if name in arguments}
    return ZeroRedundancyOptimizer(optimizer.param_groups, type(optimizer), **defaults)
