"""What a check is. Each has a file of its own: what it notes in a rank, how it compares the ranks, and its words."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch

from labkit.common.frames import users_place
from labkit.debug.checks.listeners import LISTENERS
from labkit.watch.agreement import Terms
from labkit.watch.findings import Explanation, Finding, Site, site_at
from labkit.watch.operators import Payload
from labkit.watch.record import Call, Record
from labkit.watch.torch_internals import Target

if TYPE_CHECKING:
    from labkit.debug.checks.models import Models
    from labkit.watch.recorder import Recorder

Method = TypeVar("Method", bound=Callable)
ENOUGH = object()


@dataclass
class Evidence:
    notes: dict[int, Any]  # this check's, by rank; a rank with none is left out
    record: Record
    ask: Callable[[int, Any], Any]  # puts a question to a rank's `answer`; None comes back once the rank has gone


class Check:
    """Override what you need. If a method raises in a rank, the check is switched off and the user's code goes on.

    A mistake in a loop shows early, so a check hears of a sample: the first 16 of each line's calls of one size and of
    each optimizer's steps, and then 5 in every 256. While `insists` is true, it hears of them all.
    """

    kind: ClassVar[str]  # of its findings, and its name for `ignore`
    insists = False

    def __init__(self, recorder: "Recorder", models: "Models") -> None:
        self.recorder, self.models = recorder, models

    def start(self) -> None:
        """Once, when the process starts to be watched."""

    def on_begin(self) -> None:
        """Before each function, cell or script. A live rank runs many, and reports each mistake with its own."""

    def on_end(self, returned: bool) -> None:
        """After it has returned or raised, and before its value is packed."""

    def on_call(self, call: Call, payload: Payload, terms: list[Terms]) -> None:
        """Before a call. Terms that are added to the list must agree between the ranks, or it is a mismatch."""

    def on_async(self, call: Call, payload: Payload) -> None:
        """A call has begun whose handle is the user's to wait for."""

    def on_wait(self, call: Call) -> None:
        """The rank is about to wait for a call."""

    def on_unwaited(self, call: Call) -> None:
        """Nobody will."""

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Before a step of any optimizer."""

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """After it."""

    def explain(self, error: BaseException) -> Explanation | None:
        """Better words for an error that has ended the rank's work."""

    def notes(self) -> Any:
        """What this rank has seen, in JSON's types and of a bounded size. It may be asked from another thread."""

    def answer(self, question: Any) -> Any:
        """What is too large for the notes, if `findings` asks for it."""

    @staticmethod
    def findings(evidence: Evidence) -> Iterator[Finding]:
        """Compare the ranks' notes. This runs outside the ranks, after a failure too."""
        yield from ()


def before(owner: Any, name: str) -> Callable[[Method], Method]:
    """Have a check's method called, with the same arguments, before each call of a function of torch.

    If it returns ENOUGH, it is not called again until there is a new model or piece of work.
    """
    return _listening((owner, name), 0)


def after(owner: Any, name: str) -> Callable[[Method], Method]:
    """Likewise after it, with the result ahead of the arguments."""
    return _listening((owner, name), 1)


def _listening(target: Target, moment: int) -> Callable[[Method], Method]:
    def mark(method: Method) -> Method:
        vars(method).setdefault("listens_in", []).append(LISTENERS.setdefault(target, ([], []))[moment])
        return method

    return mark


def sighting(what: Call | str, **more: Any) -> dict[str, Any]:
    """A note of a call, or of what the rank is doing at the user's present line."""
    return {"place": what.place if isinstance(what, Call) else users_place(), "doing": str(what), **more}


def by_line(sightings: dict[int, list[dict]]) -> Iterator[tuple[dict, list[Site]]]:
    """For each line where a rank saw something: the first such note, and a site for each of those ranks."""
    lines: dict[tuple, dict[int, dict]] = {}
    for rank, notes in sorted(sightings.items()):
        for note in notes:
            lines.setdefault(tuple(note["place"][:2]), {}).setdefault(rank, note)
    for notes_by_rank in lines.values():
        sites = [site_at(rank, note["place"], note["doing"]) for rank, note in notes_by_rank.items()]
        yield next(iter(notes_by_rank.values())), sites
