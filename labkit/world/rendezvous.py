"""Ranks meet through files in the scratch folder, so that nothing listens beyond loopback and no port can clash."""

import functools
import importlib.machinery
import itertools
import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from labkit.watch.recorder import current_recorder


def replace_tcp_store(scratch: str) -> None:
    """torch's store for env:// and tcp:// listens on every interface, whatever MASTER_ADDR says."""

    def file_store(
        hostname: str, port: int, rank: int, size: int, timeout: timedelta, *_: Any, **__: Any
    ) -> dist.Store:
        if recorder := current_recorder():
            recorder.port = port
        store = dist.FileStore(meeting(scratch, f"port-{port}-{size}", rank), -1) if size > 1 else dist.HashStore()
        store.set_timeout(timeout)
        return store

    importlib.import_module("torch.distributed.rendezvous")._create_c10d_store = file_store  # type: ignore[attr-defined]


def meeting(scratch: str, place: str, rank: int) -> str:
    """A path that is the same for all who come to this place for the n-th time as their rank, in whatever process."""
    restarts = Path(scratch, "restarts")
    prefix = f"{scratch}/{place}-{restarts.stat().st_size if restarts.exists() else 0}"
    for number in itertools.count():
        try:
            os.mkdir(f"{prefix}-{number}-taken-by-{rank}")
            break
        except FileExistsError:
            continue
    return f"{prefix}-{number}"


def forget_meetings(scratch: str) -> None:
    """After a failure, when some ranks may have come to a meeting that the others never will."""
    with open(f"{scratch}/restarts", "ab") as file:
        file.write(b".")


class OneWorldForAccelerate:
    """An import hook. On the CPU, accelerate has each rank train alone unless it is told `cpu=True`."""

    def __init__(self, is_on_cpu: bool) -> None:
        self._is_on_cpu = is_on_cpu

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "accelerate.state":
            return None
        if self._is_on_cpu:
            os.environ.setdefault("ACCELERATE_USE_CPU", "true")
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
            spec.loader.exec_module = functools.partial(_tell_partial_state, spec.loader.exec_module)
        return spec


def _tell_partial_state(execute: Callable, module: Any) -> None:
    """Accelerator reads the variable, but PartialState does not."""
    execute(module)
    init = module.PartialState.__init__
    module.PartialState.__init__ = lambda state, cpu=True, **options: init(state, True, **options)
