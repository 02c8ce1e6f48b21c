"""Replay a finished run as if each rank had a core to itself, and a link of a given speed to one switch.

1. A rank keeps the time that it spent between calls, less any that it lost to other processes (own_time.py).
2. A call gets going when its last member has made it. It costs a latency for each step of its algorithm, plus its bytes
   at the link's bandwidth.
3. Each direction of each link carries one call at a time, in the order in which they got going.
4. Where a rank waited for a call, it waits until that call's modelled end.

docs/networks.md says how good this is, and what it leaves out.
"""

import heapq
import itertools
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from labkit.network.own_time import own_time
from labkit.watch.operators import FAMILY
from labkit.watch.record import GROUP_MAKING, POINT_TO_POINT, Call, Record

Clock = Callable[[int, Any], Any]  # (rank, measured times) -> modelled times

# Gbit/s each way, and seconds. docs/networks.md has the source of each figure.
LINKS = {
    "home": (0.84, 102e-6),  # gigabit Ethernet between a laptop and a desktop, measured with qperf
    "datacentre": (40, 44e-6),  # 40 Gbit/s Ethernet; the latency is from gloo's own benchmark
    "infiniband": (200, 9.6e-6),  # HDR; the latency is what NCCL reckons with for one step of a ring
    "nvlink": (2400, 3.4e-6),  # the A100's 300 GB/s; the latency is NCCL's again
}


def steps_and_bytes(op: str, nbytes: float, members: int) -> tuple[int, float]:
    """The messages that follow each other in a call, and the bytes on its busiest link. `nbytes` is a rank's input."""
    others = members - 1
    doublings = math.ceil(math.log2(members))
    match FAMILY.get(op):
        case "message":
            return 1, nbytes
        case "all_reduce" | "reduce":  # a ring adds up one share on each rank, and then the shares are gathered
            return 2 * others, 2 * others * nbytes / members
        case "reduce_scatter" | "reduce_scatter_tensor":
            return others, others * nbytes / members
        case "all_gather":
            return others, others * nbytes
        case "broadcast":  # a tree: the ranks that have it double with each step
            return doublings, doublings * nbytes
        case "gather" | "scatter":  # all at once, through the root's link
            return min(others, 1), others * nbytes
        case "all_to_all":
            return min(others, 1), others * nbytes / members
        case "barrier" | "monitored_barrier":
            return doublings, 0
    raise ValueError(f"This run cannot be replayed: the model does not know what {op} costs.")


@dataclass(frozen=True)
class Network:
    """Each rank's link: `gbits` Gbit/s in each direction, and `latency` seconds for a message to arrive."""

    gbits: float = 1
    latency: float = 1e-4
    name: str = ""

    def __post_init__(self) -> None:
        if not (isinstance(self.gbits, numbers.Real) and self.gbits > 0):
            hint = " For a link by name, use Network.named()." if isinstance(self.gbits, str) else ""
            raise ValueError(f"gbits must be a number of Gbit/s above 0, such as 10; got {self.gbits!r}.{hint}")
        if not (isinstance(self.latency, numbers.Real) and 0 <= self.latency < math.inf):
            raise ValueError(f"latency must be a number of seconds, 0 or more, such as 1e-4; got {self.latency!r}.")

    @classmethod
    def named(cls, name: str) -> "Network":
        if name not in LINKS:
            raise ValueError(f"There is no link named {name!r}. Choose from {', '.join(LINKS)}.")
        return cls(*LINKS[name], name)

    def __str__(self) -> str:
        latency = f"{self.latency * 1e6:.3g} µs" if self.latency < 1e-3 else f"{self.latency * 1e3:.4g} ms"
        figures = f"{self.gbits:.4g} Gbit/s, {latency}"
        return f"{self.name} ({figures})" if self.name else figures

    def replay(self, record: Record) -> Record:
        return self.replay_with_clock(record)[0]

    def replay_with_clock(self, record: Record) -> tuple[Record, Clock]:
        """The record with modelled times, and the way to model any other time that was measured in a rank."""
        meetings = _meetings(record)
        ranks = {number: _Rank(record, number, meetings[number]) for number in record.lifetimes}
        self._play(ranks)
        logs = {number: replace(log, rows=ranks[number].rows, queued=(0, 0)) for number, log in record.logs.items()}
        lifetimes = {number: (record.origin, float(rank.now)) for number, rank in ranks.items()}
        replayed = replace(record, logs=logs, lifetimes=lifetimes, network=str(self))
        return replayed, lambda number, times: ranks[number].modelled(times)

    def _play(self, ranks: dict[int, "_Rank"]) -> None:
        """Let every rank run until it has to wait. Then carry the earliest call that all its members have made."""
        ready: list[tuple[float, int, _Meeting]] = []
        order = itertools.count()
        free_at: dict[tuple[int, str], float] = defaultdict(lambda: -math.inf)

        def on_ready(meeting: _Meeting) -> None:
            heapq.heappush(ready, (max(meeting.starts), next(order), meeting))

        running = {number: rank.run(on_ready) for number, rank in ranks.items()}
        awaited = {number: next(steps, None) for number, steps in running.items()}
        while ready:
            now, _, meeting = heapq.heappop(ready)
            ends = self._carry(meeting.calls, now, free_at)
            meeting.is_carried = True
            for call in meeting.calls:
                ranks[call.rank].rows["end"][call.index] = ends[call.rank]
                if awaited[call.rank] is meeting:
                    awaited[call.rank] = next(running[call.rank], None)
        for stuck in filter(None, awaited.values()):
            why = "could end only because some members got through a call before the others had made it"
            raise _refusal(stuck.calls[0], f"{why}. In the model, as on NCCL, that is a deadlock")

    def _carry(self, calls: list[Call], now: float, free_at: dict[tuple[int, str], float]) -> dict[int, float]:
        """Put one call on the links, and say when it ends on each rank."""
        first = calls[0]
        if first.op in POINT_TO_POINT:
            send = next(call for call in calls if call.op == "send")
            links = [(send.rank, "out"), (send.peer, "in")]
            seconds = 8e-9 * send.nbytes / self.gbits
        else:
            is_sparse = first.signature.dtype.startswith("sparse")  # gloo gathers these, and adds them up afterwards
            op = "all_gather" if is_sparse else first.op
            steps, nbytes = steps_and_bytes(op, max(call.nbytes for call in calls), len(calls))
            links = [(call.rank, way) for call in calls for way in ("out", "in")]
            seconds = steps * self.latency + 8e-9 * nbytes / self.gbits
        for link in links:
            free_at[link] = max(free_at[link], now) + seconds
        end = max(free_at[link] for link in links)
        return {call.rank: end + self.latency if call.op == "recv" else end for call in calls}


