"""Convergence and timing, strategy by strategy, and a column of the table against a swept name."""

import itertools
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.scale import SymmetricalLogScale
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, NullLocator, StrMethodFormatter
from matplotlib.transforms import ScaledTranslation

from labkit.common.words import listed
from labkit.show.style import ACTIVITIES, BLUE, GREEN, GREY, ORANGE, PINK, RED, SKY, WIDTH, literal, new_figure, tidy

# A strategy keeps its colour, dashes and width in every figure.
_LOOKS = {
    "single": ("#555555", "-", 4.5),
    "hogwild": (ORANGE, "-", 2.0),
    "allreduce": (SKY, "-", 2.0),
    "ddp": (BLUE, (0, (2, 2)), 2.0),
    "shared_grads": (GREEN, (0, (5, 3)), 2.0),
    "queue": (PINK, (0, (1, 2)), 2.0),
    "local_sgd": (RED, "-", 2.0),
    "zero": ("#661100", (0, (3, 1, 1, 1)), 2.0),
    "fsdp": ("#6699CC", (0, (1, 1)), 2.0),
    "cadence": ("#997700", (0, (4, 1)), 2.0),
}
_MOST_LOGS = 8
_POINTS = 120  # along a curve
_MARKERS = "osD^vP<>*h"
_AGAINST = {  # the title and the label of each column of the history that a curve can be drawn against
    "samples": ("Learning per sample", "samples seen, all ranks together"),
    "seconds": ("Learning per second", "time since the first step (s)"),
    "epoch": ("Learning per epoch", "epochs"),
}
_NAMES = {"loss": "training loss", "val_loss": "validation loss", "seconds": "time (s)", "speedup": "speed-up (times)"}
_SPARE_COLOURS = ("#000000", "#882255", "#999933", "#332288", "#44AA99", "#AA4499", "#117733")  # Paul Tol's muted set
_SPARE_DASHES = ((0, (5, 2)), (0, (1, 1.5)), (0, (5, 2, 1, 2)), "-")


class Measured(Protocol):
    strategy: str
    history: pd.DataFrame
    logs: pd.DataFrame
    diverged: bool

    @property
    def time_split(self) -> pd.DataFrame: ...


Runs = Mapping[str, Sequence[Measured]]


class SweptRow(NamedTuple):
    variant: str
    strategy: str
    swept: dict[str, Any]  # None for a name that it ignores
    value: float
    by_seed: pd.Series
    diverged: int  # how many of its runs


def looks(strategies: Mapping[str, str]) -> dict[str, dict]:
    """Line styles by label. A second variant of one strategy, or a learner's own, gets a spare colour."""
    spare = zip(itertools.cycle(_SPARE_COLOURS), itertools.cycle(_SPARE_DASHES), itertools.repeat(2.0))
    unused = dict(_LOOKS)
    styles = {}
    for (label, name), marker in zip(strategies.items(), itertools.cycle(_MARKERS)):
        colour, dashes, width = unused.pop(name) if name in unused else next(spare)
        styles[label] = {"color": colour, "linestyle": dashes, "linewidth": width, "marker": marker}
    return styles


