"""Have a program that fixes its number of processes run as one.

A variable that is named like a world size, and holds the number of ranks, is set to 1. That is only an attempt: if the
program still asks for a larger group, it fails at once, and the verdict says that it cannot run as one process.
"""

import functools
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
import torch.multiprocessing

from labkit.common.patches import on_import, wrap

_WORLD_SIZE = re.compile(r"world|^size$|procs|processes|gpus|ranks|replicas", re.IGNORECASE)
_LIGHTNING = {"lightning.pytorch": "Trainer", "pytorch_lightning": "Trainer", "lightning.fabric": "Fabric"}


def stay_alone(ranks: int) -> None:
    wrap(dist.distributed_c10d, "rendezvous", functools.partial(_meet_nobody, ranks))
    for module in torch.multiprocessing, importlib.import_module("torch.multiprocessing.spawn"):
        wrap(module, "start_processes", _start_one)
    for name in _LIGHTNING:
        on_import(name, lambda module: wrap(getattr(module, _LIGHTNING[module.__name__]), "__init__", _on_one_device))


def call_alone(fn: Callable, ranks: int, *args: Any) -> Any:
    """Call `fn(*args)` with the world size set to 1 in its arguments, in their fields and in its globals."""
    bound = inspect.signature(fn).bind(*args)
    fields = [arg if isinstance(arg, dict) else getattr(arg, "__dict__", {}) for arg in args]
    for variables in bound.arguments, getattr(fn, "__globals__", {}), *fields:
        _set_world_size(variables, ranks)
    return fn(*bound.args)


def _set_world_size(variables: dict, ranks: int) -> None:
    for name, value in variables.items():
        if type(value) is int and value == ranks and _WORLD_SIZE.search(str(name)):
            variables[name] = 1


def _meet_nobody(ranks: int, _: Callable, url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Iterator:
    """The script's own meeting place is taken, since the ranks run at the same time."""
    if world_size == -1:
        world_size = int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1:
        raise RuntimeError(f"it asks for a group of {world_size} processes")
    _set_world_size(vars(sys.modules["__main__"]), ranks)
    yield dist.HashStore(), 0, 1


def _start_one(start: Callable, fn: Callable, args: tuple = (), nprocs: int = 1, *more: Any, **options: Any) -> Any:
    return start(functools.partial(call_alone, fn, nprocs), args, 1, *more, **options)


def _on_one_device(init: Callable, self: Any, strategy: Any = "auto", **options: Any) -> None:
    init(self, strategy="ddp" if strategy == "auto" else strategy, **options | {"devices": 1})
