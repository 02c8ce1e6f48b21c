"""The record of a run: plain data that explains itself, and its table of calls."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import msgspec
import numpy as np

from labkit.common.frames import Place, label
from labkit.common.words import name_ranks
from labkit.watch.findings import Site, site_at

if TYPE_CHECKING:
    import pandas as pd

VERSION = 1
NOBODY = -1  # the peer of a call that has no root, and of a receive from any source
POINT_TO_POINT = ("send", "recv")
GROUP_MAKING = ("init_process_group", "new_group")
ROW_TYPE = np.dtype(
    [(name, "<i8") for name in ("signature", "peer", "tag", "size", "nbytes", "seq", "terms")]
    + [(name, "<f8") for name in ("start", "blocked", "end", "queued_start", "queued_blocked", "queued_end")]
    + [(name, "<f8") for name in ("cpu_start", "cpu_blocked", "cpu_end")]
)
CALL_COLUMNS = [
    *("rank", "op", "dtype", "size", "bytes", "root", "peer", "reduce_op", "group", "seq", "origin"),
    *("start", "end", "waited", "filename", "lineno", "location", "source"),
]


class Group(NamedTuple):
    name: str = "0"
    members: tuple[int, ...] = ()
    key: str = ""  # the same on every member; empty if its calls cannot be paired

    def __str__(self) -> str:
        members = list(self.members) if len(self.members) <= 16 else f"of {name_ranks(self.members)}"
        return "world" if self.name == "0" else f"group {self.name[:8]} {members}"


class Signature(NamedTuple):
    """The part of a row that repeats in a loop, and so is stored once."""

    op: str  # for a span, its name
    place: Place = Place()
    group: Group = Group()
    dtype: str = ""
    reduce_op: str = ""
    origin: str = ""  # the part of torch, or the package, that made the call on the user's behalf
    device: str = "cpu"
    kind: str = "call"  # or "span", "step", "evaluation", or "refused" if torch raised instead of making it


@dataclass(slots=True, eq=False)
class Call:
    """One row of the record."""

    rank: int
    signature: Signature
    peer: int = NOBODY
    tag: int = 0
    size: int = 0
    nbytes: int = 0
    seq: int = 0  # counts from 1 on the call's channel; 0 if the call cannot be paired
    terms: int = 0  # a digest of what the other members must agree with; 0 if there is nothing
    start: float = math.nan
    blocked: float = math.nan  # when the caller began to wait for it, which may be after its end
    end: float = math.nan
    # How long the main thread had queued for a core by each of those times. The first is NaN in any other thread.
    queued_start: float = math.nan
    queued_blocked: float = math.nan
    queued_end: float = math.nan
    cpu_start: float = math.nan  # and how long it had run on one
    cpu_blocked: float = math.nan
    cpu_end: float = math.nan
    index: int = 0  # counts the process's rows
    detail: str = ""

    @property
    def op(self) -> str:
        return self.signature.op

    @property
    def place(self) -> Place:
        return self.signature.place

    @property
    def group(self) -> Group:
        return self.signature.group

    @property
    def origin(self) -> str:
        return self.signature.origin

    @property
    def channel(self) -> str:
        """Calls pair up in order within a channel: the n-th on one rank with the n-th on the others."""
        op, _, group = self.signature[:3]
        if op == "send":
            return message_channel(group, self.rank, self.peer, self.tag)
        if op == "recv":
            return message_channel(group, self.peer, self.rank, self.tag)
        return group.key.rpartition("/")[0] if op in GROUP_MAKING else group.key  # the members may be in dispute

    @property
    def partners(self) -> list[int]:
        if self.op in POINT_TO_POINT and self.peer != NOBODY:
            return [self.peer]
        return [member for member in self.group.members if member != self.rank]

    @property
    def name(self) -> str:
        if self.op in GROUP_MAKING:
            return self.op
        name = f"{self.op} #{self.seq}" if self.seq else self.op
        if self.op in POINT_TO_POINT:
            peer = "any rank" if self.peer == NOBODY else f"rank {self.peer}"
            return f"{name} {'to' if self.op == 'send' else 'from'} {peer}"
        return name

    def __str__(self) -> str:
        signature, members = self.signature, self.group.members
        if self.op in GROUP_MAKING:
            words = [f"{self.op} of {f'ranks {list(members)}' if len(members) <= 16 else name_ranks(members)}"]
        else:
            words = [
                self.name,
                f"root {self.peer}" if self.peer != NOBODY and self.op not in POINT_TO_POINT else "",
                f"tag {self.tag}" if self.tag else "",
                f"{signature.dtype}[{self.size}]" if signature.dtype else "",
                signature.reduce_op if signature.reduce_op != "SUM" else "",
                f"in {self.group}" if self.group.name != "0" else "",
            ]
        return ", ".join(filter(None, [*words, self.detail, self.origin]))

    def site(self) -> Site:
        return site_at(self.rank, self.place, str(self))


def message_channel(group: Group, sender: int, receiver: int, tag: int) -> str:
    return f"{group.key}/{sender}>{receiver}#{tag}"


@dataclass
class Log:
    """One process's latest rows. A process is not always a rank, nor named by one."""

    process: str = ""
    rank: int = 0
    signatures: list[Signature] = field(default_factory=list)
    first_index: int = 0
    calls_made: int = 0
    queued: tuple[float, float] = (math.nan, math.nan)  # as for a Call, when the work began and ended
    rows: Any = field(default_factory=lambda: np.empty(0, ROW_TYPE))