def draw(
    columns: Sequence[tuple[Runs, str]], x: str | None, y: str | None, curve: str, swept: Sequence[str] = ()
) -> Figure:
    """Each column is some runs by label, and their conditions. Without `x` and `y`, draw `curve` and all the rest."""
    runs = {label: same for own, _ in columns for label, same in own.items()}
    styles = looks({label: same[0].strategy for label, same in runs.items()})
    every_run = list(itertools.chain(*runs.values()))
    logged = list(dict.fromkeys(name for run in every_run for name in run.logs.columns[2:]))
    history = pd.concat([run.history for run in every_run]).dropna(axis=1, how="all")
    if y not in (None, *history, *logged):
        raise ValueError(
            f"These runs have no curve of {y!r}. Choose y from {listed([*history, *logged], most=30)}. For a column "
            "of the table, give a swept name as x."
        )
    is_logged = y is not None and y not in history
    choices = ["step"] if is_logged else list(_AGAINST)
    if x not in (None, *choices):
        raise ValueError(f"Cannot draw {y or curve} against {x!r}. Choose x from {listed([*choices, *swept])}.")

    # A panel is named by what it is drawn against, what it shows, and which column's runs it has.
    indices = range(len(columns))
    rows: list[list[tuple]] = [
        [(against, y or curve, index) for index in indices] for against in ([x] if x else choices[:2])
    ]
    if len(columns) == 1:
        rows = [list(itertools.chain(*rows))]
    heights = [2.5 if len(rows) == 1 else 1.7] * len(rows)
    if x is None and y is None:
        rows.append([("split", "", index) for index in indices])
        lines = max(len(textwrap.wrap(label, 30)) for label in runs)
        heights.append((0.1 + 0.14 * lines) * max(len(own) for own, _ in columns) + 0.3)
        logs = [("step", name, 0) for name in logged[:_MOST_LOGS] if len(columns) == 1]
        rows += [logs[start : start + 2] for start in range(0, len(logs), 2)]
        heights += [1.5] * (len(rows) - len(heights))

    keys = {label + _divergence(same): styles[label] for label, same in runs.items()}
    figure, parts = _with_legend(keys, [height + 0.8 for height in heights])
    for part, row in zip(parts, rows):
        for axes, (against, name, index) in zip(part.subplots(1, len(row), squeeze=False).flat, row):
            own = columns[index][0]
            if against == "split":
                _time_split(axes, own, is_labelled=index == 0 or own.keys() != columns[0][0].keys())
            elif against == "step":
                _log(axes, name, own, styles)
            else:
                _learning(axes, against, name, own, styles)
            axes.tick_params(labelsize=9)
            if len(columns) > 1 and row is rows[0]:
                task = columns[index][1].partition("; ")[0]
                axes.set_title(literal(textwrap.fill(task, 34)), loc="left", fontweight="bold")
        if row[0][0] == "split":
            patches = [Patch(color=colour, label=activity) for activity, colour in ACTIVITIES.items()]
            part.legend(handles=patches, loc="outside lower center", ncols=4, frameon=False, fontsize=9)

    has_bands = not is_logged and len(every_run) > len(runs)
    words = [conditions + (" (line: median, band: range)" if has_bands else "") for _, conditions in columns]
    if len(columns) > 1:
        left, right = (text.split("; ")[1:] for text in words)
        words = [part for part in left if part in right]
        words += [f"left: {part}" for part in left if part not in right]
        words += [f"right: {part}" for part in right if part not in left]
    _say_conditions(figure, "; ".join(words))
    return figure


