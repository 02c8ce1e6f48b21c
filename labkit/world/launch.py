"""Fresh ranks for one function or one script."""

import atexit
import contextlib
import dataclasses
import math
import os
import secrets
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from labkit.watch.findings import Finding
from labkit.world.client import fork_server
from labkit.world.crew import Crew
from labkit.world.jobs import packed, perform, supervised
from labkit.world.options import Options, check_function, check_options, check_timeout
from labkit.world.reporting import conclude
from labkit.world.result import Result


def run(
    fn: Callable[..., Any],
    *args: Any,
    ranks: int = 2,
    backend: str = "gloo",
    timeout: float | None = None,
    watch: bool = True,
    device: str | torch.device | None = None,
    threads: int = 1,
    drift_every_step: bool = False,
) -> Result:
    """Call `fn(*args)` on fresh ranks whose process group is ready. Raises WorldError if they fail."""
    check_function(fn)
    options = check_options(ranks, backend, device, threads, watch, drift_every_step)
    return conclude(*launch(fn, args, options, check_timeout(timeout)))


def spawn(
    fn: Callable[..., Any],
    args: Iterable[Any] = (),
    nprocs: int = 2,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
    *,
    timeout: float | None = None,
    watch: bool = True,
    threads: int = 1,
    drift_every_step: bool = False,
) -> Result:
    """Stands in for torch.multiprocessing.spawn: `fn(rank, *args)` makes its own process group.

    `daemon` and `start_method` are accepted so that calls need no change, and have no effect.
    """
    check_function(fn)
    if not join:
        raise ValueError("labkit.spawn always waits for its ranks. For ranks that stay alive, use labkit.World.")
    if isinstance(args, str | torch.Tensor) or not isinstance(args, Iterable):
        raise TypeError(f"args must be a tuple, got {type(args).__name__}. For one argument, write args=(value,).")
    options = check_options(nprocs, threads=threads, watch=watch, drift_every_step=drift_every_step, name="nprocs")
    options = dataclasses.replace(options, backend=None)
    return conclude(*launch(fn, (_OwnRank(), *args), options, check_timeout(timeout)))


def run_script(script: Path, arguments: list[str], options: Options, timeout: float) -> tuple[Result, Finding | None]:
    """As torchrun would on one machine."""
    size = str(options.ranks)
    environ = {
        **{"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1", "ROLE_NAME": "default", "ROLE_RANK": "{rank}"},
        **{"ROLE_WORLD_SIZE": size, "TORCHELASTIC_RESTART_COUNT": "0", "TORCHELASTIC_MAX_RESTARTS": "0"},
        "TORCHELASTIC_RUN_ID": secrets.token_hex(8),
    }
    options = dataclasses.replace(options, backend=None)
    return launch(_as_main, (script, arguments), options, timeout, environ=environ, limit_output=False)


def launch(
    fn: Callable,
    args: tuple,
    options: Options,
    timeout: float = math.inf,
    *,
    on_tick: Callable[[], None] = lambda: None,
    environ: dict[str, str] | None = None,
    limit_output: bool = True,
) -> tuple[Result, Finding | None]:
    fork_server()  # loads torch while the function is packed
    with packed(fn, args) as parcel, contextlib.closing(Crew(options, environ)) as crew:
        with supervised(crew, range(options.ranks), limit_output) as job:
            return perform(job, parcel, is_last=True, timeout=timeout, on_tick=on_tick)


class _OwnRank:
    """Unpickles as the number of the rank that receives it."""

    def __reduce__(self) -> tuple:
        return _own_rank, ()


def _own_rank() -> int:
    return int(os.environ["RANK"])


def _as_main(script: Path, arguments: list[str]) -> None:
    path = script.resolve()
    sys.argv = [str(script), *arguments]
    sys.path[0] = str(path.parent)
    variables = vars(sys.modules["__main__"])
    variables["__file__"] = str(path)
    try:
        exec(compile(path.read_bytes(), path, "exec"), variables)
    except SystemExit as error:
        if error.code in (0, None):
            atexit._run_exitfuncs()
        raise
    atexit._run_exitfuncs()
