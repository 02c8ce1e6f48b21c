"""A slider that picks the stretch of a timeline to look at."""

from collections.abc import Callable

import ipywidgets as widgets
from matplotlib.figure import Figure

from labkit.show.style import png


def zoomable(draw: Callable[[float, float], Figure], seconds: float) -> widgets.Widget:
    length = max(seconds, 1e-3) * 1e3
    stretch = widgets.FloatRangeSlider(
        value=(0, length),
        max=length,
        step=length / 100_000,
        description="ms",
        continuous_update=False,
        layout={"width": "95%"},
    )
    image = widgets.Image(format="png", layout={"max_width": "100%", "object_fit": "contain"})

    def redraw(_: object = None) -> None:
        start, end = stretch.value
        image.value = png(draw(start / 1e3, max(end, start + stretch.step) / 1e3))

    stretch.observe(redraw, "value")
    redraw()
    return widgets.VBox([stretch, image])
