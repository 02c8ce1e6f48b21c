"""A lane per rank: what its own thread did above, and its calls in flight below."""

import itertools
from collections.abc import Callable

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from labkit.show.lanes import draw_bars
from labkit.show.style import ACTIVITIES, GREEN, GREY, INK, PINK, RED, SKY, YELLOW, literal, new_figure, tidy

_SPAN_COLOURS = (GREEN, PINK, SKY, YELLOW, RED, GREY)
_EDGES = {"edgecolors": "white", "linewidths": 0.4}


def draw(
    table: pd.DataFrame,
    lifetimes: dict[int, tuple[float, float]],
    start: float | None,
    end: float | None,
    title: str | None,
    dropped: int,
) -> Figure:
    last = max((until for _, until in lifetimes.values()), default=0.0)
    first = table.groupby("rank")["start"].min().max() if dropped else 0.0
    start, end = first if start is None else start, max(last, 1e-6) if end is None else end
    if not start < end:
        raise ValueError(f"start must be before end; got {start:g} and {end:g}. The run lasted {last:.3g} seconds.")
    unit, scale = ("ms", 1e3) if end < 2 else ("s", 1.0)
    window = start * scale, end * scale
    table = table.assign(end=table["end"].fillna(table["rank"].map({r: life[1] for r, life in lifetimes.items()})))
    table = table[(table["end"] >= start) & (table["start"] <= end)]
    table = table.assign(**{column: table[column] * scale for column in ("start", "blocked", "end", "waited")})
    names = table.loc[table["op"] == "span", "origin"].unique()
    span_colours = dict(zip(names, itertools.cycle(_SPAN_COLOURS)))

    figure = new_figure(10, min(1.5 + 0.8 * len(lifetimes), 14))
    axes = figure.subplots()
    height = 0.24 if span_colours else 0.46  # of the thread's bar; spans go above it
    for lane, (rank, life) in enumerate(lifetimes.items()):
        own = table[table["rank"] == rank]
        draw_bars(
            axes, [life[0] * scale], [life[1] * scale], window, lane + 0.04 - height, height, ACTIVITIES["compute"]
        )
        _draw_spans(axes, own[own["op"] == "span"], window, lane, span_colours)
        _draw_calls(axes, own[own["op"] != "span"], window, lane, height)

    heading = title or "What each rank did: its own thread above, its calls in flight below"
    cut = f"\nThe first {dropped:,} calls were cut from the record." if dropped else ""
    tidy(axes, heading + cut, xlabel=f"time since the first rank started ({unit})", xlim=window)
    axes.set_ylim(max(len(lifetimes), 1) - 0.5, -0.5)
    axes.set_yticks(range(len(lifetimes)), [f"rank {rank}" for rank in lifetimes])
    keys = {name: ACTIVITIES[name] for name in ("compute", "waiting", "communication")}
    keys |= dict(itertools.islice(span_colours.items(), len(_SPAN_COLOURS)))
    handles = [Patch(color=colour, label=literal(name[:30])) for name, colour in keys.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=min(len(keys), 6), frameon=False, fontsize=9)
    return figure


def _draw_spans(axes: Axes, spans: pd.DataFrame, window: tuple[float, float], lane: int, colours: dict) -> None:
    # A span inside another is drawn after it, and so on top.
    for colour, same in spans.groupby(spans["origin"].map(colours), sort=False):
        draw_bars(axes, same["start"], same["end"], window, lane - 0.42, 0.22, str(colour), **_EDGES)
    _label(axes, spans, window, lane - 0.31, lambda row: row["origin"], lambda row: INK)


def _draw_calls(axes: Axes, calls: pd.DataFrame, window: tuple[float, float], lane: int, height: float) -> None:
    ready = calls["start"] + calls["waited"]
    draw_bars(axes, calls["start"], ready, window, lane + 0.08, 0.28, ACTIVITIES["waiting"])
    draw_bars(axes, ready, calls["end"], window, lane + 0.08, 0.28, ACTIVITIES["communication"], **_EDGES)
    held = calls["blocked"].notna()
    blocked, ready, end = calls["blocked"][held], ready[held], calls["end"][held]
    draw_bars(axes, blocked, ready, window, lane + 0.04 - height, height, ACTIVITIES["waiting"])
    draw_bars(axes, blocked.clip(lower=ready), end, window, lane + 0.04 - height, height, ACTIVITIES["communication"])
    if (calls["start"].shift(-1) >= calls["end"]).iloc[:-1].all():  # labels of overlapping calls would collide
        _label(axes, calls, window, lane + 0.22, lambda row: row["op"], _ink_on_call)


def _ink_on_call(row: pd.Series) -> str:
    return INK if row["waited"] > (row["end"] - row["start"]) / 2 else "white"


def _label(
    axes: Axes, rows: pd.DataFrame, window: tuple[float, float], y: float, text: Callable, colour: Callable
) -> None:
    left, right = rows["start"].clip(lower=window[0]), rows["end"].clip(upper=window[1])
    characters = (right - left) / (window[1] - window[0]) * 140
    taken: list[tuple[float, float]] = []
    for at in characters[characters > 4].sort_values().index[:60]:
        row, middle = rows.loc[at], (left[at] + right[at]) / 2
        if len(text(row)) < characters[at] and not any(low < middle < high for low, high in taken):
            axes.text(middle, y, literal(text(row)), ha="center", va="center", fontsize=8, color=colour(row))
            taken.append((left[at], right[at]))
