"""What `compare` gives back."""

import functools
import os
from typing import TYPE_CHECKING, Any

import numpy as np

from labkit.common.words import counted
from labkit.network.replay import Network
from labkit.training.run import Run, conditions
from labkit.world import archive

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_SCORES = ["loss", "val_loss", "metric"]
_COLUMNS = [*_SCORES, "seconds", "samples_per_second", "speedup", "diverged", "bytes", "memory"]
_SPREADS = [f"{name}_std" for name in (*_SCORES, "seconds")]
_POLICY_COLUMNS = ["wall_seconds", "idle_seconds", "evaluations", "torn", "metric_error"]
_FORMATS = {
    "samples_per_second": "{:,.0f}",
    "speedup": "{:.2f}",
    "torn": "{:.0%}",
    "evaluations": "{:g}",
    "diverged": "{:g}",
}


class Comparison:
    """`runs` maps each label to its runs, one per seed."""

    def __init__(self, runs: dict[str, list[Run]]) -> None:
        self.runs = {label: same for label, same in runs.items() if same}

    @functools.cached_property
    def table(self) -> "pd.DataFrame":
        """A row per strategy. Over seeds, scores are means (of the runs that did not diverge) and times are medians."""
        import pandas as pd

        settings = {label: runs[0]._setting for label, runs in self.runs.items()}
        with_policies = any(setting.evaluate != "end" for setting in settings.values())
        columns = _COLUMNS + _POLICY_COLUMNS + _SPREADS if with_policies else _COLUMNS + _SPREADS
        rows = [_row(runs) | (_policy_row(runs) if with_policies else {}) for runs in self.runs.values()]
        table = pd.DataFrame(rows, pd.Index(self.runs, name="strategy"), columns)
        speeds = {key: np.nan if settings[key].took_turns else own for key, own in table["samples_per_second"].items()}
        for label, own in settings.items():
            singles = [other for other, setting in settings.items() if setting.one_rank]
            baseline = [other for other in singles if settings[other].task == own.task] + singles + list(settings)
            table.at[label, "speedup"] = speeds[label] / speeds[baseline[0]]
        return table

    def plot(self, beside: "Comparison | None" = None) -> "Figure":
        """Loss against samples and against seconds, and where the time went. `beside` adds a second column."""
        from labkit.show import curves

        if not isinstance(beside, Comparison | None):
            raise TypeError(f"beside must be another Comparison; got {type(beside).__name__}.")
        columns = [self, beside] if beside else [self]
        if not all(column.runs for column in columns):
            raise ValueError("No run had finished, so there is nothing to draw.")
        return curves.draw([(column.runs, column._conditions()) for column in columns])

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

    def _conditions(self) -> str:
        if not self.runs:
            return "no run finished"
        fewest, most = min(map(len, self.runs.values())), max(map(len, self.runs.values()))
        seeds = counted(most, "seed") if fewest == most else f"{fewest} to {most} seeds"
        return f"{conditions([runs[0] for runs in self.runs.values()])}; {seeds}"

    def _as_text(self) -> "pd.DataFrame":
        shown = self.table.drop(columns=_SPREADS)
        for column, values in shown.items():
            words = map(_size if column in ("bytes", "memory") else _FORMATS.get(column, "{:.3f}").format, values)
            spreads = self.table.get(f"{column}_std", [np.nan] * len(shown))
            shown[column] = [word if np.isnan(std) else f"{word} ± {std:.3f}" for word, std in zip(words, spreads)]
        return shown

    def __repr__(self) -> str:
        return f"{self._as_text().to_string()}\n{self._conditions()}"

    def _repr_html_(self) -> str:
        from labkit.show.html import note

        return self._as_text().to_html(border=0, classes="tex2jax_ignore mathjax_ignore") + note(self._conditions())


def _row(runs: list[Run]) -> dict[str, float]:
    sound = [run for run in runs if not run.diverged]
    values = {name: [getattr(run, name) for run in sound] for name in _SCORES}
    values["seconds"] = [run.seconds for run in runs]
    return {
        **{name: float(np.mean(values[name])) if sound else np.nan for name in _SCORES},
        **{f"{name}_std": float(np.std(each, ddof=1)) if len(each) > 1 else np.nan for name, each in values.items()},
        **{name: float(np.median([getattr(run, name) for run in runs])) for name in ("seconds", "bytes", "memory")},
        "samples_per_second": float(np.median([run.samples / run.seconds for run in runs])),
        "diverged": len(runs) - len(sound),
    }


def _policy_row(runs: list[Run]) -> dict[str, float]:
    import pandas as pd

    evaluations = pd.concat([run.evaluations for run in runs])
    reported = "metric" if runs[0]._setting.has_metric else "loss"
    return {
        "wall_seconds": float(np.median([run.wall_seconds for run in runs])),
        "idle_seconds": float(np.median([run.time_split["waiting"].mean() for run in runs])),
        "evaluations": len(evaluations) / len(runs),
        "torn": evaluations["torn"].mean(),
        "metric_error": (evaluations[reported] - evaluations[f"still_{reported}"]).abs().mean(),
    }


def _size(size: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size:.0f}"
