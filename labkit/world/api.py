"""The public calls: fresh ranks for one function, and live ranks that keep their variables."""

import atexit
import contextlib
import dataclasses
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch

from labkit.common.notices import notice
from labkit.common.words import name_ranks
from labkit.shipping import Loans, look_up, packed
from labkit.watch.deadlock import Statuses
from labkit.watch.diagnose import Diagnosis
from labkit.watch.findings import Finding
from labkit.watch.record import Record
from labkit.world.forkserver import fork_server
from labkit.world.listener import Listener
from labkit.world.options import Options, check_function, check_options, check_timeout, whole_number
from labkit.world.ranks import Ranks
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

    `daemon` and `start_method` are accepted so that calls need no change, and have no effect.
    """
    check_function(fn)
    if not join:
        raise ValueError("labkit.spawn always waits for its ranks. For ranks that stay alive, use labkit.World.")
    if isinstance(args, str | torch.Tensor) or not isinstance(args, Iterable):
        raise TypeError(f"args must be a tuple, got {type(args).__name__}. For one argument, write args=(value,).")
    options = check_options(nprocs, "gloo", None, threads, watch, drift_every_step, ignore, name="nprocs")
    options = dataclasses.replace(options, backend=None)
    return conclude(*launch(fn, (_OwnRank(), *args), options, check_timeout(timeout), spawned=True))


def launch(
    fn: Callable,
    args: tuple,
    options: Options,
    timeout: float = math.inf,
    *,
    on_tick: Callable[[], None] = lambda: None,
    spawned: bool = False,
) -> tuple[Result, Finding | None]:
    fork_server()  # loads torch while the function is packed
    with (
        packed(fn, args, range(options.ranks), spawned=spawned) as parcels,
        contextlib.closing(Ranks(options, timeout)) as ranks,
        Supervisor(ranks, Relay()) as supervisor,
    ):
        return supervisor.perform(parcels, is_last=True, timeout=timeout, on_tick=on_tick)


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
        self._running: Ranks | None = None
        self._loans = Loans()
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
        found = self.run(look_up, name).values
        if not any(exists for exists, _ in found):
            raise KeyError(f"No rank has a variable {name!r}. Assign it in a %%ranks cell, or as a global.")
        return [value for _, value in found]

    def restart(self) -> None:
        """Replace the ranks with fresh ones."""
        with self._in_use:
            self._discard()
            self._closed = False
            self.run(bool, timeout=max(self._timeout, 2))

    def close(self) -> None:
        self._closed = True
        if self._in_use.acquire(blocking=False):
            self._in_use.release()
        elif self._running:
            self._running.is_stopped = True  # another thread is listening to the ranks, so they are only killed
        self._discard()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<World of {self.ranks} {self._options.backend} ranks{', closed' if self._closed else ''}>"

    def _discard(self) -> None:
        running, self._running, self._loans = self._running, None, Loans()
        if running:
            self._end()

    def _addressed(self, on: Iterable[int] | int | None) -> list[int]:
        if on is None:
            return list(range(self.ranks))
        ranks = sorted({whole_number("A rank", rank, least=0) for rank in (on if isinstance(on, Iterable) else [on])})
        if not ranks or ranks[-1] >= self.ranks:
            raise ValueError(f"This world has {name_ranks(range(self.ranks))}; got {ranks}.")
        return ranks

    def _perform(
        self, fn: Callable, args: tuple, on: Iterable[int] | int | None, timeout: float | None
    ) -> tuple[Result, Finding | None]:
        check_function(fn)
        addressed, limit = self._addressed(on), self._timeout if timeout is None else check_timeout(timeout)
        if self._closed:
            raise RuntimeError("This world is closed. Make a new one, or call restart().")
        with self._in_use, packed(fn, args, addressed, self._loans) as parcels:
            if self._running is None:
                self._running = Ranks(self._options, limit, is_live=True)
                self._end = weakref.finalize(self, _end, self._running, os.getpid())
            try:
                with contextlib.closing(Supervisor(self._running, Relay())) as supervisor:
                    result, first_failure = supervisor.perform(parcels, is_last=False, timeout=limit)
                    failure, is_sound = _aftermath(supervisor, first_failure)
            except BaseException:
                self._discard()
                notice(_RESTARTED)
                raise
            if failure:
                fate = KEPT if is_sound else _RESTARTED
                failure = dataclasses.replace(failure, hint=f"{failure.hint}\n{fate}")
                result.findings = [failure, *(found for found in result.findings if found is not first_failure)]
            if not is_sound:
                self._discard()
            return result, failure


def _end(ranks: Ranks, owner: int) -> None:
    if os.getpid() == owner:  # not in a process that the notebook forked
        with contextlib.closing(ranks), Listener(ranks, Relay()):
            pass


_worlds: list[weakref.ref[World]] = []


@atexit.register
def _close_worlds() -> None:
    """Before the fork server goes, which would kill their ranks."""
    while world := newest_world():
        world.close()


def newest_world() -> World | None:
    return next((world for known in reversed(_worlds) if (world := known()) and not world._closed), None)


def _aftermath(supervisor: Supervisor, failure: Finding | None) -> tuple[Finding | None, bool]:
    """The finding to raise, and whether live ranks can be used again."""
    ranks, endings = supervisor.ranks, supervisor.endings
    if not supervisor.can_go_on:
        return failure, False
    if not ranks.counts_calls:  # this torch does not allow it, but a typo at least stops every rank at the same line
        errors = {end.failure and (end.failure.headline, end.failure.place) for end in endings.values()}
        return failure, len(errors) == 1
    ranks.at_rest |= {rank: ending.status for rank, ending in endings.items() if ending.status}
    unpaired = Diagnosis(Record(), endings, Statuses(ranks.at_rest)).unpaired()
    return failure or unpaired, unpaired is None
