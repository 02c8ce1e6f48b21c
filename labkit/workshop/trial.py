"""One run of an answer on real ranks, and what can be asked about it afterwards.

    inputs --+--> the ranks: driver(answer, *arguments) --> values, calls --> the judge --> compare --> the budget
             +--> a copy for each oracle: the right one, and the known mistakes -------------^

The first Mistake ends the check. The answer never runs in the notebook's own process, so it cannot hang the kernel.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch.distributed as dist

from labkit.common.frames import is_users
from labkit.common.words import counted
from labkit.watch.findings import FAILURES, Finding
from labkit.watch.registry import debugger
from labkit.watch.spans import span
from labkit.workshop.values import copied, difference, same
from labkit.world.api import launch
from labkit.world.options import check_options

Hint = str | tuple[str, str]  # the second of a pair stays behind a click
Oracle = Callable[[list[tuple], int], Any]

TIME_LIMIT = 10.0  # seconds for one trial; a right answer needs a small fraction of one
UNKNOWN_MISTAKE = (
    "This is none of the mistakes that the check knows. Read the task again, and print what each rank holds along the "
    "way: whatever you print shows above the verdict."
)
_SPAN = "your function"
# The other checks guess at what a program means, which an exercise knows. A guess must never fail an answer.
_IGNORED = [kind for kind in debugger.warnings if kind not in ("drift", "unwaited", "strided")]
_HINTS = {
    "timeout": "Look at the lines above for a loop that never ends, or a wait for something that never comes.",
    "error": "Start with the last line of the traceback. Whatever you print in the function shows above the verdict.",
    "leaf Variable": "Autograd refuses an in-place edit of a parameter. Make it inside `with torch.no_grad():`.",
    "NeverReleased": "Release the lock on every path, and before any barrier. `with lock:` releases it for you.",
}


class NotAttempted(Exception):
    pass


@dataclass
class Mistake(Exception):
    message: str
    hint: Hint
    finding: Finding | None = None
    draw: Callable | None = None  # makes a figure


class Trial:
    """What an exercise's judge is given. `before` is a copy of `inputs` from before the ranks ran."""

    values: list[Any]  # what the driver returned, by rank
    finding: Finding | None = None

    def __init__(self, title: str, inputs: Sequence[tuple], oracle: Any, hints: Mapping[Any, Any]) -> None:
        self.ranks = len(inputs)
        self.inputs = inputs
        self.before = copied(inputs)
        self._title = title
        self._oracle = oracle
        self._hints = hints

    @functools.cached_property
    def calls(self) -> Any:
        """The answer's rows of `Result.calls`. After a finding, it has the driver's too."""
        calls = self._result.calls
        if self.finding:
            return calls
        pairs = calls.reset_index().merge(self._answers_spans(), on="rank", suffixes=("", "_span"))
        return calls.loc[pairs.loc[pairs["start"].between(pairs["start_span"], pairs["end_span"]), "index"]]

    def compare(self, values: Sequence[Any] | None = None) -> None:
        """Fail unless each rank's value is the oracle's. A known mistake's hint needs the same values on every rank."""
        values = self.values if values is None else values
        for rank, got in enumerate(values):
            expected = self._oracle(copied(self.before), rank)
            if not same(got, expected):
                self.fail(f"rank {rank} {self._verb} {difference(got, expected)}", self._known_mistake(values))

    def matches(self, oracle: Oracle, values: Sequence[Any]) -> bool:
        return all(same(got, oracle(copied(self.before), rank)) for rank, got in enumerate(values))

    def fail(self, what: str, hint: Hint | None = None, timeline: bool = False) -> NoReturn:
        hint = hint or self._hint("wrong") or UNKNOWN_MISTAKE
        raise Mistake(f"{self._title}: {what}", hint, draw=self._draw_answer if timeline else None)

    def run(self, answer: Callable, driver: Callable) -> None:
        self._verb = "returned" if driver is operator.call else "ended with"
        options = check_options(self.ranks, ignore=_IGNORED)
        self._result, _ = launch(_drive, (answer, driver, self.inputs), options, TIME_LIMIT)
        self.values = self._result.values
        if self._result.findings:
            self.finding = self._result.findings[0]
            self._fail_with(self.finding)

    def limit(self, unit: str, budget: int) -> str:
        """Fail if a rank used more "calls" or "bytes" than this. Otherwise, say how many it used."""
        calls = self.calls
        costs = calls["bytes"] * (calls["op"] != "recv") if unit == "bytes" else calls["op"].notna()
        spent = max(costs.groupby(calls["rank"]).sum(), default=0)
        account = f"{counted(spent, unit[:-1])}, and the budget is {budget:,}."
        if spent > budget:
            hint = self._hint(unit) or f"The figure shows the calls. Find a way that needs fewer {unit}."
            self.fail(f"the result is right, but a rank used {account}", hint, timeline=True)
        return f" In the last, the busiest rank used {account}"

    def _known_mistake(self, values: Sequence[Any]) -> Hint | None:
        """If mistakes with different hints give these same values, to pick one would be a guess."""
        hints = [self._hint(key) for key in self._hints if callable(key) and self.matches(key, values)]
        return hints[0] if hints and hints.count(hints[0]) == len(hints) else None

    def _hint(self, key: Any) -> Hint | None:
        hint = self._hints.get(key)
        return (hint(self) if callable(hint) else hint) or _HINTS.get(key)

    def _answers_spans(self) -> Any:
        return self._result.spans.query(f"name == '{_SPAN}'")

    def _draw_answer(self) -> Any:
        spans = self._answers_spans()
        return self._result.timeline(spans["start"].min(), spans["end"].max())

    def _fail_with(self, finding: Finding) -> NoReturn:
        if _is_stub(finding):
            raise NotAttempted("The function still raises NotImplementedError.")
        reserved = (*FAILURES, *debugger.warnings, "wrong", "calls", "bytes")
        words = [key for key in (*self._hints, *_HINTS) if isinstance(key, str) and key not in reserved]
        keys = [key for key in words if key in finding.summary + finding.details] + [finding.kind]
        hint = next(filter(None, map(self._hint, keys)), finding.hint)
        # With no earlier call to show, the figure would only repeat the finding.
        figure_helps = finding.kind in ("mismatch", "deadlock") and self.calls["rank"].duplicated().any()
        draw = functools.partial(self._result.timeline, title="Each rank's last calls")
        raise Mistake(f"{self._title}:", hint, _for_the_learner(finding), draw if figure_helps else None)


def _drive(answer: Callable, driver: Callable, inputs: Sequence[tuple]) -> Any:
    def marked_answer(*args: Any) -> Any:
        with span(_SPAN):
            return answer(*args)

    return driver(marked_answer, *inputs[dist.get_rank()])


def _for_the_learner(finding: Finding) -> Finding:
    """Without its general hint, and without lines that belong to a driver, which the learner never sees."""
    own = [site for site in finding.sites if is_users(site.filename)]
    others = {site.rank: site.doing for site in finding.sites if site not in own}
    return dataclasses.replace(finding, hint="", sites=own, _others=others | finding._others)


def _is_stub(finding: Finding) -> bool:
    """torch raises NotImplementedError too, but always with a message, and not from the learner's own `raise`."""
    is_own = any(site.source.startswith("raise NotImplementedError") for site in finding.sites)
    return finding.kind == "error" and (is_own or finding.summary.endswith("raised NotImplementedError"))
