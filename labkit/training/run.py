"""What `train` gives back. A Run is plain data, so it can be saved, and replayed on a modelled network."""

import functools
import math
import os
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import nn

from labkit.common.words import counted
from labkit.network.replay import Network, steps_and_bytes
from labkit.watch.findings import Finding
from labkit.watch.record import CALL_COLUMNS, Record
from labkit.world import archive
from labkit.world.result import check_network

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_MANY_CALLS_A_SECOND = 400  # from here on, watching them adds a tenth or more to the time


class Setting(NamedTuple):
    """What is kept of the Plan."""

    task: str
    has_metric: bool
    ranks: int
    one_rank: bool
    evaluate: str
    where: str
    oversubscribed: int  # busy threads, if there are more than cores
    remarks: list[str]
    sees_calls: bool
    took_turns: bool
    no_replay: str  # the reason, if there is one
    network: str = ""


class Stint(NamedTuple):
    """One worker's time in the strategy. Under `restart` a rank has one for each epoch."""

    rank: int
    launch: int  # which of the records has its calls
    start: float  # on that record's clock
    end: float
    asides: list[float]  # when labkit took over, and gave back, in turn
    communication: float  # through the queue
    waiting: float  # for locks and the queue
    bytes_put: int


@dataclass(eq=False, repr=False)
class Run:
    """A trained `model` on the CPU, and what was measured on the way. Times count from the first step."""

    strategy: str
    model: nn.Module
    values: list[Any]
    findings: list[Finding]
    samples: int
    best_epoch: int | None
    loss: float
    val_loss: float
    metric: float
    diverged: bool
    memory: float
    history: "pd.DataFrame"
    evaluations: "pd.DataFrame"
    updates: "pd.DataFrame"
    logs: "pd.DataFrame"
    _setting: Setting
    _stints: list[Stint]
    _records: list[Record]

    @property
    def _origin(self) -> float:
        return min(stint.start for stint in self._stints)

    @property
    def seconds(self) -> float:
        return max(stint.end for stint in self._stints) - self._origin

    @property
    def wall_seconds(self) -> float:
        return max([self.seconds, *self.evaluations["end"]])

    @functools.cached_property
    def calls(self) -> "pd.DataFrame":
        """The strategy's own calls from its first step on, in the columns of `Result.calls`."""
        import pandas as pd

        parts = [calls_during(stint, self._records, self._origin)[CALL_COLUMNS] for stint in self._stints]
        return pd.concat(parts).sort_values("start", kind="stable", ignore_index=True)

    @functools.cached_property
    def bytes(self) -> float:
        """What the busiest rank sent, in calls and through the queue."""
        if self._setting.ranks > 1 and not (self._records and self._records[0].watched):
            return math.nan
        sent = np.zeros(self._setting.ranks)
        for stint in self._stints:
            calls, scale = calls_during(stint, self._records, stint.start), 1.0
            if len(calls) and self._records[stint.launch].logs[stint.rank].first_index:
                scale = (stint.end - stint.start) / (stint.end - stint.start - calls["start"].min())  # it was cut
            sent[stint.rank] += stint.bytes_put + scale * _bytes_sent(calls)
        return float(sent.max())

    @functools.cached_property
    def time_split(self) -> "pd.DataFrame":
        """Seconds per rank. Whatever a rank was not there for, before a restart or after finishing, is waiting."""
        import pandas as pd

        setting, spells = self._setting, self.evaluations
        lengths, began = spells["end"] - spells["start"], spells["start"] + self._origin
        activities = ["compute", "communication", "waiting", "evaluation"]
        split = pd.DataFrame(0.0, pd.RangeIndex(setting.ranks, name="rank"), activities)
        for rank, launch, start, end, _, communication, waiting, _ in self._stints:
            moving, held = self._records[launch].time_in_calls(rank, start, end) if setting.sees_calls else (0, 0)
            evaluating = lengths[(spells["rank"] == rank) & began.between(start, end)].sum()
            compute = max(0.0, end - start - communication - moving - waiting - held - evaluating)
            split.loc[rank] += [compute, communication + moving, 0.0, 0.0]
        split["evaluation"] = lengths.groupby(spells["rank"]).sum().reindex(split.index, fill_value=0.0)
        split["waiting"] = (self.wall_seconds - split.sum(axis=1)).clip(lower=0)
        if not setting.sees_calls and setting.ranks > 1:
            split["communication"] = math.nan
        return split

    def on(self, network: Network) -> "Run":
        """This run with the times that it would have had with a core for each rank, and such links between them."""
        if self._setting.no_replay:
            raise ValueError(f"This run of {self.strategy} cannot be replayed: {self._setting.no_replay}.")
        record, clock = check_network(network).replay_with_clock(self._records[0])
        stints = []
        for stint in self._stints:
            start, end, *asides = clock(stint.rank, np.array([stint.start, stint.end, *stint.asides])).tolist()
            stints.append(stint._replace(start=start, end=end, asides=asides))
        origin = min(stint.start for stint in stints)

        def modelled(table: "pd.DataFrame", *columns: str) -> "pd.DataFrame":
            table = table.copy()
            for rank, own in table.groupby("rank") if "rank" in table else [(0, table)]:
                for column in columns:
                    table.loc[own.index, column] = clock(rank, own[column].to_numpy() + self._origin) - origin
            return table.sort_values(columns[0], kind="stable", ignore_index=True)

        history = modelled(self.history.iloc[1:-1], "seconds")["seconds"]
        return replace(
            self,
            history=self.history.assign(seconds=[0.0, *history, max(stint.end for stint in stints) - origin]),
            evaluations=modelled(self.evaluations, "start", "end"),
            updates=modelled(self.updates, "seconds"),
            _setting=self._setting._replace(network=str(network)),
            _stints=stints,
            _records=[record],
        )

    def save(self, path: str | os.PathLike) -> None:
        """Write one file that `labkit.load` opens. It holds no code, so of the model only the weights are kept."""
        archive.write(path, "Run", self._to_data())

    def _to_data(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)} | {
            "_setting": self._setting._asdict(),
            "_stints": [stint._asdict() for stint in self._stints],
        }

    @classmethod
    def _from_data(cls, data: dict[str, Any]) -> "Run":
        stints = [Stint(**stint) for stint in data["_stints"]]
        data.update(_setting=Setting(**data["_setting"]), _stints=stints)
        return cls(**data)

    def plot(self) -> "Figure":
        """Loss against samples and against seconds, where the time went, and what the strategy logged."""
        from labkit.show import curves

        return curves.draw([({self.strategy: [self]}, conditions([self]))])

    def timeline(self, start: float | None = None, end: float | None = None) -> "Figure":
        """A lane per process, with each update and each evaluation's window."""
        from labkit.show import evaluations

        title = f"{self.strategy}, evaluate={self._setting.evaluate!r}\n{conditions([self])}"
        window = start or 0.0, self.wall_seconds if end is None else end
        if not window[0] < window[1]:
            raise ValueError(f"start must be before end; got {window}. The run lasted {self.wall_seconds:.3g} seconds.")
        return evaluations.draw(self.updates, self.evaluations, self._setting.ranks, window, title)

    def __repr__(self) -> str:
        outcome = "diverged" if self.diverged else f"loss {self.loss:.3g}"
        if not self.diverged and math.isfinite(self.metric):
            outcome += f", metric {self.metric:.3g}"
        if self.best_epoch is not None:
            outcome += f", weights of epoch {self.best_epoch}"
        outcome += f"; {self.samples:,} samples in {self.seconds:.3g} s"
        if self._setting.network:
            outcome += f", modelled on {self._setting.network}"
        if self._setting.took_turns:
            outcome += ", taking turns: the time is not comparable"
        return f"<Run of {self.strategy} on {counted(self._setting.ranks, 'rank')}: {outcome}>"


