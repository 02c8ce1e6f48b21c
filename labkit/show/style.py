"""The look that all figures share. The colours are Okabe and Ito's, which stay apart for colour-blind readers."""

import io
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#CC79A7",
    "#56B4E9",
    "#D55E00",
    "#F0E442",
)
INK, GREY, PALE = "#222222", "#777777", "#D9D9D9"

ACTIVITIES = {"compute": PALE, "communication": BLUE, "waiting": ORANGE, "evaluation": GREEN}


class NotebookFigure(Figure):
    """Shows itself as a cell's last value, and is unknown to pyplot, so it is neither shown twice nor kept alive."""

    def _repr_png_(self) -> bytes:
        return png(self)


def new_figure(width: float, height: float) -> NotebookFigure:
    return NotebookFigure(figsize=(width, height), dpi=100, facecolor="white", layout="constrained")


def png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", facecolor="white", bbox_inches="tight")
    return image.getvalue()


def tidy(axes: Axes, title: str = "", **labels: Any) -> None:
    axes.set_title(literal(title), loc="left", fontsize=11)
    axes.set(**labels)
    axes.spines[["top", "right"]].set_visible(False)


def literal(text: object) -> str:
    """matplotlib would read the user's $...$ as a formula, and leave a label like _this out of a legend."""
    escaped = str(text).replace("$", r"\$")
    return " " + escaped if escaped.startswith("_") else escaped