def draw_sweep(rows: list[SweptRow], x: str, y: str, conditions: str, ideal_from: int | None) -> Figure:
    """A line for each variant and each value of the other names. `ideal_from` is the ranks of a speed-up's baseline."""
    lines: dict[str, list[SweptRow]] = {}
    for row in rows:
        others = [f"{name}={value}" for name, value in row.swept.items() if name != x and value is not None]
        lines.setdefault(", ".join([row.variant, *others]), []).append(row)
    lines = {label + _where_diverged(same, x): same for label, same in lines.items()}
    styles = looks({label: same[0].strategy for label, same in lines.items()})
    ideal = {"color": GREY, "linestyle": ":"}
    figure, (part,) = _with_legend(styles | ({"ideal": ideal} if ideal_from else {}), [3.3])
    axes = part.subplots()

    values = list(dict.fromkeys(row.swept[x] for row in rows if row.swept[x] is not None))
    is_number = all(type(value) in (int, float) for value in values)
    places = {value: value if is_number else index for index, value in enumerate(values)}
    least = min(filter(None, values), default=0) if is_number else 0  # but for zero
    if not ideal_from and 0 < 10 * least <= max(places.values()):
        axes.set_xscale(SymmetricalLogScale(axes.xaxis, linthresh=least) if 0 in values else "log")
    for index, (label, same) in enumerate(lines.items()):
        # A row that ignores the name holds for all its values.
        points = sorted(
            (place, row.value, row.by_seed.min(), row.by_seed.max())
            for row in same
            for value, place in places.items()
            if row.swept[x] in (value, None)
        )
        at, middle, low, high = zip(*points)
        # Each line is drawn a little to the side of the one before, so that lines that coincide can all be seen.
        shift = (index - (len(lines) - 1) / 2) * min(0.07, 0.4 / len(lines))
        beside = axes.transData + ScaledTranslation(shift, 0, figure.dpi_scale_trans)
        axes.plot(at, middle, transform=beside, **styles[label])
        axes.vlines(at, low, high, color=styles[label]["color"], transform=beside)
        axes.update_datalim([point for point in zip(at * 2, low + high) if math.isfinite(point[1])])
    if ideal_from:
        axes.plot(sorted(values), np.divide(sorted(values), ideal_from), label="ideal", **ideal)
    axes.autoscale()
    axes.set_xticks(list(places.values()), [literal(textwrap.fill(_short(value), 18)) for value in values])
    axes.xaxis.set_minor_locator(NullLocator())
    tidy(axes, f"{y} against {x}", xlabel=literal(x), ylabel=_NAMES.get(y, y))
    _say_conditions(figure, conditions + " (bars: range over the seeds)")
    return figure


def _where_diverged(rows: list[SweptRow], x: str) -> str:
    values = [_short(row.swept[x]) for row in rows if row.diverged and row.swept[x] is not None]
    return f" (diverged at {listed(values)})" if values else ""


def _short(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) and len(str(value)) > 8 else str(value)


