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
    task_key: str = ""
    higher_is_better: bool = True
    curve: str = "loss"  # the column of the history that shows best what was learnt
    choices: dict[str, str] = {}  # some of train's arguments, as text
    variant: str = ""  # its label in a comparison, without the swept names
    swept: dict[str, Any] = {}  # None for a name that it ignores


class Interval(NamedTuple):
    """One worker's time in the strategy. Under `restart` a rank has one for each epoch."""

    rank: int
    launch: int  # which of the records has its calls
    start: float  # on that record's clock
    end: float
    handovers: list[float]  # when labkit took over, and gave back, in turn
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
    _intervals: list[Interval]
    _records: list[Record]

    @property
    def _origin(self) -> float:
        return min(interval.start for interval in self._intervals)

    @property
    def seconds(self) -> float:
        return max(interval.end for interval in self._intervals) - self._origin

    @property
    def wall_seconds(self) -> float:
        return max([self.seconds, *self.evaluations["end"]])

    @functools.cached_property
    def calls(self) -> "pd.DataFrame":
        """The strategy's own calls from its first step on, in the columns of `Result.calls`."""
        import pandas as pd

        parts = [calls_during(interval, self._records, self._origin)[CALL_COLUMNS] for interval in self._intervals]
        return pd.concat(parts).sort_values("start", kind="stable", ignore_index=True)

    @functools.cached_property
    def bytes(self) -> float:
        """What the busiest rank sent, in calls and through the queue."""
        if self._setting.ranks > 1 and not (self._records and self._records[0].watched):
            return math.nan
        sent = np.zeros(self._setting.ranks)
        for interval in self._intervals:
            calls = calls_during(interval, self._records, interval.start)
            scale = 1.0
            if len(calls) and self._records[interval.launch].logs[interval.rank].first_index:
                scale = (interval.end - interval.start) / (
                    interval.end - interval.start - calls["start"].min()
                )  # it was cut
            sent[interval.rank] += interval.bytes_put + scale * _bytes_sent(calls)
        return float(sent.max())

    @functools.cached_property
    def time_split(self) -> "pd.DataFrame":
        """Seconds per rank. Whatever a rank was not there for, before a restart or after finishing, is waiting."""
        import pandas as pd

        setting = self._setting
        evaluators = self.evaluations["rank"]
        lengths = self.evaluations["end"] - self.evaluations["start"]
        began = self.evaluations["start"] + self._origin
        activities = ["compute", "communication", "waiting", "evaluation"]
        split = pd.DataFrame(0.0, pd.RangeIndex(setting.ranks, name="rank"), activities)
        for rank, launch, start, end, _, communication, waiting, _ in self._intervals:
            moving, held = self._records[launch].time_in_calls(rank, start, end) if setting.sees_calls else (0, 0)
            evaluating = lengths[(evaluators == rank) & began.between(start, end)].sum()
            compute = max(0.0, end - start - communication - moving - waiting - held - evaluating)
            split.loc[rank] += [compute, communication + moving, 0.0, 0.0]
        split["evaluation"] = lengths.groupby(evaluators).sum().reindex(split.index, fill_value=0.0)
        split["waiting"] = (self.wall_seconds - split.sum(axis=1)).clip(lower=0)
        if not setting.sees_calls and setting.ranks > 1:
            split["communication"] = math.nan
        return split

    def on(self, network: Network) -> "Run":
        """This run with the times that it would have had with a core for each rank, and such links between them."""
        if self._setting.no_replay:
            raise ValueError(f"This run of {self.strategy} cannot be replayed: {self._setting.no_replay}.")
        record, clock = check_network(network).replay_with_clock(self._records[0])
        intervals = []
        for interval in self._intervals:
            start, end, *handovers = clock(
                interval.rank, np.array([interval.start, interval.end, *interval.handovers])
            ).tolist()
            intervals.append(interval._replace(start=start, end=end, handovers=handovers))
        origin = min(interval.start for interval in intervals)

        def modelled(table: "pd.DataFrame", *columns: str) -> "pd.DataFrame":
            table = table.copy()
            for rank, own in table.groupby("rank") if "rank" in table else [(0, table)]:
                for column in columns:
                    table.loc[own.index, column] = clock(rank, own[column].to_numpy() + self._origin) - origin
            return table.sort_values(columns[0], kind="stable", ignore_index=True)

        history = modelled(self.history.iloc[1:-1], "seconds")["seconds"]
        return replace(
            self,
            history=self.history.assign(seconds=[0.0, *history, max(interval.end for interval in intervals) - origin]),
            evaluations=modelled(self.evaluations, "start", "end"),
            updates=modelled(self.updates, "seconds"),
            _setting=self._setting._replace(network=str(network)),
            _intervals=intervals,
            _records=[record],
        )

    def save(self, path: str | os.PathLike) -> None:
        """Write one file that `labkit.load` opens. It holds no code, so of the model only the weights are kept."""
        archive.write(path, "Run", self._to_data())

    def _to_data(self) -> dict[str, Any]:
        data = {field.name: getattr(self, field.name) for field in fields(self)}
        data["_setting"] = self._setting._asdict()
        data["_intervals"] = [list(interval) for interval in self._intervals]
        return data

    @classmethod
    def _from_data(cls, data: dict[str, Any]) -> "Run":
        if "_stints" in data:  # format 1, which did not say in which direction the metric improves
            data["_intervals"] = [stint.values() for stint in data.pop("_stints")]
            change = data["history"].iloc[-1] - data["history"].iloc[0]
            data["_setting"]["higher_is_better"] = not change["loss"] * change["metric"] > 0
        data["_setting"] = Setting(**data["_setting"])
        data["_intervals"] = [Interval(*interval) for interval in data["_intervals"]]
        return cls(**data)

    def plot(self, *, x: str | None = None, y: str | None = None) -> "Figure":
        """The learning curve, where the time went, and what the strategy logged.

        `y` draws only that column of `history`, or that logged name. `x` is the column of `history` to draw it against.
        """
        from labkit.show import curves

        return curves.draw([({self.strategy: [self]}, conditions([self]))], x, y, self._setting.curve)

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


