"""One answer on real ranks, trial by trial. The first mistake ends the attempt.

The answer never runs in the notebook's own process, so nothing that it does can hang the kernel.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch.distributed as dist

from labkit.common.frames import is_users
from labkit.common.words import counted, listed
from labkit.watch.findings import FAILURES, Finding
from labkit.watch.recorder import span
from labkit.watch.registry import debugger
from labkit.world.api import launch
from labkit.world.options import check_options
from labkit.world.result import Result

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

Hint = str | tuple[str, str]  # the second of a pair stays behind a click

TIME_LIMIT = 10.0  # seconds for one trial; a right answer needs a small fraction of one
_SPAN = "your function"
# The other detectors guess at what a program means, which an exercise knows. A guess must never fail an answer.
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
    draw: "Callable[[], Figure] | None" = None


class Attempt:
    _result: Result  # of the latest trial

    def __init__(self, fn: Callable[..., Any], hints: Mapping[str, Hint]) -> None:
        self._fn, self._hints = fn, hints
        self._sizes: list[int] = []
        self._trial = self._spent = ""

    def summary(self) -> str:
        sizes = listed(sorted(set(self._sizes)))
        return f"Right in {counted(len(self._sizes), 'trial')}, on {sizes} ranks. {self._spent}".strip()

    def run(self, driver: Callable[..., Any], inputs: Sequence[tuple], trial: str = "") -> list[Any]:
        """Call `driver(answer, *inputs[rank])` on a rank for each of the inputs, and return the values by rank."""
        self._sizes.append(len(inputs))
        self._trial = ", ".join(filter(None, [f"On {counted(len(inputs), 'rank')}", trial]))
        options = check_options(len(inputs), ignore=_IGNORED)
        self._result, _ = launch(_drive, (self._fn, driver, inputs), options, TIME_LIMIT)
        if self._result.findings:
            self._fail_with(self._result.findings[0])
        return self._result.values

    def fail(self, what: str, hint: Hint, timeline: bool = False) -> NoReturn:
        draw = functools.partial(_draw_answer, self._result) if timeline else None
        raise Mistake(f"{self._trial}: {what}", hint, draw=draw)

    def calls(self) -> "pd.DataFrame":
        """The calls that the answer made in the latest trial, without the driver's."""
        calls, spans = self._result.calls, self._result.spans
        pairs = calls.reset_index().merge(spans[spans["name"] == _SPAN], on="rank", suffixes=("", "_span"))
        return calls.loc[pairs.loc[pairs["start"].between(pairs["start_span"], pairs["end_span"]), "index"]]

    def limit_calls(self, budget: int, hint: Hint) -> None:
        self._limit(max(self.calls().groupby("rank").size(), default=0), budget, "call", hint)

    def limit_bytes(self, budget: int, hint: Hint, leave_out: tuple[str, ...] = ("recv",)) -> None:
        calls = self.calls()
        spent = calls[~calls["op"].isin(leave_out)].groupby("rank")["bytes"].sum()
        self._limit(max(spent, default=0), budget, "byte", hint)

    def _limit(self, spent: int, budget: int, unit: str, hint: Hint) -> None:
        account = f"{counted(spent, unit)}, and the budget is {budget:,}."
        if spent > budget:
            self.fail(f"the result is right, but a rank used {account}", hint, timeline=True)
        if budget:
            self._spent = f"In the last, the busiest rank used {account}"

    def _fail_with(self, finding: Finding) -> NoReturn:
        if _is_stub(finding):
            raise NotAttempted("The function still raises NotImplementedError.")
        hints, report = [*self._hints.items(), *_HINTS.items()], finding.summary + finding.details
        reserved = (*FAILURES, *debugger.warnings, "wrong", "calls", "bytes")
        by_words = (hint for key, hint in hints if key not in reserved and key in report)
        by_kind = (hint for key, hint in hints if key == finding.kind)
        hint = next(by_words, None) or next(by_kind, finding.hint)
        draw = functools.partial(self._result.timeline, title="Each rank's last calls")
        # With no earlier call to show, the figure would only repeat the finding.
        helps = finding.kind in ("mismatch", "deadlock") and self._result.calls["rank"].duplicated().any()
        raise Mistake(f"{self._trial}:", hint, _for_the_learner(finding), draw if helps else None)


def call(answer: Callable[..., Any], *args: Any) -> Any:
    """The driver of an exercise that only needs what the answer returns."""
    return answer(*args)


def _drive(fn: Callable[..., Any], driver: Callable[..., Any], inputs: Sequence[tuple]) -> Any:
    def answer(*args: Any) -> Any:
        with span(_SPAN):
            return fn(*args)

    return driver(answer, *inputs[dist.get_rank()])


def _draw_answer(result: Result) -> "Figure":
    spans = result.spans[result.spans["name"] == _SPAN]
    return result.timeline(spans["start"].min(), spans["end"].max())


def _for_the_learner(finding: Finding) -> Finding:
    """Without its general hint, and without lines that belong to a driver, which the learner never sees."""
    own = [site for site in finding.sites if is_users(site.filename)]
    others = {site.rank: site.doing for site in finding.sites if site not in own}
    return dataclasses.replace(finding, hint="", sites=own, _others=others | finding._others)


def _is_stub(finding: Finding) -> bool:
    """torch raises NotImplementedError too, but always with a message, and not from the learner's own `raise`."""
    if finding.kind != "error" or "raised NotImplementedError" not in finding.summary:
        return False
    is_bare = finding.summary.endswith("raised NotImplementedError")
    return is_bare or any(site.source.startswith("raise NotImplementedError") for site in finding.sites)
