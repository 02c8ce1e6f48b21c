"""Pictures of the ranks' calls: a lane per rank, a slider to zoom into it, and the last calls of a failed run."""

import itertools
import textwrap
from collections.abc import Callable, Mapping, Sequence

import ipywidgets as widgets
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from labkit.common.words import name_ranks
from labkit.show.panel import Panel
from labkit.show.style import (
    ACTIVITIES,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PALE,
    PINK,
    RED,
    SKY,
    WIDTH,
    YELLOW,
    draw_bars,
    literal,
    new_figure,
    rank_colour,
    tidy,
    time_unit,
)

_SPAN_COLOURS = (GREEN, PINK, SKY, YELLOW, RED, GREY)
_TRAINING_COLOURS = {"step": INK, "evaluation": ACTIVITIES["evaluation"]}
_EDGES = {"edgecolors": "white", "linewidths": 0.4}
_MOST_COLUMNS = 4
_MOST_LINES = 3  # of code, under a timeline
_CHARACTERS = 88  # of 9 points, across a figure

Action = tuple[str, str, str]  # what a rank did, where, and that line of code


def draw(
    table: pd.DataFrame,
    lifetimes: dict[int, tuple[float, float]],
    start: float | None,
    end: float | None,
    title: str | None,
    dropped: int,
) -> Figure:
    """A lane per rank: what its own thread did above, and its calls in flight below."""
    last = max((until for _, until in lifetimes.values()), default=0.0)
    first = table.groupby("rank")["start"].min().max() if dropped and len(table) else 0.0
    start = first if start is None else start
    end = max(last, 1e-6) if end is None else end
    if not start < end:
        raise ValueError(f"start must be before end; got {start:g} and {end:g}. The run lasted {last:.3g} seconds.")
    unit, scale = time_unit(max(end - start, end / 1000))  # or a narrow window far out would have endless digits
    window = start * scale, end * scale
    table = table.assign(end=table["end"].fillna(table["rank"].map({r: life[1] for r, life in lifetimes.items()})))
    table = table[(table["end"] >= start) & (table["start"] <= end)]
    table = table.assign(**{column: table[column] * scale for column in ("start", "blocked", "end", "waited")})
    names = table.loc[table["kind"] == "span", "op"].unique()
    span_colours = dict(zip(names, itertools.cycle(_SPAN_COLOURS)))

    longest = _longest_by_line(table[table["kind"] == "call"], window)
    key = _key_to_lines(longest, unit)
    figure = new_figure(WIDTH, min(1.5 + 0.8 * len(lifetimes), 14) + 0.16 * len(key))
    axes = figure.subplots()
    height = 0.24 if span_colours else 0.46  # of the thread's bar; spans go above it
    for lane, (rank, life) in enumerate(lifetimes.items()):
        own = table[table["rank"] == rank]
        draw_bars(
            axes, [life[0] * scale], [life[1] * scale], window, lane + 0.04 - height, height, ACTIVITIES["compute"]
        )
        _draw_spans(axes, own[own["kind"] == "span"], window, lane, span_colours)
        _draw_calls(axes, own[own["kind"] == "call"], window, lane, height)
        for kind, colour in _TRAINING_COLOURS.items():
            rows = own[own["kind"] == kind]
            draw_bars(axes, rows["start"], rows["end"], window, lane + 0.04 - height, height, colour)

    _mark(axes, longest, window, list(lifetimes))
    below: dict = {"xycoords": (axes.transAxes, axes.xaxis.label), "xytext": (0, -6), "textcoords": "offset points"}
    axes.annotate(literal("\n".join(key)), (0, 0), va="top", fontsize=9, color=INK, **below)
    layout = ": its own thread above, its calls in flight below" if len(longest) else ""
    heading = textwrap.fill(title or f"What each rank did{layout}", 76)
    cut = f"\nThe first {dropped:,} calls were cut from the record." if dropped else ""
    tidy(axes, heading + cut, xlabel=f"time since the first rank started ({unit})", xlim=window)
    axes.set_ylim(max(len(lifetimes), 1) - 0.5, -0.5)
    axes.set_yticks(range(len(lifetimes)), [name_ranks([rank]) for rank in lifetimes])
    for rank, tick in zip(lifetimes, axes.yaxis.get_major_ticks()):
        tick.tick1line.set(markeredgecolor=rank_colour(rank), markeredgewidth=10)
    kinds = set(table["kind"])
    keys = {name: ACTIVITIES[name] for name in ("compute", "waiting", "communication")[: 3 if "call" in kinds else 1]}
    keys |= {kind: colour for kind, colour in _TRAINING_COLOURS.items() if kind in kinds}
    keys |= dict(itertools.islice(span_colours.items(), len(_SPAN_COLOURS)))
    handles = [Patch(color=colour, label=literal(name[:20])) for name, colour in keys.items()]
    figure.legend(
        handles=handles, loc="outside lower center", ncols=len(keys) if len(keys) < 6 else 4, frameon=False, fontsize=9
    )
    return figure


