"""How long a rank would have taken between its calls, if it had had a core to itself.

Its main thread was always running, queueing for a core, or asleep. Running counts, and so does sleep, as for a loader
or a file. Queueing does not. The recorder reads all three clocks at each mark:

    a call starts --> the rank begins to wait for it --> the call ends --> the next call starts
    |<----------- own time ----------->|<-- the network's -->|<-------- own time -------->|
"""

import math
from typing import NamedTuple

from labkit.watch.record import Log

Clocks = tuple[float, float, float]  # the time, and seconds so far of queueing and of running


class Stretch(NamedTuple):
    """The rank's own work up to a mark: a row's start, the beginning of a wait for it, or the end of a span."""

    row: int | None  # None at the end of the rank's life
    column: str
    seconds: float
    until: float  # when it was measured to end
    resumed: float  # and when the next one began, which is later if the rank waited


def own_time(log: Log, lifetime: tuple[float, float]) -> list[Stretch]:
    ends = _clocks(log, "end")
    marks: list[tuple[Clocks, int | None, str]] = [(at, row, "start") for row, at in enumerate(_clocks(log, "start"))]
    marks += [(at, row, "blocked") for row, at in enumerate(_clocks(log, "blocked")) if not math.isnan(at[0])]
    kinds = [log.signatures[signature].kind for signature in log.rows["signature"].tolist()]
    marks += [(at, row, "end") for row, at in enumerate(ends) if kinds[row] != "call" and not math.isnan(at[0])]
    marks.sort(key=lambda mark: mark[0][0])
    marks.append(((lifetime[1], log.queued[1], math.nan), None, "end"))

    stretches = []
    last = lifetime[0], log.queued[0], math.nan
    for at, row, column in marks:
        passed, queued, ran = (now - before for now, before in zip(at, last))
        until = max(at[0], last[0])
        seconds = 0.0
        if passed > 0 and not math.isnan(at[1]):  # otherwise it came during a wait, or in another thread
            # Those two clocks may lag a little. max passes over a NaN that does not come first.
            seconds = min(passed, max(0.0, passed - queued, ran))
            last = at
        if row is not None and column == "blocked" and ends[row][0] > last[0]:
            last = ends[row]
        stretches.append(Stretch(row, column, seconds, until, max(last[0], until)))
    return stretches


def _clocks(log: Log, column: str) -> list[Clocks]:
    return log.rows[[column, f"queued_{column}", f"cpu_{column}"]].tolist()
