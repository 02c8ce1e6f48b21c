"""What `compare` gives back. Each run is measured once, and the table, `time_to` and the plots sum up over seeds."""

import functools
import math
import numbers
import os
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from labkit.common.words import counted
from labkit.network.replay import Network
from labkit.training.needs import unknown
from labkit.training.run import Run, conditions
from labkit.world import archive

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_SCORES = ["loss", "val_loss", "metric"]
_POLICY_COLUMNS = ["wall_seconds", "idle_seconds", "evaluations", "torn", "metric_error"]
COLUMNS = [*_SCORES, "seconds", "samples_per_second", "speedup", "diverged", "bytes", "memory", *_POLICY_COLUMNS]
_OVER_SEEDS = dict.fromkeys(COLUMNS, "median") | {"diverged": "sum"}
_OVER_SEEDS |= dict.fromkeys([*_SCORES, "evaluations", "torn", "metric_error"], "mean")
_WITH_SPREAD = [*_SCORES, "seconds"]


class Comparison:
    """`runs` maps each label to its runs, one per seed."""

    partial: ClassVar["Comparison | None"] = None  # what had finished in the last `compare` that ended early

    def __init__(self, runs: dict[str, list[Run]]) -> None:
        self.runs = {label: same for label, same in runs.items() if same}
        self._settings = {label: same[0]._setting for label, same in self.runs.items()}

    @functools.cached_property
    def table(self) -> "pd.DataFrame":
        """A row per label. Over seeds, scores are means (of the runs that did not diverge) and times are medians."""
        by_label = self._by_run.groupby(level=0, sort=False)
        table = by_label.agg({name: _OVER_SEEDS[name] for name in self._by_run})
        table = self._swept.join(table).join(by_label[_WITH_SPREAD].std().add_suffix("_std"))
        kinds = [{finding.kind for run in runs for finding in run.findings} for runs in self.runs.values()]
        return table.assign(findings=[", ".join(sorted(own)) for own in kinds])

    def time_to(self, **target: float) -> "pd.DataFrame":
        """How soon each row's curve reaches a target: `metric=`, `loss=` or `val_loss=`.

        `seconds` and `samples` are medians over the seeds, in which a seed that never got there counts as the slowest.
        So they are NaN unless more than half did. `reached` is the share of the seeds that did.
        """
        import pandas as pd

        if len(target) != 1 or not target.keys() <= set(_SCORES):
            raise TypeError("time_to takes one target, such as metric=0.9, loss=0.1 or val_loss=0.1.")
        ((name, value),) = target.items()
        if not isinstance(value, numbers.Real):
            raise TypeError(f"The target {name} must be a number; got {value!r}.")
        if all(run.history[name].isna().all() for runs in self.runs.values() for run in runs):
            raise ValueError(f"No run has a {name}, so none can reach it. Give the Task one, or use loss=.")
        rows = []
        for runs in self.runs.values():
            firsts = np.array([_first_at(run, name, float(value)) for run in runs])
            medians = np.nan_to_num(np.median(firsts, axis=0), posinf=math.nan)
            rows.append([*medians, np.isfinite(firsts[:, 0]).mean()])
        times = pd.DataFrame(rows, self._swept.index, ["seconds", "samples", "reached"])
        return self._swept.rename(columns={name: f"{name}_swept" for name in times}).join(times)

    def plot(self, beside: "Comparison | None" = None, *, x: str | None = None, y: str | None = None) -> "Figure":
        """The learning curves against samples and seconds, and where the time went. `beside` adds a second column.

        `y` draws only that column of the history, or that logged name. If `x` is a swept name, `y` is a column of the
        table, and is drawn against it.
        """
        from labkit.show import curves

        if not isinstance(beside, Comparison | None):
            raise TypeError(f"beside must be another Comparison; got {type(beside).__name__}.")
        columns = [self, beside] if beside else [self]
        if not all(column.runs for column in columns):
            raise ValueError("No run had finished, so there is nothing to draw.")
        curve = next(iter(self._settings.values())).curve
        swept = list(self._swept)[1:]
        if x is None or x not in swept:
            return curves.draw([(column.runs, column._conditions()) for column in columns], x, y, curve, swept)
        y = y or ("speedup" if x == "ranks" else curve)
        if y not in self._by_run:
            raise ValueError(unknown("column of the table", y, self._by_run))
        if beside or self.table[[x, y]].dropna().empty:
            raise ValueError(f"To draw {y} against {x}, some row must have both, and beside must be left out.")
        rows = [
            curves.SweptRow(
                setting.variant,
                self.runs[label][0].strategy,
                setting.swept,
                self.table[y][label],
                self._by_run[y][[label]],
                self.table["diverged"][label],
            )
            for label, setting in self._settings.items()
        ]
        baseline = self._baseline(next(iter(self.runs)))
        ideal_from = self._settings[baseline].ranks if baseline and (x, y) == ("ranks", "speedup") else None
        return curves.draw_sweep(rows, x, y, self._conditions(), ideal_from)

    def on(self, network: Network) -> "Comparison":
        """Every run as `Run.on` models it."""
        return Comparison({label: [run.on(network) for run in runs] for label, runs in self.runs.items()})

    def save(self, path: str | os.PathLike) -> None:
        """Write one file that `labkit.load` opens, with every run as `Run.save` keeps it."""
        data = {label: [run._to_data() for run in runs] for label, runs in self.runs.items()}
        archive.write(path, "Comparison", {"runs": data})

    @classmethod
    def _from_data(cls, data: dict[str, Any]) -> "Comparison":
        return cls({label: [Run._from_data(run) for run in runs] for label, runs in data["runs"].items()})

    @functools.cached_property
    def _swept(self) -> "pd.DataFrame":
        """A row per label. In a sweep it has the variant and the swept values, and otherwise no columns."""
        import pandas as pd

        settings = self._settings.values()
        if not any(setting.swept for setting in settings):
            return pd.DataFrame(index=pd.Index(self.runs, name="strategy"))
        rows = [{"strategy": setting.variant, **setting.swept} for setting in settings]
        return pd.DataFrame(rows, pd.Index(self.runs, name="label"))

    @functools.cached_property
    def _by_run(self) -> "pd.DataFrame":
        """The table's columns for each run, under its label."""
        import pandas as pd

        with_policies = any(setting.evaluate != "end" for setting in self._settings.values())
        rows = []
        for label, runs in self.runs.items():
            baseline = self.runs.get(self._baseline(label), [])
            speed = np.median([_speed(run) for run in baseline] or math.nan)
            for run in runs:
                rows.append(_measures(run) | {"speedup": _speed(run) / speed})
                rows[-1] |= _policy_measures(run) if with_policies else {}
        labels = [label for label, runs in self.runs.items() for _ in runs]
        return pd.DataFrame(rows, labels, [name for name in COLUMNS if with_policies or name not in _POLICY_COLUMNS])

    def _baseline(self, label: str) -> Any:
        """The label of the row that this row's speed-up is over, or None."""
        own = self._settings[label]
        rows = {
            other: setting
            for other, setting in self._settings.items()
            if (setting.task, setting.task_key) == (own.task, own.task_key)
        }
        if not any(setting.one_rank for setting in self._settings.values()):
            return next(iter(rows))
        singles = {other: setting.choices for other, setting in rows.items() if setting.one_rank}
        alike = {other: len(choices.items() & own.choices.items()) for other, choices in singles.items()}
        nearest = [other for other in singles if alike[other] == max(alike.values())]
        is_clear = nearest and all(singles[other] == singles[nearest[0]] for other in nearest)
        return nearest[0] if is_clear else None

    def _conditions(self) -> str:
        if not self.runs:
            return "no run finished"
        fewest, most = min(map(len, self.runs.values())), max(map(len, self.runs.values()))
        seeds = counted(most, "seed") if fewest == most else f"{fewest} to {most} seeds"
        return f"{conditions([runs[0] for runs in self.runs.values()])}; {seeds}"

    def _as_text(self) -> "pd.DataFrame":
        """The swept values are in the labels, and a spread follows its figure."""
        table = self.table
        shown = table[[]].copy()
        for name, values in table.filter(COLUMNS).dropna(axis=1, how="all").items():
            spreads = table.get(f"{name}_std", [math.nan] * len(table))
            shown[name] = [_cell(str(name), value, spread) for value, spread in zip(values, spreads)]
        if any(table["findings"]):
            shown["findings"] = table["findings"]
        return shown

    def __repr__(self) -> str:
        return f"{self._as_text().to_string()}\n{self._conditions()}" if self.runs else self._conditions()

    def _repr_html_(self) -> str:
        from labkit.show.html import Html, block, note

        return block(Html(self._as_text().to_html(border=0)), note(self._conditions()), style="white-space:normal")


