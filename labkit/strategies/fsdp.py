"""Weights, gradients and optimizer state are all sharded. A layer's weights are gathered only while it computes."""

import collections
from typing import Any

import torch
from torch import nn

from labkit.training.job import Job
from labkit.training.needs import Needs
from labkit.training.torch_internals import is_view


@Needs(weights="shards", combines="gradients")
def fsdp(job: Job) -> None:
    from torch.distributed.fsdp import fully_shard  # slow to import
    from torch.distributed.tensor import init_device_mesh

    model = job.model
    mesh = init_device_mesh(job.device.type, (job.ranks,))
    for layer in [*_layers(model), model]:
        layer.register_forward_hook(_no_view)
        fully_shard(layer, mesh=mesh)
    optimizer = job.optimizer(model.parameters())
    for x, y in job.batches:
        optimizer.zero_grad()
        job.loss(model(x), y).backward()
        optimizer.step()


def _no_view(_layer: nn.Module, _inputs: Any, output: Any) -> Any:
    """FSDP hooks a layer's output, and a view loses its hooks in an in-place step such as ReLU(inplace=True)."""
    return output.clone() if torch.is_tensor(output) and is_view(output) else output


def _layers(model: nn.Module) -> list[nn.Module]:
    """What a Sequential or a ModuleList holds, innermost first. A tied weight has to stay with the whole model."""
    uses = collections.Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    stacks = [module for module in model.modules() if isinstance(module, nn.Sequential | nn.ModuleList)]
    layers = [layer for stack in reversed(stacks) for layer in stack.children()]
    callable_layers = [layer for layer in layers if type(layer).forward is not nn.Module.forward]
    return [layer for layer in callable_layers if {uses[parameter] for parameter in layer.parameters()} == {1}]
