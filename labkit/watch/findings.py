"""What labkit reports: a Finding, and the Sites that it points to."""

import dataclasses
import linecache
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import msgspec

from labkit.common.frames import Place
from labkit.common.tensors import map_leaves
from labkit.common.words import name_ranks
from labkit.watch.stacks import Frame, Stack, describe_callers, describe_values, locate

FAILURES = ("mismatch", "deadlock", "ddp", "error", "crash", "timeout")  # these end a run; other kinds are warnings


@dataclass(frozen=True)
class Site:
    """What one rank did, at which line of the user's code, and how it came there."""

    rank: int
    filename: str
    lineno: int
    doing: str
    location: str
    source: str
    stack: Stack = field(default_factory=list, hash=False, repr=False)


def site_at(rank: int, place: Sequence[Any], doing: str) -> Site:
    """`place` is a Place, or the list that JSON makes of one."""
    whole = Place(*place)
    stack = []
    for filename, lineno, function, line in (*whole.callers, whole[:4]):
        source = (line or linecache.getline(filename, lineno)).strip()
        stack.append(Frame(filename, lineno, function, source, location=locate(filename, lineno)))
    return Site(rank, whole.filename, whole.lineno, doing, stack[-1].location, stack[-1].source, stack)


@dataclass(frozen=True, repr=False)
class Finding:
    """One thing that went wrong between the ranks. `str(finding)` is the whole report."""

    kind: str
    summary: str
    sites: list[Site]
    hint: str
    parameters: list[str] = field(default_factory=list)
    details: str = ""
    _others: dict[int, str] = field(default_factory=dict)  # what the ranks without a site were doing
    _marked: frozenset[tuple[int, int]] = frozenset()  # the rank and index of each call to mark in a figure
    _other_stacks: dict[int, Stack] = field(default_factory=dict)  # of the ranks without a site

    def with_values(self, stacks: dict[int, Stack]) -> Self:
        """Add the values in the ranks' stacks. A site gets them only if its rank was still at that very place."""
        located = {
            rank: [dataclasses.replace(frame, location=locate(frame.filename, frame.lineno)) for frame in stack]
            for rank, stack in stacks.items()
            if stack and (rank in self._others or any(site.rank == rank for site in self.sites))
        }
        sites = []
        for site in self.sites:
            stack = located.get(site.rank, [])
            is_there = [frame.location for frame in stack] == [frame.location for frame in site.stack]
            sites.append(dataclasses.replace(site, stack=stack) if is_there else site)
        others = {rank: stack for rank, stack in located.items() if rank in self._others}
        return dataclasses.replace(self, sites=sites, _other_stacks=others)

    def to_json_data(self, public: bool = False) -> dict[str, Any]:
        """In JSON's types. The `public` form is for other programs: it has the report's text, and no private field."""
        data = msgspec.to_builtins(self, str_keys=True)
        if public:
            data = {name: value for name, value in data.items() if not name.startswith("_")} | {"text": str(self)}
        return map_leaves(lambda leaf: str(leaf) if leaf != leaf or leaf in (math.inf, -math.inf) else leaf, data)

    @classmethod
    def from_json_data(cls, data: dict[str, Any]) -> Self:
        others = dict(data.get("_others", {}))  # the first format of a saved file has them as pairs
        return msgspec.convert(data | {"_others": others}, cls, strict=False)  # which reads "inf" and "nan" too

    def _rows(self) -> list[tuple[str, str, str, str]]:
        """A row per rank; ranks that did the same thing at the same line share one."""
        alike: dict[tuple[str, str, str], list[int]] = {}
        entries = [(site.rank, (site.doing, site.location, site.source)) for site in self.sites]
        for rank, doing in self._others.items():
            last = self._other_stacks.get(rank, [Frame("", 0, "", "")])[-1]
            entries.append((rank, (doing, last.location, last.source)))
        for rank, row in sorted(entries, key=lambda entry: entry[0]):
            alike.setdefault(row, []).append(rank)
        return [(name_ranks(ranks), _agreeing(doing, ranks), *where) for (doing, *where), ranks in alike.items()]  # type: ignore[misc]

    def _evidence(self) -> str:
        """The ranks' stacks, the values that differ between them, and the details."""
        stacks = self._other_stacks | {site.rank: site.stack for site in reversed(self.sites)}
        has_traceback = self.kind == "error" and self.details
        callers = [] if has_traceback else describe_callers(stacks, should_meet=self.kind in FAILURES)
        return "\n".join(filter(None, [*callers, *describe_values(stacks), self.details]))

    def __str__(self) -> str:
        rows = self._rows()
        widths = [max((len(row[column]) for row in rows if row[2] or not column), default=0) for column in range(4)]
        table = ["  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(part for part in (self.summary, *table, self._evidence(), self.hint) if part)

    def __repr__(self) -> str:
        return f"<Finding {self.kind}: {self.summary}>"

    def _repr_html_(self) -> str:
        from labkit.show.html import report

        severe = self.kind in FAILURES
        return report(self.kind, self.summary, self._rows(), self._evidence(), self.hint, severe=severe)


class Explanation(NamedTuple):
    summary: str
    hint: str
    parameters: list[str]
    backward: Place | None = None  # the pass that is at fault, where the error comes only later


def _agreeing(doing: str, ranks: list[int]) -> str:
    """What one rank does, said of several."""
    verb, space, rest = doing.partition(" ")
    plurals = {"is": "are", "was": "were", "has": "have", "does": "do", "waits": "wait"}
    return plurals.get(verb, verb) + space + rest if len(set(ranks)) > 1 else doing
