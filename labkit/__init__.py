"""Run multi-process PyTorch from a notebook cell, and see what happened between the ranks."""

import sys
from typing import Any

if sys.platform == "win32":
    raise ImportError("labkit needs Unix processes and sockets. On Windows, install it inside WSL 2.")

from labkit import debug as debug  # first, since it fills in the registry
from labkit import strategies, tasks, widgets
from labkit.api import compare, load, train
from labkit.debug.checks.drift import replica_distance
from labkit.debug.testing import on_ranks
from labkit.debug.verify import verify
from labkit.network.replay import Network
from labkit.training.comparison import Comparison
from labkit.training.job import Job
from labkit.training.run import Run
from labkit.training.task import Task
from labkit.watch.findings import Finding, Site
from labkit.watch.spans import span
from labkit.workshop.exercise import Exercise, check
from labkit.workshop.progress import progress
from labkit.workshop.verdict import Verdict
from labkit.world.api import World, run, spawn
from labkit.world.rank import device
from labkit.world.result import Result, WorldError, expect
from labkit.world.table import shared_table

__all__ = [
    "Comparison",
    "Exercise",
    "Finding",
    "Job",
    "Network",
    "Result",
    "Run",
    "Site",
    "Task",
    "Verdict",
    "World",
    "WorldError",
    "check",
    "compare",
    "device",
    "expect",
    "load",
    "on_ranks",
    "progress",
    "replica_distance",
    "run",
    "shared_table",
    "span",
    "spawn",
    "strategies",
    "tasks",
    "train",
    "verify",
    "widgets",
]


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext labkit` adds `%%ranks`, and lets the fork server load torch in the background."""
    from labkit.magics import RanksMagics
    from labkit.world.forkserver import fork_server

    fork_server()
    shell.register_magics(RanksMagics)
