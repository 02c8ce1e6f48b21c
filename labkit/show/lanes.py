"""Draw any number of time intervals in a lane, quickly."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

_MOST_BARS = 400
_PIXELS = 900


def draw_bars(
    axes: Axes, starts: Any, ends: Any, window: tuple[float, float], y: float, height: float, colour: str, **style: Any
) -> None:
    starts, ends = np.clip(np.asarray(starts, float), *window), np.clip(np.asarray(ends, float), *window)
    starts, ends = starts[ends > starts], ends[ends > starts]
    if len(starts) <= _MOST_BARS:
        widths = np.maximum(ends - starts, (window[1] - window[0]) / _PIXELS)
        axes.broken_barh(list(zip(starts, widths)), (y, height), facecolors=colour, zorder=2, **style)
        return
    # Too many to tell apart: shade each pixel by the share of its time that they cover.
    edges = np.linspace(*window, _PIXELS + 1)
    covered = np.diff(_time_since(starts, edges) - _time_since(ends, edges)) / np.diff(edges)
    image = np.empty((1, _PIXELS, 4))
    image[..., :3], image[0, :, 3] = to_rgb(colour), covered.clip(0, 1)
    axes.imshow(image, extent=(*window, y, y + height), aspect="auto", interpolation="nearest", zorder=2)


def _time_since(moments: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """For each edge, the sum of its distances from all the earlier moments."""
    moments = np.sort(moments)
    before = np.searchsorted(moments, edges)
    return before * edges - np.concatenate([[0.0], np.cumsum(moments)])[before]
