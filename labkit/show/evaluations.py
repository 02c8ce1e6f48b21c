"""A lane per process, with updates landing inside and outside the evaluations' windows."""

import textwrap

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from labkit.show.style import GREEN, INK, RED, WIDTH, draw_bars, new_figure, tidy, time_unit

_MOST_TICKS = 1500


def draw(
    updates: pd.DataFrame, evaluations: pd.DataFrame, ranks: int, window: tuple[float, float], title: str
) -> Figure:
    lanes = {rank: f"worker {rank}" for rank in range(ranks)}
    for rank in evaluations["rank"]:
        lanes.setdefault(rank, "notebook" if rank < 0 else "evaluator")
    figure = new_figure(WIDTH, min(1.6 + 0.45 * len(lanes), 14))
    axes = figure.subplots()
    unit, scale = time_unit(window[1] - window[0])
    start, end = np.multiply(window, scale)
    for lane, rank in enumerate(lanes):
        times = updates.loc[updates["rank"] == rank, "seconds"].to_numpy() * scale
        times = times[(times >= start) & (times <= end)]
        _, one_per_pixel = np.unique(((times - start) / (end - start) * _MOST_TICKS).astype(int), return_index=True)
        axes.vlines(times[one_per_pixel], lane - 0.25, lane + 0.25, color=INK, linewidth=0.6, zorder=3)
        for torn, same in evaluations[evaluations["rank"] == rank].groupby("torn"):
            intervals = same["start"] * scale, same["end"] * scale, (start, end)
            colour = RED if torn else GREEN
            draw_bars(axes, *intervals, -0.5, len(lanes), colour, alpha=0.13)
            draw_bars(axes, *intervals, lane - 0.35, 0.7, colour, hatch="///" if torn else None, edgecolor="white")
    title = "\n".join(textwrap.fill(line, 75) for line in title.splitlines())
    tidy(axes, title, xlabel=f"time since the first step ({unit})", xlim=(start, end), ylim=(len(lanes) - 0.5, -0.5))
    axes.set_yticks(range(len(lanes)), list(lanes.values()))
    keys = [
        Line2D([], [], color=INK, marker="|", linestyle="", markersize=11, label="update"),
        Patch(color=GREEN, label="evaluation of still weights"),
        Patch(facecolor=RED, hatch="///", edgecolor="white", label="torn evaluation"),
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure
