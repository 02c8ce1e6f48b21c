"""Convergence and timing, strategy by strategy."""

import itertools
import textwrap
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, StrMethodFormatter

from labkit.show.style import ACTIVITIES, BLUE, GREEN, GREY, ORANGE, PINK, RED, SKY, literal, new_figure, tidy

# A strategy keeps its look in every figure. The dashes let curves that coincide show through each other.
_LOOKS = {
    "single": ("#555555", "-", 4.5),
    "hogwild": (ORANGE, "-", 2.0),
    "allreduce": (SKY, "-", 2.0),
    "ddp": (BLUE, (0, (2, 2)), 2.0),
    "shared_grads": (GREEN, (0, (5, 3)), 2.0),
    "queue": (PINK, (0, (1, 2)), 2.0),
    "local_sgd": (RED, "-", 2.0),
}
_SPARE_COLOURS = ("#000000", "#882255", "#999933", "#332288", "#44AA99", "#AA4499", "#117733")  # Paul Tol's muted set
_SPARE_DASHES = ((0, (5, 2)), (0, (1, 1.5)), (0, (5, 2, 1, 2)), "-")


class Measured(Protocol):
    strategy: str
    history: pd.DataFrame
    time_split: pd.DataFrame
    diverged: bool


def looks(strategies: Mapping[str, str]) -> dict[str, dict]:
    """Line styles by label. A second variant of one strategy, or a learner's own, gets a spare colour."""
    spare = zip(itertools.cycle(_SPARE_COLOURS), itertools.cycle(_SPARE_DASHES), itertools.repeat(2.0))
    unused, keys = dict(_LOOKS), ("color", "linestyle", "linewidth")
    return {
        label: dict(zip(keys, unused.pop(name) if name in unused else next(spare)))
        for label, name in strategies.items()
    }


def draw(runs: Mapping[str, Sequence[Measured]], conditions: str) -> Figure:
    figure = new_figure(10, 4.9 + 0.3 * len(runs))
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=[3.7, 1.2 + 0.3 * len(runs)]).flat
    by_samples, by_seconds = top.subplots(1, 2, sharey=True)
    styles = looks({label: same[0].strategy for label, same in runs.items()})
    for label, same in runs.items():
        diverged = sum(run.diverged for run in same)
        name = label + (f" (diverged{f': {diverged} of {len(same)}' * (len(same) > 1)})" if diverged else "")
        _curve(by_samples, same, "samples", literal(name), styles[label])
        _curve(by_seconds, same, "seconds", None, styles[label])
    _loss_axis(by_samples, [run.history["loss"] for same in runs.values() for run in same])
    by_samples.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_samples.legend(frameon=False, fontsize=9, handlelength=3)
    tidy(by_samples, "Learning per sample", xlabel="samples seen, all ranks together", ylabel="training loss")
    tidy(by_seconds, "Learning per second", xlabel="time since the first step (s)")
    _time_split(bottom.subplots(), runs)
    bands = " (line: median, band: range)" * (len(next(iter(runs.values()))) > 1)
    figure.suptitle(literal(textwrap.fill(conditions + bands, 125)), fontsize=10, color="#444444")
    return figure


def draw_growing(curves: Mapping[str, np.ndarray], strategies: Mapping[str, str]) -> Figure:
    """Runs that are not over yet: rows of samples, seconds and loss."""
    figure = new_figure(10, 3.4)
    figure.set_layout_engine(None)  # drawn while the ranks train, so it has to be cheap
    figure.subplots_adjust(0.07, 0.15, 0.98, 0.9)
    axes, styles = figure.subplots(), looks(strategies)
    for label, rows in curves.items():
        axes.plot(rows[:, 0], rows[:, 2], label=literal(label), **styles[label])
    axes.legend(frameon=False, fontsize=9, loc="upper right")
    tidy(axes, "Training ...", xlabel="samples seen, all ranks together", ylabel="training loss")
    return figure


def _curve(axes: Axes, runs: Sequence[Measured], x: str, label: str | None, style: dict) -> None:
    for run in runs:
        if run.diverged:
            finite = run.history[np.isfinite(run.history["loss"]).cummin()]
            axes.plot(finite[x], finite["loss"], color=style["color"], linewidth=1)
            if len(finite):  # at the top edge, since the last finite loss may be astronomical
                at = finite[x].iloc[-1]
                axes.plot(at, 0.97, "X", color=style["color"], markersize=9, transform=axes.get_xaxis_transform())
    sound = [run.history for run in runs if not run.diverged]
    if not sound:
        axes.plot([], [], marker="X", label=label, **style)
        return
    grid = np.linspace(0, np.median([history[x].iloc[-1] for history in sound]), 120)
    losses = np.array([np.interp(grid, history[x], history["loss"]) for history in sound])
    axes.plot(grid, np.median(losses, axis=0), label=label, zorder=6 - style["linewidth"], **style)
    axes.fill_between(grid, losses.min(axis=0), losses.max(axis=0), color=style["color"], alpha=0.15, linewidth=0)


def _loss_axis(axes: Axes, losses: list[pd.Series]) -> None:
    finite = np.concatenate([loss[np.isfinite(loss)] for loss in losses])
    first = max(loss.iloc[0] for loss in losses)
    if not len(finite) or finite.min() <= 0 or not np.isfinite(first):
        return
    low, high = finite.min() / 1.1, min(finite.max(), 10 * first) * 1.1
    axes.set_ylim(low, high)
    if high > 4 * low:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())


def _time_split(axes: Axes, runs: Mapping[str, Sequence[Measured]]) -> None:
    means = [pd.concat([run.time_split.mean() for run in same], axis=1).median(axis=1) for same in runs.values()]
    seconds = pd.DataFrame(means)
    unseen = seconds["communication"].isna()
    seconds = seconds.fillna(0.0)
    left = np.zeros(len(runs))
    for activity, colour in ACTIVITIES.items():
        axes.barh(range(len(runs)), seconds[activity], left=left, color=colour, label=activity, height=0.7)
        left += seconds[activity].to_numpy()
    for row in np.flatnonzero(unseen).tolist():
        axes.text(0, row, " compute and communication, not told apart", va="center", fontsize=8, color=GREY)
    axes.set_yticks(range(len(runs)), [literal(label) for label in runs])
    axes.invert_yaxis()
    axes.legend(ncols=4, frameon=False, fontsize=9, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)
    tidy(axes, "Where the time went", xlabel="time per rank (s)", xlim=(0, 1.02 * left.max()))