def _with_legend(styles: Mapping[str, dict], heights: list[float]) -> tuple[Figure, list]:
    """A figure with a part of each height. The legend has a part of its own, so no label can cover a curve."""
    labels = [textwrap.fill(label, 90) for label in styles]
    columns = max(1, min(5, 105 // (max(map(len, labels)) + 10)))
    legend_height = 0.1 + 0.2 * math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
    heights = [legend_height, *heights]
    figure = new_figure(WIDTH, sum(heights) + 0.3)
    top, *parts = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False).flat
    keys = [Line2D([], [], label=literal(label), **style) for label, style in zip(labels, styles.values())]
    top.legend(handles=keys, loc="center", ncols=columns, frameon=False, fontsize=9, handlelength=3, labelspacing=0.3)
    return figure, parts


def _say_conditions(figure: Figure, conditions: str) -> None:
    figure.suptitle(literal(textwrap.fill(conditions, 95)), fontsize=9, color="#444444")


def _divergence(runs: Sequence[Measured]) -> str:
    diverged = sum(run.diverged for run in runs)
    if not diverged:
        return ""
    return f" (diverged: {diverged} of {len(runs)})" if len(runs) > 1 else " (diverged)"


def _line(axes: Axes, xs: Any, ys: Any, style: dict, turn: float) -> None:
    """A line with markers above all the lines. They lie where its `turn`, from 0 to 1, says, so none hides another."""
    axes.plot(xs, ys, zorder=6 - style["linewidth"], **style)[0].set_marker("")
    at = ((np.arange(4) + turn) * len(xs) / 4).astype(int)
    axes.scatter(
        xs[at], ys[at], 45, style["color"], marker=style["marker"], edgecolors="white", linewidths=0.7, zorder=7
    )


def _learning(axes: Axes, x: str, y: str, runs: Runs, styles: Mapping[str, dict]) -> None:
    for index, (label, same) in enumerate(runs.items()):
        _mark_divergence(axes, same, x, y, styles[label]["color"])
        sound = [run.history for run in same if not run.diverged]
        if not sound:
            continue
        # Seeds are matched by samples, so that strategies that learn the same end at the same loss in both panels.
        samples = np.linspace(0, np.median([history["samples"].iloc[-1] for history in sound]), _POINTS)
        xs, ys = ([np.interp(samples, history["samples"], history[name]) for history in sound] for name in (x, y))
        grid = np.median(xs, axis=0)
        _line(axes, grid, np.median(ys, axis=0), styles[label], (index + 0.5) / len(runs))
        band = np.min(ys, axis=0), np.max(ys, axis=0)
        axes.fill_between(grid, *band, color=styles[label]["color"], alpha=min(0.15, 0.6 / len(runs)), linewidth=0)
    if y.endswith("loss"):
        _loss_axis(axes, [run.history[y] for same in runs.values() for run in same])
    if x == "samples":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    title, xlabel = _AGAINST[x]
    tidy(axes, title, xlabel=xlabel, ylabel=_NAMES.get(y, y))


def _log(axes: Axes, name: str, runs: Runs, styles: Mapping[str, dict]) -> None:
    for index, (label, same) in enumerate(runs.items()):
        logs = [run.logs[["step", name]] for run in same if name in run.logs]
        if logs:
            means = pd.concat(logs).dropna().groupby("step")[name].mean()
            _line(axes, means.index, means.to_numpy(), styles[label] | {"linewidth": 1.2}, (index + 0.5) / len(runs))
    tidy(axes, textwrap.shorten(name, 40), xlabel="step", ylabel="mean over ranks")


def draw_growing(curves: Mapping[str, np.ndarray], strategies: Mapping[str, str]) -> Figure:
    """Runs that are not over yet: rows of samples, seconds and loss."""
    figure = new_figure(WIDTH, 3.4)
    figure.set_layout_engine(None)  # drawn while the ranks train, so it has to be cheap
    figure.subplots_adjust(0.1, 0.15, 0.98, 0.9)
    axes = figure.subplots()
    styles = looks(strategies)
    for label, rows in curves.items():
        axes.plot(rows[:, 0], rows[:, 2], label=literal(label), **styles[label])
    axes.legend(frameon=False, fontsize=9, loc="upper right")
    tidy(axes, "Training ...", xlabel="samples seen, all ranks together", ylabel="training loss")
    return figure


def _mark_divergence(axes: Axes, runs: Sequence[Measured], x: str, y: str, colour: str) -> None:
    for run in runs:
        if run.diverged:
            finite = run.history[np.isfinite(run.history["loss"]).cummin()]
            axes.plot(finite[x], finite[y], color=colour, linewidth=1)
            if len(finite):  # at the top edge, since the last finite loss may be astronomical
                at = finite[x].iloc[-1]
                axes.plot(at, 0.97, "X", color=colour, markersize=9, transform=axes.get_xaxis_transform())


def _loss_axis(axes: Axes, losses: list[pd.Series]) -> None:
    finite = np.concatenate([loss[np.isfinite(loss)] for loss in losses])
    first = max(loss.iloc[0] for loss in losses)
    if not len(finite) or finite.min() <= 0 or not np.isfinite(first):
        return
    low = finite.min() / 1.1
    high = min(finite.max(), 10 * first) * 1.1
    axes.set_ylim(low, high)
    if high > 4 * low:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())


def _time_split(axes: Axes, runs: Runs, is_labelled: bool) -> None:
    means = [pd.concat([run.time_split.mean() for run in same], axis=1).median(axis=1) for same in runs.values()]
    seconds = pd.DataFrame(means)
    unseen = seconds["communication"].isna()
    seconds = seconds.fillna(0.0)
    left = np.zeros(len(runs))
    for activity, colour in ACTIVITIES.items():
        axes.barh(range(len(runs)), seconds[activity], left=left, color=colour, height=0.7)
        left += seconds[activity].to_numpy()
    for row in np.flatnonzero(unseen).tolist():
        axes.text(0, row, " compute and communication, not told apart", va="center", fontsize=9, color=GREY)
    axes.set_yticks(range(len(runs)), [literal(textwrap.fill(label, 30)) if is_labelled else "" for label in runs])
    axes.invert_yaxis()
    tidy(axes, "Where the time went", xlabel="time per rank (s)", xlim=(0, 1.02 * left.max()))
