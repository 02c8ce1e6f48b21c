"""Look at tensors, and at the nested values that hold them, without setting off a graph or a subclass."""

import copy
import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

from labkit.common import torch_internals

_SAMPLE = 4096  # elements of each tensor, in a fingerprint that is not exact


def _parts(value: Any) -> Mapping | None:
    """What a container holds, by key, index or field. None for anything else."""
    if isinstance(value, torch.Tensor):
        return None
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def leaves(value: Any) -> Iterator[Any]:
    """Everything inside nested lists, tuples, mappings and dataclasses, in order."""
    parts = _parts(value)
    if parts is None:
        yield value
    else:
        for part in parts.values():
            yield from leaves(part)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    return (leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor))


def map_leaves(function: Callable[[Any], Any], value: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> Any:
    """A value of the same shape and classes, with `function` applied to each of its `leaves`."""
    parts = None if is_leaf(value) else _parts(value)
    if parts is None:
        return function(value)
    mapped = {key: map_leaves(function, part, is_leaf) for key, part in parts.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*mapped.values())
    if isinstance(value, list | tuple):
        return type(value)(list(mapped.values()))
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return mapped
    result: Any = copy.copy(value)
    for key, part in mapped.items():
        if isinstance(result, MutableMapping):
            result[key] = part
        else:
            object.__setattr__(result, key, part)  # the dataclass may be frozen
    return result


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """This process's own values: no graph, no subclass, and of a DTensor only the local part."""
    with torch_internals.without_subclasses():
        return torch_internals.local_part(tensor).detach()


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is simply its values: not sparse, lazy, on the meta device, or a wrapper such as a DTensor."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (is_wrapper or nn.parameter.is_lazy(tensor) or tensor.is_meta) and tensor.layout == torch.strided


def is_shared(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and is_dense(value) and value.untyped_storage().is_shared()


def fingerprint(value: Any, exact: bool = True) -> int:
    """A number that changes with the elements of the tensors in a nested value. It is 0 if there are none.

    Unless it is `exact`, it reads only a sample of each tensor, so that a large one costs no more than a small one.
    """
    total = 0
    with torch_internals.without_subclasses():
        for tensor in tensors_in(value):
            values = plain(tensor)
            if values.is_sparse:
                values = torch_internals.sparse_values(values)
            if not is_dense(values) or values.is_nested or not values.numel():
                continue
            values = values.reshape(-1)
            if not exact:
                values = values[:: values.numel() // _SAMPLE | 1]
            # A copy, because numpy() would mark the user's storage as not resizable.
            own = torch.empty(values.numel(), dtype=values.dtype, device="cpu").copy_(values)
            total = zlib.crc32(own.view(torch.uint8).numpy().data, total)
    return total
