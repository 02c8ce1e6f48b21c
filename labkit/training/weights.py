"""Copies of a model's weights. They go by position, so a strategy may wrap the layers and so rename them."""

import copy
from typing import Any

import torch
from torch import nn

COPIES_BYTES = 256 << 20  # what a process may hold in copies that are scored later
Weights = list[Any]  # the parameters, the buffers, and then the layers' extra states


def tensors_of(model: nn.Module) -> list[torch.Tensor]:
    return [*model.parameters(), *model.buffers()]


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def is_shard(tensor: object) -> bool:
    return hasattr(tensor, "full_tensor")  # a DTensor, whose module takes long to import


def bytes_in(weights: Weights) -> int:
    own = [part.to_local() if is_shard(part) else part for part in weights]
    return sum(part.nbytes for part in own if torch.is_tensor(part))


def copies_that_fit(model: nn.Module) -> int:
    return COPIES_BYTES // max(1, bytes_in(tensors_of(model)))


def copy_of(model: nn.Module) -> Weights:
    """Shards stay shards, so that gathering them can wait until the clock has stopped."""
    tensors = [tensor.detach() for tensor in tensors_of(model)]
    copies = [tensor.clone() if is_shard(tensor) else tensor.to("cpu", copy=True) for tensor in tensors]
    return copies + [copy.deepcopy(layer.get_extra_state()) for layer in _with_extra_state(model)]


def gathered(weights: Weights) -> Weights:
    """Whole tensors in place of shards. Every rank must call it."""
    return [part.full_tensor().cpu() if is_shard(part) else part for part in weights]


@torch.no_grad()
def load(model: nn.Module, weights: Weights) -> nn.Module:
    places: list[Any] = [*tensors_of(model), *_with_extra_state(model)]
    for place, value in zip(places, weights, strict=True):
        if isinstance(place, nn.Module):
            place.set_extra_state(copy.deepcopy(value))
        elif place.shape != value.shape:
            raise ValueError(
                f"A weight of shape {tuple(place.shape)} has become {tuple(value.shape)}. If the strategy shards the "
                "model by hand, give job.gather_with a function that returns the whole state_dict."
            )
        else:
            place.copy_(value)
    return model


def has_changed(model: nn.Module, weights: Weights) -> bool:
    return not all(
        torch.equal(tensor.cpu(), value) or torch.allclose(tensor.cpu(), value, rtol=0, atol=0, equal_nan=True)
        for tensor, value in zip(tensors_of(model), weights)
    )


def _with_extra_state(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if type(layer).get_extra_state is not nn.Module.get_extra_state]