def _speed(run: Run) -> float:
    """Samples per second, if the run's time can be compared."""
    return math.nan if run._setting.took_turns else run.samples / run.seconds


def _measures(run: Run) -> dict[str, float]:
    return {
        **{name: math.nan if run.diverged else getattr(run, name) for name in _SCORES},
        **{name: getattr(run, name) for name in ("seconds", "diverged", "bytes", "memory")},
        "samples_per_second": run.samples / run.seconds,
    }


def _policy_measures(run: Run) -> dict[str, float]:
    evaluations = run.evaluations
    reported = "metric" if run._setting.has_metric else "loss"
    return {
        "wall_seconds": run.wall_seconds,
        "idle_seconds": run.time_split["waiting"].mean(),
        "evaluations": len(evaluations),
        "torn": evaluations["torn"].mean(),
        "metric_error": (evaluations[reported] - evaluations[f"still_{reported}"]).abs().mean(),
    }


def _first_at(run: Run, name: str, target: float) -> list[float]:
    """The seconds and samples of the first point of the curve that is at the target, or infinities."""
    curve = run.history[name]
    points = run.history[curve >= target if name == "metric" and run._setting.higher_is_better else curve <= target]
    return points[["seconds", "samples"]].iloc[0].tolist() if len(points) else [math.inf, math.inf]


def _cell(column: str, value: float, spread: float) -> str:
    if math.isnan(value):
        return "-"
    if column == "torn":
        return f"{value:.0%}"
    if column in ("bytes", "memory"):
        for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
            if value >= factor:
                return f"{_digits(value / factor, 3)} {unit}"
    if column in ("bytes", "memory", "diverged", "evaluations"):
        return f"{value:g}"
    return _digits(value, 3) if math.isnan(spread) else f"{_digits(value, 3)} ± {_digits(spread, 2)}"


def _digits(value: float, digits: int) -> str:
    """So many significant digits, and a large number in full."""
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e9 or not value else f"{value:#.{digits}g}"
