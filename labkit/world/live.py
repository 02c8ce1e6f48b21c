"""Ranks that stay alive, and keep their variables, from one call to the next."""

import dataclasses
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch

from labkit.watch import deadlock
from labkit.watch.findings import Finding, name_ranks
from labkit.world import namespaces
from labkit.world.crew import Crew
from labkit.world.jobs import packed, perform, supervised
from labkit.world.options import check_function, check_options, check_timeout, whole_number
from labkit.world.reporting import conclude
from labkit.world.result import Result
from labkit.world.supervisor import Supervisor

_RESTARTED = "The world was restarted, so the ranks' variables are gone."
_UNPAIRED = (
    "It would have paired with a call of some later cell. Make every call on all of its ranks within one cell or "
    "function."
)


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
    ) -> None:
        self._options = check_options(ranks, backend, device, threads, watch, drift_every_step)
        self._timeout = check_timeout(timeout)
        self._in_use = threading.RLock()
        self._closed = False
        self._crew: Crew | None = None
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
        found = self.run(namespaces.look_up, name).values
        if not any(exists for exists, _ in found):
            raise KeyError(f"No rank has a variable {name!r}. Assign it in a %%ranks cell, or as a global.")
        return [value for _, value in found]

    def restart(self) -> None:
        """Replace the ranks with fresh ones."""
        with self._in_use:
            self._discard()
            self._closed = False
            self.run(bool, timeout=math.inf)

    def close(self) -> None:
        self._closed = True
        self._discard()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<World of {self.ranks} {self._options.backend} ranks{', closed' * self._closed}>"

    def _discard(self) -> None:
        crew, self._crew = self._crew, None
        if crew:
            crew.close()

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
        with self._in_use, packed(fn, args) as parcel:
            if self._crew is None:
                self._crew = Crew(self._options, is_live=True)
            try:
                with supervised(self._crew, addressed) as job:
                    result, failure = perform(job, parcel, is_last=False, timeout=limit)
                    failure, is_sound = _aftermath(job, failure)
            except BaseException:
                self._discard()
                print(f"labkit: {_RESTARTED}", file=sys.stderr)
                raise
            if failure:
                fate = "The ranks have kept their variables." if is_sound else _RESTARTED
                failure = dataclasses.replace(failure, hint=f"{failure.hint}\n{fate}")
                result.findings = [failure, *(found for found in result.findings if found.kind == "unwaited")]
            if not is_sound:
                self._discard()
            return result, failure


_worlds: list[weakref.ref[World]] = []


def newest_world() -> World | None:
    return next((world for known in reversed(_worlds) if (world := known()) and not world._closed), None)


def _aftermath(job: Supervisor, failure: Finding | None) -> tuple[Finding | None, bool]:
    """The finding to raise, and whether the ranks can be used again."""
    if job.running or job.died or job.server_died or any(done.counts is None for done in job.finished.values()):
        return failure, False
    job.crew.counts |= {rank: done.counts or {} for rank, done in job.finished.items()}
    if not job.crew.counts_calls:
        return failure, failure is None or _is_the_same_everywhere(job)
    if deadlock.counts_agree(job.crew.counts):
        return failure, True
    statuses = job.statuses()
    calls = deadlock.unpaired(statuses) if len(statuses) == len(job.crew.ranks) else {}
    summary = f"{name_ranks(calls or job.addressed).capitalize()} finished with a call that has no partner."
    return failure or Finding("deadlock", summary, [call.site() for call in calls.values()], _UNPAIRED), False


def _is_the_same_everywhere(job: Supervisor) -> bool:
    """Where this torch does not let calls be counted, a typo at least stops every rank at the same line."""
    failures = [done.failure for done in job.finished.values()]
    return len({(failure.headline, failure.place) if failure else None for failure in failures}) == 1
