"""Controls above a figure that they redraw.

A saved notebook keeps no widgets. So a cell shows only the controls as a widget. The figure and the text below it are
ordinary outputs that are updated in place, and the last ones can still be read when the kernel is gone.
"""

from collections.abc import Sequence

import ipywidgets as widgets
from IPython.display import DisplayHandle, display
from matplotlib.figure import Figure

from labkit.show.style import png


class Panel(widgets.VBox):
    def __init__(self, controls: Sequence[widgets.Widget]) -> None:
        self._controls = widgets.VBox(controls)
        # These two are seen only where the panel is put inside another widget.
        self._image = widgets.Image(layout={"max_width": "100%"})
        self._text = widgets.HTML()
        self._handles: list[DisplayHandle] = []
        super().__init__([self._controls, self._image, self._text])

    def show(self, figure: Figure | None, html: str = "") -> None:
        """Replace the figure, and the HTML below it."""
        self._image.value = png(figure) if figure else b""
        self._image.layout.display = None if figure else "none"
        self._text.value = html
        for handle, output in zip(self._handles, self._outputs()):
            handle.update(output, raw=True)

    def _ipython_display_(self) -> None:
        display(self._controls)
        self._handles = self._handles or [DisplayHandle(), DisplayHandle()]
        for handle, output in zip(self._handles, self._outputs()):
            handle.display(output, raw=True)

    def _outputs(self) -> list[dict]:
        figure = {"image/png": bytes(self._image.value)} if self._image.value else {"text/html": ""}
        return [figure, {"text/html": self._text.value}]
