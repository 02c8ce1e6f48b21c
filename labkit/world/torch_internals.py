"""The private names of torch that starting and resetting a rank needs. None is touched at import."""

import importlib
from collections.abc import Callable
from typing import Any

import torch


def tcp_store_maker() -> tuple[Any, str]:
    """The function that makes the store for env:// and tcp://, as its module and its name."""
    return importlib.import_module("torch.distributed.rendezvous"), "_create_c10d_store"


def spawn_target() -> Callable:
    """What each process of torch.multiprocessing.spawn runs. Its second argument is the process's number."""
    return importlib.import_module("torch.multiprocessing.spawn")._wrap


def load_compiler() -> None:
    """The first optimizer of a process imports torch._dynamo, and its first group fills these caches."""
    getattr(importlib.import_module("torch._dynamo.trace_rules"), "clear_lru_cache", int)()


def hidden_modes() -> list[object]:
    """What code can leave behind in torch's C++ that no public function reads."""
    has_compiled = any(torch._dynamo.utils.counters.values())
    return [has_compiled, torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()]
