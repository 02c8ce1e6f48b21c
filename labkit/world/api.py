"""The public calls: fresh ranks for one function, and live ranks that keep their variables."""

import atexit
import dataclasses
import functools
import math
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch

from labkit import shipping
from labkit.common.notices import notice
from labkit.common.words import listed, name_ranks
from labkit.watch.deadlock import Statuses
from labkit.watch.diagnose import Diagnosis, first_errors
from labkit.watch.findings import Finding
from labkit.watch.record import Record
from labkit.world.forkserver import fork_server
from labkit.world.launch import Launch
from labkit.world.options import Options, check_function, check_options, check_timeout, whole_number
from labkit.world.recovery import recover
from labkit.world.relay import Relay
from labkit.world.result import Result, conclude
from labkit.world.supervisor import Supervisor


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
    ignore: Iterable[str] = (),
) -> Result:
    """Call `fn(*args)` on fresh ranks whose process group is ready. Raises WorldError if they fail."""
    check_function(fn)
    options = check_options(ranks, backend, device, threads, watch, drift_every_step, ignore)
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
    ignore: Iterable[str] = (),
) -> Result:
    """Stands in for torch.multiprocessing.spawn: `fn(rank, *args)` makes its own process group.

    `daemon` and `start_method` are accepted so that calls need no change, and have no effect. As with torch's,
    the tensors in `args` are moved to shared memory.
    """
    check_function(fn)
    if not join:
        raise ValueError("labkit.spawn always waits for its ranks. For ranks that stay alive, use labkit.World.")
    if isinstance(args, str | torch.Tensor) or not isinstance(args, Iterable):
        raise TypeError(f"args must be a tuple, got {type(args).__name__}. For one argument, write args=(value,).")
    options = check_options(nprocs, "gloo", None, threads, watch, drift_every_step, ignore, name="nprocs")
    options = dataclasses.replace(options, backend=None)
    args = tuple(args)
    limit = check_timeout(timeout)
    shipping.share_tensors(fn, args)
    return conclude(*launch(fn, (_OwnRank(), *args), options, limit))


def launch(
    fn: Callable,
    args: tuple,
    options: Options,
    timeout: float = math.inf,
    *,
    on_tick: Callable[[], None] = lambda: None,
) -> tuple[Result, Finding | None]:
    """Call the function on fresh ranks. Gives the result, and the finding that ended the run early if there is one."""
    fork_server()  # loads torch while the function is packed
    with (
        shipping.pack_call(fn, args, range(options.ranks), functools.partial(_run_alone, timeout)) as call,
        Launch(options, Relay(), timeout) as ranks,
    ):
        supervisor = Supervisor(ranks, call)
        try:
            return supervisor.result(supervisor.wait(timeout, on_tick))
        except KeyboardInterrupt:
            ranks.stop(signal.SIGINT)
            raise


def _run_alone(timeout: float, fn: Callable, args: tuple) -> Any:
    """For shipping: the function's value in one fresh process that has no group, or None if it fails."""
    options = dataclasses.replace(check_options(1, watch=False), backend=None)
    result, _ = launch(fn, args, options, timeout)
    return result.values[0]


class _OwnRank:
    """Unpickles as the number of the rank that receives it."""

    def __reduce__(self) -> tuple:
        return _own_rank, ()


def _own_rank() -> int:
    return int(os.environ["RANK"])


KEPT = "The ranks have kept their variables."
_RESTARTED = "The world was restarted, so the ranks' variables are gone."