@dataclass(slots=True, eq=False)
class _Meeting:
    """One call, as each of its members made it."""

    calls: list[Call] = field(default_factory=list)
    starts: list[float] = field(default_factory=list)  # modelled
    is_carried: bool = False


class _Rank:
    """Walks through what one rank did, on a modelled clock."""

    def __init__(self, record: Record, number: int, meetings: dict[int, _Meeting]) -> None:
        log, lifetime = record.logs[number], record.lifetimes[number]
        self.meetings = meetings
        self.rows = log.rows.copy()
        self.stretches = own_time(log, lifetime)
        self.now = record.origin
        self.moments = [(lifetime[0], self.now)]  # (measured, modelled)
        for column in ("start", "blocked", "end"):
            self.rows[f"queued_{column}"] *= 0  # so that this record can be replayed in its turn
            self.rows[f"cpu_{column}"] = math.nan

    def run(self, on_ready: Callable[[_Meeting], None]) -> Iterator[_Meeting]:
        """Fill in the modelled times, and stop at each wait for a call that has not been carried yet."""
        for stretch in self.stretches:
            self.now += stretch.seconds
            self.moments.append((stretch.until, self.now))
            if stretch.row is None:
                return
            self.rows[stretch.column][stretch.row] = self.now
            meeting = self.meetings.get(stretch.row)
            if stretch.column == "start":
                self.rows["end"][stretch.row] = self.now  # unless it goes over the network, or is a span
                if meeting:
                    meeting.starts.append(self.now)
                    if len(meeting.starts) == len(meeting.calls):
                        on_ready(meeting)
            elif stretch.column == "blocked":
                if meeting and not meeting.is_carried:
                    yield meeting
                self.now = max(self.now, self.rows["end"][stretch.row])
                self.moments.append((stretch.resumed, self.now))

    def modelled(self, times: Any) -> Any:
        measured, modelled = np.array(self.moments).T
        return times + np.interp(times, measured, modelled - measured)


def _meetings(record: Record) -> dict[int, dict[int, _Meeting]]:
    """By rank and row, for the calls that go over the network. Refuses a record from which they cannot all be told."""
    if not record.watched:
        raise ValueError("This run cannot be replayed: its calls were not recorded. Run it again with watch=True.")
    if record.dropped_calls or any(log.first_index for log in record.logs.values()):
        raise ValueError("This run cannot be replayed: its beginning was cut from the record. Run fewer steps.")
    by_number: dict[tuple[str, int], _Meeting] = defaultdict(_Meeting)
    by_row: dict[int, dict[int, _Meeting]] = defaultdict(dict)
    for call in itertools.chain.from_iterable(map(record.calls, record.logs)):
        if call.signature.device != "cpu":
            raise _refusal(call, "ran on a GPU, where a call's end is not seen. Replay a run on CPU ranks")
        if math.isnan(call.end):
            raise _refusal(call, "was never seen to end. Replay a run that finishes, and waits for all its calls")
        if math.isnan(call.queued_start) and not call.origin:
            raise _refusal(call, "was made by another thread, and the model follows only a rank's main thread")
        if call.op not in GROUP_MAKING and len(call.group.members) > 1:
            by_row[call.rank][call.index] = meeting = by_number[call.channel, call.seq]
            meeting.calls.append(call)
    for meeting in by_number.values():
        first = meeting.calls[0]
        if not first.seq or len(meeting.calls) != 1 + len(first.partners):
            raise _refusal(first, "cannot be paired with the other ranks' calls in this record")
    return by_row


def _refusal(call: Call, reason: str) -> ValueError:
    return ValueError(f"This run cannot be replayed: rank {call.rank}'s {call.name} ({call.site().location}) {reason}.")
