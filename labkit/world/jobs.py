"""Run one packed function on a crew, and turn what happened into a Result or a WorldError."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from labkit.watch.drift import drift_findings
from labkit.watch.findings import Finding
from labkit.watch.handles import unwaited_findings
from labkit.watch.record import Record
from labkit.watch.strided import strided_findings
from labkit.world.crew import Crew
from labkit.world.culprit import call_parts, pack_or_explain
from labkit.world.judge import Judge
from labkit.world.messages import Job
from labkit.world.relay import Relay
from labkit.world.result import Result
from labkit.world.shipping import unpack
from labkit.world.supervisor import Supervisor
from labkit.world.wire import close_all


@contextlib.contextmanager
def packed(fn: Callable, args: tuple) -> Iterator[list[int]]:
    parcel = pack_or_explain((fn, args), lambda: call_parts(fn, args), to_ranks=True)
    try:
        yield parcel
    finally:
        close_all(parcel)


@contextlib.contextmanager
def supervised(crew: Crew, addressed: Sequence[int], limit_output: bool = True) -> Iterator[Supervisor]:
    with contextlib.closing(Supervisor(crew, addressed, Relay(limit_output))) as supervisor:
        yield supervisor


def perform(
    job: Supervisor,
    parcel: list[int],
    is_last: bool,
    timeout: float = math.inf,
    on_tick: Callable[[], None] = lambda: None,
) -> tuple[Result, Finding | None]:
    """The result, and the finding that ended the job early if there is one."""
    job.send(Job(is_last), parcel)
    failure = Judge(job, is_last, timeout, on_tick).verdict()
    record = job.record()
    findings = [failure] if failure else _warnings(job, record) if record.watched else []
    values: list[Any] = [unpack(fds) if (fds := job.parcels.pop(rank, [])) else None for rank in job.addressed]
    return Result(values, findings, record), failure


def _warnings(job: Supervisor, record: Record) -> list[Finding]:
    drift = {}
    if len(job.addressed) == len(job.crew.ranks):
        drift = drift_findings({rank: done.models for rank, done in job.finished.items()}, job.fetch)
        reported, job.crew.drift_reported = job.crew.drift_reported, set(drift)
        drift = {key: finding for key, finding in drift.items() if key not in reported}  # live ranks: say it once
    unwaited = [call for _, done in sorted(job.finished.items()) for call in done.unwaited]
    return [*unwaited_findings(unwaited), *strided_findings(record), *drift.values()]