@dataclass
class Record:
    """By rank. All times are on one clock; `lifetimes` holds when each rank's work began and ended."""

    logs: dict[int, Log] = field(default_factory=dict)
    lifetimes: dict[int, tuple[float, float]] = field(default_factory=dict)
    watched: bool = True
    labels: dict[str, str] = field(default_factory=dict)  # the files' short names, where the record was made
    network: str = ""  # the modelled network that it was replayed on, if its times were not measured
    training: dict[str, Any] = field(default_factory=dict)  # the checks' ledger, with their facts and failures

    def to_data(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """What JSON can hold, and the rows as arrays by name."""
        files = {signature.place.filename for log in self.logs.values() for signature in log.signatures}
        logs = {rank: replace(log, rows=None) for rank, log in self.logs.items()}
        bare = replace(self, logs=logs, labels={name: self._label(name) for name in files})
        arrays = {f"rows-{rank}": log.rows for rank, log in self.logs.items()}
        return {"version": VERSION, **msgspec.to_builtins(bare, str_keys=True)}, arrays

    @classmethod
    def from_data(cls, data: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        if data["version"] > VERSION:
            raise ValueError(f"This record has format {data['version']}, and this labkit reads {VERSION}. Upgrade it.")
        record = msgspec.convert(data, cls, str_keys=True)
        for rank, log in record.logs.items():
            log.rows = arrays[f"rows-{rank}"]
        return record

    @property
    def origin(self) -> float:
        return min((start for start, _ in self.lifetimes.values()), default=0.0)

    @property
    def duration(self) -> float:
        return max((end for _, end in self.lifetimes.values()), default=0.0) - self.origin

    @property
    def calls_made(self) -> int:
        return sum(log.calls_made for log in self.logs.values())

    @property
    def dropped_calls(self) -> int:
        dropped = 0
        for log in self.logs.values():
            is_call = np.array([signature.kind == "call" for signature in log.signatures], dtype=bool)
            dropped += log.calls_made - int(is_call[log.rows["signature"]].sum())
        return dropped

    def calls(self, rank: int) -> Iterator[Call]:
        """The rank's calls, newest first."""
        if log := self.logs.get(rank):
            for at in reversed(range(len(log.rows))):
                signature, *numbers = log.rows[at].tolist()
                if log.signatures[signature].kind == "call":
                    yield Call(rank, log.signatures[signature], *numbers, index=log.first_index + at)  # type: ignore[misc]

    def time_in_calls(self, rank: int, start: float, end: float) -> tuple[float, float]:
        """Seconds that calls held the rank up between two times: moving data, and waiting for the others."""
        if rank not in self.logs:
            return 0.0, 0.0
        table, start, end = self.table, start - self.origin, end - self.origin
        own = table[(table["rank"] == rank) & (table["kind"] == "call")]
        calls = own[own["start"].between(start, end) & own["blocked"].notna()]
        held = _covered(calls["blocked"].to_numpy(), calls["end"].to_numpy())
        waiting = _covered(calls["blocked"].to_numpy(), (calls["start"] + calls["waited"]).to_numpy())
        # If the record was cut, its last part stands for the whole.
        recorded = end - (own["start"].min() if self.dropped_calls else start)
        scale = max(1.0, (end - start) / recorded) if recorded > 0 else 1.0
        return max(held - waiting, 0.0) * scale, waiting * scale

    @functools.cached_property
    def table(self) -> "pd.DataFrame":
        """Calls and spans together, with times in seconds since the first rank started."""
        import pandas as pd

        logs = [(rank, log) for rank, log in self.logs.items() if len(log.rows)] or [(0, Log())]
        numbers: dict[Signature, int] = {}
        signature = []
        for _, log in logs:
            own = [numbers.setdefault(known, len(numbers)) for known in log.signatures]
            signature.append(np.array(own, dtype=int)[log.rows["signature"]])
        described = pd.DataFrame([self._columns(known) for known in numbers or [Signature("")]])
        rows = pd.DataFrame(np.concatenate([log.rows for _, log in logs])).rename(columns={"nbytes": "bytes"})
        table = pd.concat([rows, described.iloc[np.concatenate(signature)].reset_index(drop=True)], axis=1)
        table["rank"] = np.concatenate([np.full(len(log.rows), rank) for rank, log in logs])
        table["index"] = np.concatenate([log.first_index + np.arange(len(log.rows)) for _, log in logs])
        table[["start", "blocked", "end"]] -= self.origin
        table = table.sort_values("start", kind="stable", ignore_index=True)

        # A call can get going only when its last member has come; until then the others wait.
        is_message = table["op"].isin(POINT_TO_POINT) & (table["kind"] == "call")
        sender = table["rank"].where(table["op"] == "send", table["peer"]).where(is_message, NOBODY)
        receiver = table["rank"].where(table["op"] == "recv", table["peer"]).where(is_message, NOBODY)
        paired = table.groupby([table["group_key"], table["op"].isin(GROUP_MAKING), sender, receiver, "tag", "seq"])
        table["meeting"] = paired.ngroup().where(table["seq"] > 0, -1)  # the rows of one call share a number
        all_came = paired["start"].transform("size") >= table["members"].where(~is_message, 2)
        until = table["end"].fillna(self.duration)
        ready = paired["start"].transform("max").where(all_came, table["start"].where(table["end"].notna(), until))
        table["waited"] = (np.minimum(ready, until) - table["start"]).where(table["seq"] > 0, 0.0).clip(lower=0)

        peers = table["peer"].astype("Int64").mask(table["peer"] == NOBODY)
        table["root"], table["peer"] = peers.mask(is_message), peers.where(is_message)
        return table

    def _label(self, filename: str) -> str:
        return self.labels.get(filename) or label(filename)

    def _columns(self, signature: Signature) -> dict[str, object]:
        site, group = site_at(0, signature.place, ""), signature.group
        return {
            **{name: getattr(signature, name) for name in ("kind", "op", "dtype", "reduce_op", "origin", "device")},
            **{"group": str(group), "group_key": group.key, "members": len(group.members)},
            **{"filename": site.filename, "lineno": site.lineno, "source": site.source},
            "location": f"{self._label(site.filename)}, line {site.lineno}",
        }


def _covered(starts: np.ndarray, ends: np.ndarray) -> float:
    """The length of the union of some intervals: a rank that waits for three calls at once waits only once."""
    real = ends > starts
    order = np.argsort(starts[real])
    starts, reach = starts[real][order], np.maximum.accumulate(ends[real][order])
    return float((reach - np.maximum(starts, np.concatenate([starts[:1], reach[:-1]]))).sum())
