"""One process's model, where its weights live, and how to get from it the model that the strategy would return."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from labkit.training.plan import Plan
from labkit.training.shared import Shared
from labkit.training.task import build_own
from labkit.training.weights import Weights, copy_of, device_of, gathered, tensors_of


class Replica:
    def __init__(self, plan: Plan, model: nn.Module) -> None:
        self.model = model
        self.device = device_of(model)
        self.is_shared = False  # the weights are in memory that all the ranks share
        self.is_asynchronous = False  # and the ranks never wait for each other
        self.is_sharded = False  # no rank has all of them
        self.gather: Callable[[], Any] | None = None  # what a strategy that shards by hand has supplied
        self._plan = plan

    @functools.cached_property
    def spare(self) -> nn.Module:
        """A whole model to put weights in."""
        return build_own(self._plan.task, self._plan.seed).to(self.device)

    def share(self, shared: Shared, with_own_values: bool) -> None:
        """Move the weights to shared memory, unless they are there."""
        if not self.is_shared:
            for tensor in tensors_of(self.model):
                slot = shared.weights.take(tensor)
                tensor.data = slot.copy_(tensor.data) if with_own_values else slot
        self.is_shared = True

    def copy_weights(self) -> Weights:
        """If they are sharded, every rank must call this, and `gathered` on the result."""
        if self.gather is None:
            return copy_of(self.model)
        state = self.gather()
        if not state:
            return []
        self.spare.load_state_dict(dict(zip(state, gathered(list(state.values())))))
        return copy_of(self.spare)

    def averaged(self, weights: Weights) -> Weights:
        """A copy of the weights with the mean of all the ranks' trained parameters. Every rank must call it."""
        trained = [own for own, parameter in zip(weights, self.model.parameters()) if parameter.requires_grad]
        total = torch.cat([own.flatten() for own in trained]).to(self.device)
        dist.all_reduce(total)
        for own, part in zip(trained, total.split([own.numel() for own in trained])):
            own.copy_(part.view_as(own) / self._plan.workers)
        return weights

    def barrier(self) -> None:
        if self._plan.workers > 1:
            dist.barrier()
