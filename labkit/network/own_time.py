"""How long a rank would have taken between its calls, if it had had a core to itself.

Its main thread was always running, queueing for a core, or asleep. Running counts, and queueing does not. Sleep counts
too, as for a loader or a file. But on a crowded machine a thread also sleeps, now and then, on a lock such as the GIL
whose holder is queueing. So sleep beyond what is usual at that place in the program is dropped, if it is no longer than
this rank has had to queue.
"""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass

from labkit.watch.record import Log

Clocks = tuple[float, float, float]  # the time, and seconds so far of queueing and of running


@dataclass(slots=True)
class Stretch:
    """The rank's own work up to a mark: a row's start, the beginning of a wait for it, or the end of a span."""

    row: int | None  # None at the end of the rank's life
    column: str
    seconds: float
    until: float  # when it was measured to end
    resumed: float  # and when the next one began, which is later if the rank waited


def own_time(log: Log, lifetime: tuple[float, float]) -> list[Stretch]:
    signatures, ends = log.rows["signature"].tolist(), _clocks(log, "end")
    marks: list[tuple[Clocks, int | None, str]] = [(at, row, "start") for row, at in enumerate(_clocks(log, "start"))]
    marks += [(at, row, "blocked") for row, at in enumerate(_clocks(log, "blocked")) if not math.isnan(at[0])]
    is_span = [signature.kind == "span" for signature in log.signatures]
    marks += [(at, row, "end") for row, at in enumerate(ends) if is_span[signatures[row]] and not math.isnan(at[0])]
    marks.sort(key=lambda mark: mark[0][0])
    marks.append(((lifetime[1], log.queued[1], math.nan), None, "end"))

    stretches, longest_queue = [], 0.0
    sleeps: dict[tuple, list[tuple[float, Stretch]]] = defaultdict(list)  # by the places where it began and ended
    last, last_place = (lifetime[0], log.queued[0], math.nan), None
    for at, row, column in marks:
        place = None if row is None else (signatures[row], column)
        stretches.append(stretch := Stretch(row, column, 0.0, max(at[0], last[0]), math.nan))
        if at[0] > last[0] and not math.isnan(at[1]):  # otherwise it came during a wait, or in another thread
            passed, queued, ran = at[0] - last[0], at[1] - last[1], at[2] - last[2]
            stretch.seconds = max(passed - queued, 0.0)
            if not math.isnan(ran):
                stretch.seconds = max(stretch.seconds, ran)
                sleeps[last_place, place].append((stretch.seconds - ran, stretch))
                longest_queue = max(longest_queue, queued)
            last, last_place = at, place
        if row is not None and column == "blocked" and ends[row][0] > last[0]:
            last, last_place = ends[row], place
        stretch.resumed = max(last[0], stretch.until)

    for alike in sleeps.values():
        usual = statistics.median_low(asleep for asleep, _ in alike)
        for asleep, stretch in alike:
            if 0 < asleep - usual <= longest_queue:
                stretch.seconds -= asleep - usual
    return stretches


def _clocks(log: Log, column: str) -> list[Clocks]:
    return log.rows[[column, f"queued_{column}", f"cpu_{column}"]].tolist()
