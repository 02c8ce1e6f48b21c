"""The look that all figures share. The colours are Okabe and Ito's, which stay apart for colour-blind readers."""

import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
PINK = "#CC79A7"
SKY = "#56B4E9"
RED = "#D55E00"
YELLOW = "#F0E442"
INK = "#222222"
GREY = "#777777"
PALE = "#D9D9D9"

RANK_COLOURS = (BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW, INK)
ACTIVITIES = {"compute": PALE, "communication": BLUE, "waiting": ORANGE, "evaluation": GREEN}

# Inches. A window of 700 pixels leaves a figure about 540, and text of 9 points or more then stays readable.
WIDTH = 7.2
_MOST_BARS = 400
_PIXELS = 900


class NotebookFigure(Figure):
    """Shows itself as a cell's last value, and is unknown to pyplot, so it is neither shown twice nor kept alive."""

    def _repr_png_(self) -> bytes:
        return png(self)


def rank_colour(rank: int) -> str:
    """The colour that stands for this rank in every figure."""
    return RANK_COLOURS[rank % len(RANK_COLOURS)]


def new_figure(width: float, height: float) -> NotebookFigure:
    return NotebookFigure(figsize=(width, height), dpi=100, facecolor="white", layout="constrained")


def png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", facecolor="white", bbox_inches="tight")
    return image.getvalue()


def time_unit(seconds: float) -> tuple[str, float]:
    """The unit that suits an axis of this length, and how many of it make a second."""
    for name, per_second in ("min", 1 / 60), ("s", 1), ("ms", 1e3):
        if seconds * per_second >= 3:
            return name, per_second
    return "µs", 1e6


def tidy(axes: Axes, title: str = "", **labels: Any) -> None:
    axes.set_title(literal(title), loc="left", fontsize=11)
    axes.set(**labels)
    axes.spines[["top", "right"]].set_visible(False)


def literal(text: object) -> str:
    """matplotlib would read the user's $...$ as a formula, and leave a label like _this out of a legend."""
    escaped = str(text).replace("$", r"\$")
    return " " + escaped if escaped.startswith("_") else escaped


def draw_bars(
    axes: Axes, starts: Any, ends: Any, window: tuple[float, float], y: float, height: float, colour: str, **style: Any
) -> None:
    """Any number of time intervals in one lane, quickly."""
    intervals = np.array([starts, ends], float).clip(*window)
    starts, ends = intervals[:, intervals[1] > intervals[0]]
    if len(starts) <= _MOST_BARS:
        widths = np.maximum(ends - starts, (window[1] - window[0]) / _PIXELS)
        axes.broken_barh(list(zip(starts, widths)), (y, height), facecolors=colour, zorder=2, **style)
        return
    # Too many to tell apart: shade each pixel by the share of its time that they cover.
    edges = np.linspace(*window, _PIXELS + 1)
    covered = np.diff(_time_since(starts, edges) - _time_since(ends, edges)) / np.diff(edges)
    image = np.empty((1, _PIXELS, 4))
    image[..., :3] = to_rgb(colour)
    image[..., 3] = covered.clip(0, 1)
    axes.imshow(image, extent=(*window, y, y + height), aspect="auto", interpolation="nearest", zorder=2)


def _time_since(moments: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """For each edge, the sum of its distances from all the earlier moments."""
    moments = np.sort(moments)
    before = np.searchsorted(moments, edges)
    return before * edges - np.concatenate([[0.0], np.cumsum(moments)])[before]