def _longest_by_line(calls: pd.DataFrame, window: tuple[float, float]) -> pd.DataFrame:
    """The longest call in view from each line of code, longest first."""
    calls = calls.assign(left=calls["start"].clip(lower=window[0]), right=calls["end"].clip(upper=window[1]))
    order = (calls["right"] - calls["left"]).sort_values(ascending=False, kind="stable").index
    return calls.loc[order].drop_duplicates(["location", "op"]).head(_MOST_LINES)


def _key_to_lines(longest: pd.DataFrame, unit: str) -> list[str]:
    lines = []
    for number, (_, call) in enumerate(longest.iterrows(), start=1):
        took = f"{call['end'] - call['start']:,.2f} {unit}"
        heading = f"({number}) {call['op']}, {took} on rank {call['rank']}, at {call['location']}"
        lines += textwrap.wrap(heading, _CHARACTERS, subsequent_indent="      ")
        if call["source"]:
            lines.append(_cut(f"      {call['source']}", _CHARACTERS))
    return lines


def _mark(axes: Axes, longest: pd.DataFrame, window: tuple[float, float], ranks: list[int]) -> None:
    """Number these calls at their left ends. Where two numbers would meet, the later one moves aside."""
    gap = (window[1] - window[0]) / 32
    taken: list[tuple[float, float]] = []
    disc = {"boxstyle": "circle,pad=0.15", "facecolor": "white", "edgecolor": INK, "linewidth": 0.8}
    for number, (rank, left) in enumerate(zip(longest["rank"], longest["left"]), start=1):
        x, y = max(left, window[0] + gap / 2), ranks.index(rank) + 0.22
        while any(lane == y and abs(x - other) < gap for other, lane in taken):
            x += gap / 4
        taken.append((x, y))
        axes.text(x, y, str(number), ha="center", va="center", fontsize=9, color=INK, bbox=disc, zorder=5)


def _draw_spans(axes: Axes, spans: pd.DataFrame, window: tuple[float, float], lane: int, colours: dict) -> None:
    # A span inside another is drawn after it, and so on top.
    for colour, same in spans.groupby(spans["op"].map(colours), sort=False):
        draw_bars(axes, same["start"], same["end"], window, lane - 0.42, 0.22, str(colour), **_EDGES)
    _label(axes, spans, window, lane - 0.31, lambda row: row["op"], lambda row: INK)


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
    characters = (right - left) / (window[1] - window[0]) * _CHARACTERS
    taken: list[tuple[float, float]] = []
    for at in characters[characters > 4].sort_values().index[:60]:
        row, middle = rows.loc[at], (left[at] + right[at]) / 2
        if len(text(row)) + 2 < characters[at] and not any(low < middle < high for low, high in taken):
            axes.text(middle, y, literal(text(row)), ha="center", va="center", fontsize=9, color=colour(row))
            taken.append((left[at], right[at]))


