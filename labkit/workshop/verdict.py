"""What `labkit.check` found, as text, HTML and JSON."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from labkit.watch.findings import Finding

VERSION = 1
COLOURS = {"passed": "#009E73", "failed": "#D55E00", "not attempted": "#888888"}


@dataclass(frozen=True, repr=False)
class Verdict:
    """It is true only if the answer passed, and `str(verdict)` is the report."""

    name: str
    status: Literal["passed", "not attempted", "failed"]
    message: str
    hint: str = ""
    finding: Finding | None = None
    stronger_hint: str = ""
    _draw_timeline: Callable | None = field(default=None, compare=False)

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    def to_json(self) -> str:
        """A learner hands this in, so it leaves out the stacks, which hold the values of variables."""
        data = _fields(self, "name status message hint stronger_hint finding")
        if self.finding:
            sites = [_fields(site, "rank filename lineno doing location source") for site in self.finding.sites]
            data["finding"] = _fields(self.finding, "kind summary details") | {"sites": sites}
        return json.dumps({"version": VERSION} | data)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        parts = [
            f"{self.name}: {self.status}. {self.message}",
            self.finding,
            self.hint and f"Hint: {self.hint}",
            self.stronger_hint and "Still stuck? Print this verdict's stronger_hint.",
        ]
        return "\n".join(str(part) for part in parts if part)

    def _repr_html_(self) -> str:
        from labkit.show import html, style

        parts = [self.message]
        if self.finding:
            parts.append(html.Html(self.finding._repr_html_()))
        if self._draw_timeline:
            parts.append(html.image(style.png(self._draw_timeline()), "The calls that each rank made"))
        if self.hint:
            parts.append(html.block(html.tag("b", "Hint: "), self.hint))
        if self.stronger_hint:
            parts.append(html.details("A stronger hint", self.stronger_hint))
        return html.card(COLOURS[self.status], self.status, self.name, *parts)


def _fields(value: object, names: str) -> dict:
    return {name: getattr(value, name) for name in names.split()}
