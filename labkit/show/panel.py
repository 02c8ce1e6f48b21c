"""The frame that the explorers share: controls, a Run button, progress, a figure, and errors shown in place."""

import ipywidgets as widgets
from matplotlib.figure import Figure

from labkit.show.html import note, report
from labkit.show.style import png

WIDE_LABEL = {"description_width": "110px"}


class Panel(widgets.VBox):
    def __init__(self, controls: list[widgets.Widget]) -> None:
        self._button = widgets.Button(description="Run", button_style="primary", icon="play")
        self._progress = widgets.FloatProgress(max=1.0, layout={"visibility": "hidden"})
        self._image = widgets.Image(format="png", layout={"display": "none", "max_width": "1000px", "width": "100%"})
        self._message = widgets.HTML(note("Press Run to start the ranks."))
        self._message.add_class("jp-RenderedHTMLCommon")  # JupyterLab's own look for tables
        self._button.on_click(self._pressed)
        rows = widgets.HBox(controls, layout={"flex_flow": "row wrap"}), widgets.HBox([self._button, self._progress])
        super().__init__([*rows, self._image, self._message])

    def _run(self) -> None:
        raise NotImplementedError

    def _show(self, figure: Figure, html: str = "") -> None:
        self._image.value, self._image.layout.display, self._message.value = png(figure), None, html

    def _pressed(self, _: object) -> None:
        self._button.disabled, self._progress.value, self._progress.layout.visibility = True, 0.0, "visible"
        self._message.value = note("Starting the ranks ...")
        try:
            self._run()
        except Exception as error:  # Jupyter would hide it in the log console
            self._image.layout.display = "none"
            finding = getattr(error, "finding", None)
            self._message.value = finding._repr_html_() if finding else report("error", str(error), [], "", "", True)
        finally:
            self._button.disabled, self._progress.layout.visibility = False, "hidden"