def zoomable(draw: Callable[[float, float], Figure], seconds: float) -> widgets.Widget:
    """A slider that picks the stretch of a timeline to look at."""
    unit, scale = time_unit(max(seconds, 1e-3))
    length = max(seconds, 1e-3) * scale
    stretch = widgets.FloatRangeSlider(
        value=(0, length),
        max=length,
        step=length / 100_000,
        description=unit,
        continuous_update=False,
        layout={"width": "95%"},
    )
    panel = Panel([stretch])

    def redraw(_: object = None) -> None:
        start, end = stretch.value
        panel.show(draw(start / scale, max(end, start + stretch.step) / scale))

    stretch.observe(redraw, "value")
    redraw()
    return panel


def draw_last_calls(
    earlier: Mapping[int, Sequence[Action]], ends: Mapping[int, Action], kind: str, title: str
) -> Figure:
    """A column per rank: its `earlier` calls, newest first, and then how it ended, if that is known."""
    # Where not all fit, show one rank of each behaviour first.
    one_of_each = {step[0]: rank for rank, step in sorted(ends.items(), reverse=True)}
    involved = dict.fromkeys([*sorted(one_of_each.values()), *ends, *earlier])
    ranks = sorted(itertools.islice(involved, _MOST_COLUMNS))
    depth = max((len(earlier.get(rank, ())) for rank in ranks), default=0)
    characters = _CHARACTERS // max(len(ranks), 2)
    boxes = {}  # by column and row: the lines of text, and the colour
    for x, rank in enumerate(ranks):
        for back, (doing, location, source) in enumerate(earlier.get(rank, ()), start=1):
            where = _cut(f"{location.rpartition(', ')[2]}: {source}", characters)
            boxes[x, depth - back] = _wrapped([doing, where], characters), PALE
        end = ends.get(rank, ("stopped by labkit, or finished", "", ""))
        without_line = ORANGE if rank in ends else GREY
        boxes[x, depth] = _wrapped(end, characters), RED if end[1] else without_line
    heights = [1 + max((len(boxes[at][0]) for at in boxes if at[1] == row), default=0) for row in range(depth + 1)]
    tops = [0, *itertools.accumulate(heights)]

    left_out = f" ({len(ranks)} of {len(involved)} ranks shown)" if len(involved) > len(ranks) else ""
    heading = textwrap.wrap(_cut(title, 200) + left_out, 76)
    figure = new_figure(WIDTH, 0.7 + 0.2 * len(heading) + 0.17 * tops[-1])
    axes = figure.subplots()
    for (x, row), (lines, colour) in boxes.items():
        corner = x - 0.49, tops[row] + 0.15
        axes.add_patch(Rectangle(corner, 0.98, heights[row] - 0.3, facecolor=colour + "40", edgecolor=colour))
        middle = tops[row] + heights[row] / 2
        axes.text(x - 0.47, middle, literal("\n".join(lines)), va="center", fontsize=9, color=INK, clip_on=True)
    axes.set_title(literal("\n".join(heading)), loc="left", fontsize=11)
    axes.set(xlim=(-0.5, max(len(ranks), 1) - 0.5), ylim=(tops[-1], 0), yticks=[], ylabel="calls, earliest first")
    mark = "first disagreement" if kind in ("mismatch", "deadlock") else kind
    axes.set_xlabel(f"\N{UPWARDS ARROW} {mark}", color=RED, fontweight="bold")
    axes.set_xticks(range(len(ranks)), [name_ranks([rank]) for rank in ranks], fontweight="bold")
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    return figure


def _cut(text: str, characters: int) -> str:
    return text if len(text) <= characters else text[: characters - 3] + "..."


def _wrapped(texts: Sequence[str], characters: int) -> list[str]:
    most = 2 if characters > 30 else 3
    return [line for text in texts for line in textwrap.wrap(text, characters, max_lines=most, placeholder="...")]