class World:
    """Live ranks with a process group. Use it in a `with` block, or call `close()`."""

    def __init__(
        self,
        ranks: int = 2,
        backend: str = "gloo",
        timeout: float | None = None,
        watch: bool = True,
        *,
        device: str | torch.device | None = None,
        threads: int = 1,
        drift_every_step: bool = False,
        ignore: Iterable[str] = (),
    ) -> None:
        self._options = check_options(ranks, backend, device, threads, watch, drift_every_step, ignore)
        self._timeout = check_timeout(timeout)
        self._in_use = threading.RLock()
        self._closed = False
        self._launch: Launch | None = None
        self.restart()
        _worlds[:] = [*(world for world in _worlds if world()), weakref.ref(self)]

    @property
    def ranks(self) -> int:
        return self._options.ranks

    def run(
        self, fn: Callable[..., Any], *args: Any, on: Iterable[int] | int | None = None, timeout: float | None = None
    ) -> Result:
        """Call `fn(*args)` on every rank, or only on those in `on`. The values come in the order of the ranks."""
        return conclude(*self._perform(fn, args, on, timeout))

    def __getitem__(self, name: str) -> list[Any]:
        """A variable's value on each rank: None on a rank that lacks it."""
        found = self.run(shipping.look_up, name).values
        if not any(exists for exists, _ in found):
            raise KeyError(f"No rank has a variable {name!r}. Assign it in a %%ranks cell, or as a global.")
        return [value for _, value in found]

    def restart(self) -> None:
        """Replace the ranks with fresh ones."""
        with self._in_use:
            self._discard()
            self._closed = False
            self.run(_do_nothing, timeout=max(self._timeout, 2))  # which returns once they have all started

    def close(self) -> None:
        self._closed = True
        launch = self._launch
        if self._in_use.acquire(blocking=False):
            self._in_use.release()
        elif launch:
            launch.allocation.wire.hang_up()  # another thread is waiting for the ranks, so they are killed
        with self._in_use:
            self._discard()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<World of {self.ranks} {self._options.backend} ranks{', closed' if self._closed else ''}>"

    def _discard(self) -> None:
        """Close the ranks, and forget what is known of them. The next call starts new ones."""
        self._cache = shipping.VariableCache()
        self._drifted: set[tuple[str, ...]] = set()  # the parameters of each model that is known to be apart
        self._old_groups = ""  # what to say about the groups from before a hang
        if self._launch:
            self._launch = None
            self._close_launch()

    def _addressed(self, on: Iterable[int] | int | None) -> list[int]:
        if on is None:
            return list(range(self.ranks))
        ranks = sorted({whole_number("A rank", rank, least=0) for rank in (on if isinstance(on, Iterable) else [on])})
        if not ranks or ranks[-1] >= self.ranks:
            raise ValueError(f"This world has {name_ranks(range(self.ranks))}; got {ranks}.")
        return ranks

    def _perform(
        self,
        fn: Callable,
        args: tuple,
        on: Iterable[int] | int | None,
        timeout: float | None,
        on_tick: Callable[[], None] = lambda: None,
    ) -> tuple[Result, Finding | None]:
        """As `run`, but it gives the failure and does not raise it."""
        check_function(fn)
        addressed = self._addressed(on)
        limit = self._timeout if timeout is None else check_timeout(timeout)
        if self._closed:
            raise RuntimeError("This world is closed. Make a new one, or call restart().")
        run_alone = functools.partial(_run_alone, limit)
        with self._in_use, shipping.pack_call(fn, args, addressed, run_alone, self._cache) as call:
            if self._launch is None:
                self._launch = Launch(self._options, Relay(), limit, is_live=True)
                self._close_launch = weakref.finalize(self, _close, self._launch, os.getpid())
            launch = self._launch
            launch.relay = Relay()
            try:
                supervisor = Supervisor(launch, call)
                result, failure = supervisor.result(supervisor.wait(limit, on_tick))
            except BaseException:
                notice(self._recover(launch))
                raise
            warnings = self._new_warnings(supervisor, [found for found in result.findings if found is not failure])
            failure = self._settle(supervisor, failure)
            result.findings = [failure, *warnings] if failure else warnings
            return result, failure

    def _new_warnings(self, supervisor: Supervisor, found: list[Finding]) -> list[Finding]:
        """Replicas stay apart from cell to cell, which is said once."""
        known = self._drifted
        if supervisor.compares_replicas:
            self._drifted = {tuple(finding.parameters) for finding in found if finding.kind == "drift"}
        return [finding for finding in found if finding.kind != "drift" or tuple(finding.parameters) not in known]

    def _settle(self, supervisor: Supervisor, failure: Finding | None) -> Finding | None:
        """Make the ranks ready for the next call. The failure, if any, then says what became of their variables."""
        launch = supervisor.launch
        are_ready = not launch.has_lost_a_rank and all(one.ending and one.takes_more for one in launch.ranks.values())
        if are_ready and launch.counts_calls:
            statuses = Statuses.at_end({rank: process.ending for rank, process in launch.ranks.items()})
            unpaired = Diagnosis(Record(), supervisor.endings, statuses).unpaired()
            are_ready = unpaired is None
            failure = failure or unpaired
        if failure is None:
            launch.finish_output()
            return None
        if are_ready and launch.counts_calls:
            launch.finish_output()
            has_lost_peer = first_errors(supervisor.endings, lost_peer=True)  # as a call on an old group does
            fate = f"{KEPT} {self._old_groups}".strip() if has_lost_peer else KEPT
        else:
            fate = self._recover(launch)
        return dataclasses.replace(failure, hint=f"{failure.hint}\n{fate}")

    def _recover(self, launch: Launch) -> str:
        """Free the ranks, or else give them up, and say which. A second interrupt gives them up too."""
        tied = None
        try:
            tied = recover(launch)
            launch.finish_output()
        finally:
            if tied is None:
                self._discard()
        if tied is None:
            return _RESTARTED
        self._old_groups = (
            "They were freed by making the default group anew, so groups, meshes and wrappers such as "
            f"DDP(model.module) from before that must be made again{f': {listed(tied)}' if tied else ''}."
        )
        return f"{KEPT} {self._old_groups}"


def _do_nothing() -> None:
    pass


def _close(launch: Launch, owner: int) -> None:
    if os.getpid() == owner:  # not in a process that the notebook forked
        launch.close()


_worlds: list[weakref.ref[World]] = []


@atexit.register
def _close_worlds() -> None:
    """Before the fork server goes, which would kill their ranks."""
    for world in _open_worlds():
        world.close()


def _open_worlds() -> list[World]:
    worlds = [known() for known in _worlds]
    return [world for world in worlds if world and not world._closed]


def newest_world() -> World | None:
    return next(reversed(_open_worlds()), None)