def conditions(runs: list[Run]) -> str:
    """What a reader must know to trust a figure of these runs."""
    settings = [run._setting for run in runs]
    first = settings[0]
    ranks = sorted({setting.ranks for setting in settings if not setting.one_rank}) or [1]
    where = f"modelled on {first.network}" if first.network else first.where
    words = [setting.task for setting in settings]
    words.append(f"{'/'.join(map(str, ranks))} {'rank' if ranks == [1] else 'ranks'} {where}")
    busiest = max(setting.oversubscribed for setting in settings)
    if busiest and not first.network:
        words.append(f"oversubscribed: {busiest} busy threads share the cores")
    if any(setting.took_turns for setting in settings):
        words.append("workers took turns, so times are not comparable")
    return "; ".join(dict.fromkeys([*words, *(remark for setting in settings for remark in setting.remarks)]))


def calls_during(interval: Interval, records: list[Record], origin: float) -> "pd.DataFrame":
    """The strategy's rows of the record's table, with times since `origin`."""
    record = records[interval.launch] if records else Record(watched=False)
    table = record.table[(record.table["rank"] == interval.rank) & (record.table["kind"] == "call")]
    edges = np.array([interval.start, *interval.handovers, interval.end]) - record.origin
    table = table[np.searchsorted(edges, table["start"]) % 2 == 1]  # every other stretch is labkit's
    shift = record.origin - origin
    return table.assign(start=table["start"] + shift, end=table["end"] + shift)


def _bytes_sent(calls: "pd.DataFrame") -> float:
    """By one rank, as the network model counts them."""
    is_root = calls["root"].eq(calls["rank"]).fillna(False)
    total = 0.0
    for (op, dtype, members, root), same in calls.groupby(["op", "dtype", "members", is_root]):
        nbytes = same["bytes"].sum()
        only_receives = op == "recv" or op in (("gather",) if root else ("broadcast", "scatter"))
        if only_receives or members < 2 or not nbytes:
            continue
        try:
            sent = steps_and_bytes("all_gather" if dtype.startswith("sparse") else op, nbytes, members)[1]
        except ValueError:  # an operator that the model does not know
            sent = nbytes
        total += nbytes if op == "gather" else sent
    return total
