"""What labkit reports: a Finding, and the Sites that it points to."""

import dataclasses
import linecache
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from labkit.common.frames import Place, label
from labkit.common.words import name_ranks

FAILURES = ("mismatch", "deadlock", "ddp", "error", "crash", "timeout")  # these end a run; other kinds are warnings


@dataclass(frozen=True)
class Site:
    """What one rank did, and at which line of the user's code."""

    rank: int
    filename: str
    lineno: int
    doing: str
    location: str
    source: str


def site_at(rank: int, place: Sequence[Any], doing: str) -> Site:
    """`place` is a Place, or the list that JSON makes of one."""
    filename, lineno, _, line = Place(*place)
    source = (line or linecache.getline(filename, lineno)).strip()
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

    def _to_data(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"_others": list(self._others.items()), "_marked": sorted(self._marked)}

    @classmethod
    def _from_data(cls, data: dict[str, Any]) -> Self:
        sites, marked = [Site(**site) for site in data["sites"]], frozenset(map(tuple, data["_marked"]))
        return dataclasses.replace(cls(**data), sites=sites, _others=dict(data["_others"]), _marked=marked)

    def _rows(self) -> list[tuple[str, str, str, str]]:
        """A row per rank; ranks that did the same thing at the same line share one."""
        alike: dict[tuple[str, str, str], list[int]] = {}
        entries = [(site.rank, (site.doing, site.location, site.source)) for site in self.sites]
        entries += [(rank, (doing, "", "")) for rank, doing in self._others.items()]
        for rank, row in sorted(entries, key=lambda entry: entry[0]):
            alike.setdefault(row, []).append(rank)
        return [(name_ranks(ranks), _agreeing(doing, ranks), *where) for (doing, *where), ranks in alike.items()]  # type: ignore[misc]

    def __str__(self) -> str:
        rows = self._rows()
        widths = [max((len(row[column]) for row in rows if row[2] or not column), default=0) for column in range(4)]
        table = ["  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(part for part in (self.summary, *table, self.details, self.hint) if part)

    def __repr__(self) -> str:
        return f"<Finding {self.kind}: {self.summary}>"

    def _repr_html_(self) -> str:
        from labkit.show.html import report

        return report(self.kind, self.summary, self._rows(), self.details, self.hint, severe=self.kind in FAILURES)


class Explanation(NamedTuple):
    summary: str
    hint: str
    parameters: list[str]


def _agreeing(doing: str, ranks: list[int]) -> str:
    """What one rank does, said of several."""
    verb, space, rest = doing.partition(" ")
    plurals = {"is": "are", "was": "were", "has": "have", "does": "do", "waits": "wait"}
    return plurals.get(verb, verb) + space + rest if len(set(ranks)) > 1 else doing
