"""Every rank trains its own replica, and the weights are averaged only every few steps."""

import torch
import torch.distributed as dist
from torch import nn

from labkit.training.job import Job
from labkit.training.needs import Needs
from labkit.world.options import whole_number


@Needs(weights="replicas", combines="weights", options={"every": whole_number})
def local_sgd(job: Job, every: int = 10) -> None:
    model = job.model
    optimizer = job.optimizer(model.parameters())
    for x, y in job.batches:
        optimizer.zero_grad()
        job.loss(model(x), y).backward()
        optimizer.step()
        if job.step % every == 0:
            _average(model, job.ranks)
    if job.step % every:
        _average(model, job.ranks)


@torch.no_grad()
def _average(model: nn.Module, ranks: int) -> None:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    total = torch.cat([parameter.flatten() for parameter in trained])  # one call, so one latency
    dist.all_reduce(total)
    for parameter, own in zip(trained, total.split([parameter.numel() for parameter in trained])):
        parameter.copy_(own.view_as(parameter) / ranks)
