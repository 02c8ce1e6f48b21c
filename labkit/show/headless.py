"""The matplotlib backend of a rank: figures stay open until %%ranks collects them."""

from matplotlib.backends.backend_agg import FigureCanvasAgg

FigureCanvas = FigureCanvasAgg


def show(*_: object, **__: object) -> None:
    pass
