"""The private names of torch with which labkit looks at tensors."""

import contextlib
from typing import Any

import torch


def without_subclasses() -> contextlib.AbstractContextManager:
    return torch._C.DisableTorchFunction()


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `values()`, this takes a tensor that has not been coalesced."""
    return tensor._values()


def shape_of(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Read in C++, so that no method of a subclass runs. A nested tensor has none."""
    base: Any = torch._C.TensorBase
    with without_subclasses():
        return None if base.is_nested.__get__(tensor) else tuple(map(int, base.size(tensor)))
