"""How far each step of the ranks was from that of one process."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from labkit.show.style import BLUE, ORANGE, PALE, RED, WIDTH, new_figure, tidy


def draw(gradients: list[float], weights: list[float], allowed: list[float], first: int | None, verdict: str) -> Figure:
    figure = new_figure(WIDTH, 3.2)
    axes, steps = figure.subplots(), np.arange(1, len(gradients) + 1)
    floor = 1e-9  # where an exact match is drawn, since a log scale has no zero
    edges = np.append(steps - 0.5, steps[-1] + 0.5)
    axes.stairs(allowed, edges, baseline=floor / 2, fill=True, color=PALE, label="rounding, for a gradient")
    for values, label, colour, line in (
        (gradients, "gradient", BLUE, "o-"),
        (weights, "change of weights", ORANGE, "s--"),
    ):
        axes.semilogy(
            steps, np.clip(values, floor, 1e6), line, color=colour, label=label, ms=4 if len(steps) < 60 else 0
        )
    if first:
        axes.axvline(first, color=RED, linestyle=":", label="first difference")
    titles = {"equal": "The ranks stay with one process", "unknown": "Unknown whether the ranks equal one process"}
    title = (
        f"The ranks first differ from one process at step {first}"
        if first
        else titles.get(verdict, "The steps agree, and a check has failed")
    )
    tidy(axes, title, xlabel="optimizer step", ylabel="relative distance from one process", ylim=(floor / 2, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure
