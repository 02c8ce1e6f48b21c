"""What a run gives back, and how its findings reach the user."""

import contextlib
import contextvars
import functools
import itertools
import math
import os
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from labkit.common.notices import in_notebook, warn
from labkit.common.words import counted, listed
from labkit.network.replay import Network
from labkit.watch.findings import FAILURES, Finding
from labkit.watch.record import CALL_COLUMNS, Record
from labkit.watch.registry import debugger
from labkit.world import archive

if TYPE_CHECKING:
    import pandas as pd
    from ipywidgets import Widget
    from matplotlib.figure import Figure

_TRAINING_COLUMNS = {"rank": int, "parameter": str, "shared": bool, "gradients": int, "steps": int}


class Result:
    """`values` is a list by rank, and `findings` lists what went wrong between the ranks."""

    _KIND = "Result"  # in a saved file

    def __init__(self, values: list[Any], findings: list[Finding], record: Record) -> None:
        self.values = values
        self.findings = findings
        self._record = record

    @property
    def _table(self) -> "pd.DataFrame":
        return self._record.table

    @functools.cached_property
    def calls(self) -> "pd.DataFrame":
        """A row per call and rank, in order of time."""
        calls = self._table.loc[self._table["kind"] == "call", CALL_COLUMNS].reset_index(drop=True)
        calls.attrs["dropped"] = self.dropped_calls
        return calls

    @functools.cached_property
    def spans(self) -> "pd.DataFrame":
        """A row for each `labkit.span`."""
        spans = self._table.loc[self._table["kind"] == "span", ["rank", "op", "start", "end"]]
        return spans.rename(columns={"op": "name"}).reset_index(drop=True)

    @functools.cached_property
    def training(self) -> "pd.DataFrame":
        """A row per process and parameter: whether it is shared, and the backward passes and steps that it had."""
        import pandas as pd

        rows = [
            (row["rank"], row["name"], bool(row["memory"]), row["gradients"], row["steps"])
            for row in self._record.training.get("rows", ())
        ]
        table = pd.DataFrame(rows, columns=list(_TRAINING_COLUMNS)).astype(_TRAINING_COLUMNS)
        return table.sort_values("rank", kind="stable", ignore_index=True)

    @property
    def facts(self) -> list[str]:
        """What the ledger of training shows, in sentences. Unlike a finding, a fact need not be a mistake."""
        return [fact for facts in self._record.training.get("facts", {}).values() for fact in facts]

    @property
    def failed_checks(self) -> dict[str, str]:
        """The checks that raised an error of their own and were switched off, with that error."""
        return dict(self._record.training.get("failed", {}))

    @property
    def dropped_calls(self) -> int:
        """How many early calls were cut from the record to keep its memory bounded."""
        return self._record.dropped_calls

    def timeline(self, start: float | None = None, end: float | None = None, *, title: str | None = None) -> "Figure":
        """A lane per rank between two times, in seconds. After a failure, each rank's last calls side by side."""
        from labkit.show import timeline

        if not self._record.watched:
            raise ValueError("Nothing was recorded, so there is no timeline. Run again with watch=True.")
        failure = next((finding for finding in self.findings if finding.kind in FAILURES), None)
        if failure and start is None and end is None:
            return timeline.draw_last_calls(*self._last_calls(failure), failure.kind, title or failure.summary)
        if self._record.network:
            title = f"{title}\nmodelled on {self._record.network}" if title else f"Modelled on {self._record.network}"
        return timeline.draw(self._table, self._lifetimes(), start, end, title, self.dropped_calls)

    def zoom(self) -> "Widget":
        """The timeline with a slider that picks the stretch to look at."""
        from labkit.show.timeline import zoomable

        return zoomable(self.timeline, max((end for _, end in self._lifetimes().values()), default=0.0))

    def on(self, network: Network) -> "Result":
        """This result with the times that it would have had with a core for each rank, and such links between them."""
        if failure := next((finding for finding in self.findings if finding.kind in FAILURES), None):
            raise ValueError(f"This run cannot be replayed: it ended in a failure ({failure.kind}). Mend that first.")
        record = check_network(network).replay(self._record)
        record.training = self._record.training
        return Result(self.values, self.findings, record)

    def save(self, path: str | os.PathLike) -> None:
        """Write one file that `labkit.load` opens. A value that is not plain data raises before anything is written."""
        archive.write(path, self._KIND, self._to_data())

    def _to_data(self) -> dict[str, Any]:
        return {"values": self.values, "findings": self.findings, "record": self._record}

    @classmethod
    def _from_data(cls, data: dict[str, Any]) -> "Result":
        return cls(data["values"], data["findings"], data["record"])

    def _last_calls(self, failure: Finding) -> tuple[dict, dict]:
        """By rank: its calls before the failure, newest first, and its part in the failure."""
        marked = dict(failure._marked)
        earlier = {}
        for rank in self._record.logs:
            sites = (call.site() for call in self._record.calls(rank) if call.index < marked.get(rank, math.inf))
            earlier[rank] = [(site.doing, site.location, site.source) for site in itertools.islice(sites, 4)]
        ends = {rank: (doing, "", "") for rank, doing in failure._others.items()}
        return earlier, ends | {site.rank: (site.doing, site.location, site.source) for site in reversed(failure.sites)}

    def _lifetimes(self) -> dict[int, tuple[float, float]]:
        origin = self._record.origin
        return {rank: (start - origin, end - origin) for rank, (start, end) in sorted(self._record.lifetimes.items())}

    def _summary(self) -> str:
        calls = counted(self._record.calls_made, "call")
        cut = f" (the first {self.dropped_calls:,} were cut from the record)" if self.dropped_calls else ""
        findings = ", ".join(finding.kind for finding in self.findings) or "none"
        watched = f"{calls}{cut}, findings: {findings}" if self._record.watched else "not watched"
        if self.failed_checks:
            watched += f", checks that failed: {listed(self.failed_checks)}"
        modelled = f" modelled on {self._record.network}" if self._record.network else ""
        return f"{counted(len(self.values), 'rank')}{modelled}, {watched}"

    def _closing_lines(self) -> list[str]:
        """The facts, and what was not checked."""
        failed = [
            f"not checked: {kind}, because that check failed ({why})." for kind, why in self.failed_checks.items()
        ]
        return [*self.facts, *failed, *self._unchecked()]

    def _unchecked(self) -> list[str]:
        has_trained = any(row["gradients"] for row in self._record.training.get("rows", ()))
        if has_trained and len(self._record.lifetimes) > 1:
            return ["not checked: whether the gradients are those of one process. `labkit verify` does that."]
        return []

    def __repr__(self) -> str:
        heading = f"<Result of {self._summary()}; values: {reprlib.repr(self.values)}"
        return "\n  ".join([heading, *self._closing_lines()]) + ">"

    def _repr_html_(self) -> str:
        from labkit.show.html import values_by_rank

        ranks = sorted(self._record.lifetimes) if len(self._record.lifetimes) == len(self.values) else None
        values = dict(zip(ranks or range(len(self.values)), self.values))
        return values_by_rank(values, "\n".join([self._summary(), *self._closing_lines()]))


def check_network(network: Network) -> Network:
    if not isinstance(network, Network):
        raise TypeError(f"Pass a labkit.Network, such as labkit.Network(gbits=10); got {type(network).__name__}.")
    return network


class WorldError(RuntimeError):
    """The ranks failed. `finding` says how, and `result` holds what was recorded until then."""

    def __init__(self, finding: Finding, result: Result) -> None:
        super().__init__(finding, result)
        self.finding = finding
        self.result = result

    def __str__(self) -> str:
        return str(self.finding)

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of labkit's own frames, which would only bury the report."""
        return f"WorldError ({self.finding.kind}): {self}".splitlines() + getattr(self, "__notes__", [])


@dataclass
class Expectation:
    """What `labkit.expect` caught, once its block has ended."""

    _kinds: tuple[str, ...] = field(repr=False)
    finding: Finding | None = None
    result: Result | None = None


_expectation: contextvars.ContextVar[Expectation | None] = contextvars.ContextVar("expectation", default=None)


@contextlib.contextmanager
def expect(kind: str, *or_kinds: str) -> Iterator[Expectation]:
    """Show the report of a failure of this kind and go on. Fail if it does not happen."""
    kinds = (kind, *or_kinds)
    if unknown := [name for name in kinds if name not in FAILURES + debugger.warnings]:
        raise ValueError(f"Unknown kind {unknown[0]!r}. The kinds are {listed(FAILURES + debugger.warnings, most=20)}.")
    expectation = Expectation(kinds)
    token = _expectation.set(expectation)
    try:
        yield expectation
    except WorldError as error:
        if error.finding.kind not in kinds:
            raise AssertionError(f"Expected {' or '.join(kinds)}, but got {error.finding.kind}:\n{error}") from None
        expectation.finding, expectation.result = error.finding, error.result
        show(error.finding)
    finally:
        _expectation.reset(token)
    if expectation.finding is None:
        raise AssertionError(f"Expected {' or '.join(kinds)}, but the block ran without it.")


def show(finding: Finding) -> None:
    if in_notebook():
        from IPython.display import display

        display({"text/plain": str(finding), "text/html": finding._repr_html_()}, raw=True)
    else:
        print(finding)


def conclude(result: Result, failure: Finding | None) -> Result:
    """Raise the failure, or else show the result's findings as warnings."""
    if failure:
        raise WorldError(failure, result)
    expectation = _expectation.get()
    for finding in result.findings:
        expected = expectation is not None and finding.kind in expectation._kinds
        if expectation and expected and expectation.finding is None:
            expectation.finding, expectation.result = finding, result
        if expected or in_notebook():
            show(finding)
        else:
            warn(str(finding))
    return result
