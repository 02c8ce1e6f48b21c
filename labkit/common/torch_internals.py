"""The private names of torch that `tensors` needs."""

import contextlib

import torch


def without_subclasses() -> contextlib.AbstractContextManager:
    return torch._C.DisableTorchFunction()


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `values()`, this takes a tensor that has not been coalesced."""
    return tensor._values()