def _is_slowed_by_watching(run: Run) -> bool:
    calls = sum(log.calls_made for record in run._records for log in record.logs.values())
    return calls > _MANY_CALLS_A_SECOND * run.seconds * run._setting.ranks


def conditions(runs: list[Run]) -> str:
    """What a reader must know to trust a figure of these runs."""
    settings = [run._setting for run in runs]
    first, ranks = settings[0], sorted({setting.ranks for setting in settings if not setting.one_rank}) or [1]
    where = f"modelled on {first.network}" if first.network else first.where
    words = [setting.task for setting in settings]
    words.append(f"{'/'.join(map(str, ranks))} {'rank' if ranks == [1] else 'ranks'} {where}")
    if (busiest := max(setting.oversubscribed for setting in settings)) and not first.network:
        words.append(f"oversubscribed: {busiest} busy threads share the cores")
    if any(setting.took_turns for setting in settings):
        words.append("workers took turns, so times are not comparable")
    if not first.network and any(map(_is_slowed_by_watching, runs)):
        words.append("short steps are quicker with watch=False")
    return "; ".join(dict.fromkeys([*words, *(remark for setting in settings for remark in setting.remarks)]))


def calls_during(stint: Stint, records: list[Record], origin: float) -> "pd.DataFrame":
    """The strategy's rows of the record's table, with times since `origin`."""
    record = records[stint.launch] if records else Record(watched=False)
    table = record.table[(record.table["rank"] == stint.rank) & (record.table["kind"] == "call")]
    edges = np.array([stint.start, *stint.asides, stint.end]) - record.origin
    table, shift = table[np.searchsorted(edges, table["start"]) % 2 == 1], record.origin - origin
    return table.assign(start=table["start"] + shift, end=table["end"] + shift)


def _bytes_sent(calls: "pd.DataFrame") -> float:
    """By one rank, as the network model counts them."""
    is_root, total = calls["root"].eq(calls["rank"]).fillna(False), 0.0
    for (op, dtype, members, root), same in calls.groupby(["op", "dtype", "members", is_root]):
        nbytes = same["bytes"].sum()
        if op == "recv" or members < 2 or not nbytes or (op in ("broadcast", "scatter") and not root):
            continue
        try:
            sent = steps_and_bytes("all_gather" if dtype.startswith("sparse") else op, nbytes, members)[1]
        except ValueError:  # an operator that the model does not know
            sent = nbytes
        total += sent if op != "gather" else 0 if root else nbytes
    return total
