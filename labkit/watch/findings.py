"""What labkit reports: a Finding, and the Sites that it points to."""

import linecache
from collections.abc import Iterable
from dataclasses import dataclass, field

from labkit.watch.sites import Place, label

RAISED = ("mismatch", "deadlock", "ddp", "error", "crash", "timeout")
RETURNED = ("drift", "unwaited", "strided")


@dataclass(frozen=True)
class Site:
    """What one rank did, and at which line of the user's code."""

    rank: int
    filename: str
    lineno: int
    doing: str
    location: str
    source: str


def site_at(rank: int, place: Place, doing: str) -> Site:
    filename, lineno = place
    source = linecache.getline(filename, lineno).strip()
    return Site(rank, filename, lineno, doing, f"{label(filename)}, line {lineno}", source)


@dataclass(frozen=True, repr=False)
class Finding:
    """One thing that went wrong between the ranks. `str(finding)` is the whole report."""

    kind: str
    summary: str
    sites: list[Site]
    hint: str
    parameters: list[str] = field(default_factory=list)
    details: str = ""
    # What the ranks without a site were doing, and the (rank, index) of each call to mark in a figure.
    _others: dict[int, str] = field(default_factory=dict)
    _marked: frozenset[tuple[int, int]] = frozenset()

    def _rows(self) -> list[tuple[str, str, str, str]]:
        """A row per rank; ranks that did the same thing at the same line share one."""
        alike: dict[tuple[str, str, str], list[int]] = {}
        entries = [(site.rank, (site.doing, site.location, site.source)) for site in self.sites]
        entries += [(rank, (doing, "", "")) for rank, doing in self._others.items()]
        for rank, row in sorted(entries, key=lambda entry: entry[0]):
            alike.setdefault(row, []).append(rank)
        return [(name_ranks(ranks), *row) for row, ranks in alike.items()]

    def __str__(self) -> str:
        rows = self._rows()
        widths = [max((len(row[column]) for row in rows if row[2] or not column), default=0) for column in range(4)]
        table = ["  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(part for part in (self.summary, *table, self.details, self.hint) if part)

    def __repr__(self) -> str:
        return f"<Finding {self.kind}: {self.summary}>"

    def _repr_html_(self) -> str:
        from labkit.show.html import report

        return report(self.kind, self.summary, self._rows(), self.details, self.hint, severe=self.kind in RAISED)


def listed(words: Iterable[object], most: int = 8) -> str:
    """`a, b and c`, cut short when there are many."""
    items = [str(word) for word in words]
    if len(items) > most:
        items[most - 1 :] = [f"{len(items) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(set(ranks))
    if len(ordered) > 3 and ordered[-1] - ordered[0] == len(ordered) - 1:
        return f"ranks {ordered[0]} to {ordered[-1]}"
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {listed(ordered, most=16)}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
