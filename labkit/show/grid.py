"""Each rank's elements before and after a collective."""

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from labkit.show.style import BLUE, GREEN, GREY, INK, ORANGE, PINK, RED, SKY, new_figure, tidy

_RANK_COLOURS = (BLUE, ORANGE, GREEN, PINK, SKY, RED)


def draw(before: list[list[int]], after: list[list[int]], title: str) -> Figure:
    """A cell has the colour of the rank that first held its value, and is grey if the value is new."""
    holders = {value: rank for rank, row in enumerate(before) for value in row}
    widths = [max(map(len, rows)) for rows in (before, after)]
    figure = new_figure(10, 1.2 + 0.45 * len(before))
    figure.suptitle(title, family="monospace", fontsize=11)
    both = figure.subplots(1, 2, width_ratios=widths, sharey=True)
    for axes, rows, name, width in zip(both, (before, after), ("Before", "After"), widths):
        for rank, row in enumerate(rows):
            for element, value in enumerate(row):
                colour = _RANK_COLOURS[holders[value] % len(_RANK_COLOURS)] if value in holders else GREY
                axes.add_patch(Rectangle((element - 0.46, rank - 0.44), 0.92, 0.88, color=colour, alpha=0.45, lw=0))
                axes.text(element, rank, str(value), ha="center", va="center", color=INK)
        tidy(axes, name, xlabel="element", xlim=(-0.5, width - 0.5), ylim=(len(rows) - 0.5, -0.5), xticks=range(width))
    both[0].set_yticks(range(len(before)), [f"rank {rank}" for rank in range(len(before))])
    return figure
