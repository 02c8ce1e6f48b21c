"""How functions, values and tensors travel to the ranks and back.

The rule: what runs in one process runs the same on a rank, or labkit names the variable and the fix.

    parcels      pack and unpack a call and its values
    pickler      functions and classes
    naming       which variable it is that cannot travel
    objects      what plain pickling would refuse or change
    storages     the memory of tensors and arrays: shared if it was shared, and otherwise copied
    namespaces   where a function finds its globals, and what live ranks keep between calls
    modules      what the caller has set on its own modules
    settings     what it has set on torch, numpy, warnings and logging
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from labkit.common.frames import Role, declare
from labkit.common.tensors import is_dense
from labkit.shipping.namespaces import Loans, look_up
from labkit.shipping.parcels import pack_value, packed, take, unpack_call, unpack_values
from labkit.shipping.pickler import summary_of

__all__ = ["Loans", "look_up", "pack_value", "packed", "take", "unpack_call", "unpack_values"]

declare(__file__, Role.COPIER)

Payload = list[int]
VariableCache = Loans


class PackedCall(NamedTuple):
    payloads: dict[int, Payload]

    def confirm(self, rank: int) -> None:
        """This rank has unpacked its payload."""


@contextlib.contextmanager
def pack_call(
    fn: Callable, args: tuple, ranks: Iterable[int], run_alone: Callable | None = None, cache: Loans | None = None
) -> Iterator[PackedCall]:
    with packed(fn, args, ranks, cache) as payloads:
        yield PackedCall(payloads)


def share_tensors(fn: Callable, args: tuple) -> None:
    summary = summary_of(args)
    parts: Any = summary.parts.values() if summary else ()
    for part in parts:
        if isinstance(part, torch.Tensor) and is_dense(part):
            part.share_memory_()


def preload() -> None:
    """For the fork server."""
