"""Parameters that several ranks should hold alike: how they are recognised, and the one way to compare them."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from labkit.common.frames import Place
from labkit.common.tensors import fingerprint, is_dense, is_shared, plain
from labkit.debug.checks.entries import Entry
from labkit.debug.checks.models import Models, named
from labkit.debug.checks.torch_internals import ignored_parameters

_BLOCK = 1 << 18  # elements per checksum


@dataclass(eq=False)
class Replica:
    how: str  # what keeps it in step: "DDP", gradients averaged "by hand", "FSDP", or placements if it is "sharded"
    place: Place
    entries: dict[Entry, str] = field(default_factory=dict)  # and their names
    may_differ: bool = False

    def parameters(self) -> dict[str, torch.Tensor]:
        return {name: entry.tensor() for entry, name in self.entries.items() if entry.tensor() is not None}


class Wrapped(Replica):
    """A model in DistributedDataParallel."""

    def __init__(self, wrapper: Any, place: Place, group: str, models: Models) -> None:
        super().__init__("DDP", place, may_differ=not group)
        self.group = group  # its key, which is empty if the ranks cannot be paired
        self.wrapper = weakref.ref(wrapper)
        self.needs_every_gradient = not (wrapper.find_unused_parameters or wrapper.static_graph)
        self.module = weakref.ref(wrapper.module)
        self.entries = {models.entry(tensor): name for name, tensor in self.parameters().items()}
        # In the order of the reducer's indices.
        self.reduced = {name: entry for entry, name in self.entries.items() if entry.tensor().requires_grad}

    def parameters(self) -> dict[str, torch.Tensor]:
        module: nn.Module | None = self.module()
        if module is None:
            return {}
        ignored = ignored_parameters(module)
        return {name: tensor for name, tensor in named(module).items() if name not in ignored and is_dense(tensor)}

    def changes(self) -> dict[str, str]:
        """What has happened to parameters since DDP listed them."""
        listed, changes = super().parameters(), {}
        for name, tensor in self.parameters().items():
            if listed.get(name) is not tensor:
                changes[name] = "replaced"
            elif name in self.reduced and not tensor.requires_grad:
                changes[name] = "frozen"
            elif name not in self.reduced and (tensor.requires_grad or tensor.grad is not None):
                changes[name] = "unfrozen"
        return changes


def owners_of_gradient(tensor: torch.Tensor, models: Models) -> list[Entry]:
    """The parameter whose very gradient this is, if there is one."""
    for entry in models.by_size.get(tensor.numel(), ()):
        gradient = getattr(entry.tensor(), "grad", None)
        if gradient is not None and is_dense(gradient) and gradient.data_ptr() == tensor.data_ptr():
            return [entry]
    return []


def owners_of_bucket(bucket: torch.Tensor, models: Models) -> list[Entry]:
    """A flat bucket is known by beginning with a multiple of a gradient. If it is a whole model's, all own it."""
    gradients = {entry: tensor.grad for entry, tensor in models.live() if tensor.grad is not None}
    for first, gradient in gradients.items():
        if is_dense(gradient) and 4 <= gradient.numel() <= len(bucket) and gradient.device == bucket.device:
            own = plain(gradient).reshape(-1)[:1024].double()
            head = plain(bucket)[: len(own)].double()
            if own.std() > 0 and own @ head > (1 - 1e-9) * own.norm() * head.norm():
                model = [entry for entry in gradients if entry.model == first.model]
                is_whole = sum(gradients[entry].numel() for entry in model) == len(bucket)
                return [first, *model] if is_whole else [first]
    return []


def holders(tensor: Any) -> list[int]:
    """The ranks whose part of a DTensor should be the same as this rank's."""
    coordinates = zip(tensor.device_mesh.get_coordinate(), tensor.placements)
    index = tuple(slice(None) if placement.is_replicate() else at for at, placement in coordinates)
    return tensor.device_mesh.mesh[index].flatten().tolist()


def blocks(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return plain(tensor).reshape(-1).split(_BLOCK)


def checksums(tensors: dict[str, torch.Tensor]) -> dict[str, list[int]]:
    """Exact, by block. Shared memory is left out, as another process may be writing to it."""
    return {name: list(map(fingerprint, blocks(tensor))) for name, tensor in tensors.items() if not is_shared(tensor)}


def differing(by_rank: dict[int, dict[str, list[int]]]) -> dict[int, list[str]]:
    """For each rank, the names whose `checksums` are not those of the lowest rank."""
    reference = by_rank[min(by_rank)]
    return {
        rank: [name for name in own if reference.get(name, own[name]) != own[name]] for rank, own in by_rank.items()
    }
