"""A failed run: each rank's last calls side by side, with the first disagreement marked."""

import itertools
import textwrap

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from labkit.show.style import GREY, INK, ORANGE, PALE, RED, literal, new_figure
from labkit.watch.calls import Call
from labkit.watch.findings import Finding
from labkit.watch.record import Record

_EARLIER = 4
_MOST_COLUMNS = 6
_WIDTH = 10


def draw(record: Record, finding: Finding, title: str | None) -> Figure:
    # Where not all fit, show one rank of each behaviour first.
    doing = {site.rank: site.doing for site in finding.sites} | finding._others
    one_of_each = {what: rank for rank, what in sorted(doing.items(), reverse=True)}
    involved = dict.fromkeys([*one_of_each.values(), *doing, *record.pages])
    ranks = sorted(itertools.islice(involved, _MOST_COLUMNS))
    columns = {rank: _column(record, finding, rank) for rank in ranks}
    earlier = max((len(calls) for calls, _ in columns.values()), default=0)
    characters = int(114 / max(len(ranks), 2))

    figure = new_figure(_WIDTH, 1.5 + (0.55 if len(ranks) < 4 else 0.75) * (earlier + 1.4))
    axes = figure.subplots()
    for x, (calls, ending) in enumerate(columns.values()):
        for back, call in enumerate(calls, start=1):
            _box(axes, x, earlier - back, 1, _describe(call, characters), PALE + "70", PALE)
        text, colour = ending
        lines = [part for line in text for part in textwrap.wrap(line, characters, max_lines=2, placeholder="...")]
        _box(axes, x, earlier, 1.4, lines, colour + "30", colour)
    mark = "first disagreement" if finding.kind in ("mismatch", "deadlock") else finding.kind
    axes.text(len(ranks) - 0.49, earlier + 0.7, mark.replace(" ", "\n"), va="center", color=RED, fontweight="bold")
    left_out = f" ({len(ranks)} of {len(involved)} ranks shown)" if len(involved) > len(ranks) else ""
    axes.set_title(literal(textwrap.fill((title or finding.summary[:200]) + left_out, 110)), loc="left", fontsize=11)
    axes.set(
        xlim=(-0.5, max(len(ranks), 1) - 0.5), ylim=(earlier + 1.4, 0), yticks=[], ylabel="calls, earliest at the top"
    )
    axes.set_xticks(range(len(ranks)), [f"rank {rank}" for rank in ranks], fontweight="bold")
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    return figure


def _column(record: Record, finding: Finding, rank: int) -> tuple[list[Call], tuple[list[str], str]]:
    """The calls before the end, newest first, and the words and the colour of the end itself."""
    calls = record.calls(rank)
    site = next((site for site in finding.sites if site.rank == rank), None)
    if marked := [index for owner, index in finding._marked if owner == rank]:
        calls = (call for call in calls if call.index < marked[0])
    before = list(itertools.islice(calls, _EARLIER))
    if site:
        return before, ([site.doing, site.location, site.source], RED)
    if rank in finding._others:
        return before, ([finding._others[rank]], ORANGE)
    return before, (["stopped by labkit, or finished"], GREY)


def _describe(call: Call, characters: int) -> list[str]:
    site = call.site()
    where = f"line {site.lineno}: {site.source}"
    return [*textwrap.wrap(site.doing, characters, max_lines=2), textwrap.shorten(where, characters, placeholder="...")]


def _box(axes: Axes, x: int, y: float, height: float, lines: list[str], face: str, edge: str) -> None:
    axes.add_patch(Rectangle((x - 0.48, y + 0.05), 0.96, height - 0.1, facecolor=face, edgecolor=edge, linewidth=1.5))
    axes.text(x - 0.46, y + height / 2, literal("\n".join(lines)), va="center", fontsize=8.5, color=INK, clip_on=True)
