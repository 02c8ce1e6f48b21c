"""What a check is. Each has a file of its own: what it notes in a process, how it compares the ranks, and its words."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from labkit.common.frames import Place, users_place
from labkit.common.words import PARENT, name_ranks
from labkit.debug.checks.ledger import Ledger, Step
from labkit.watch.agreement import Terms
from labkit.watch.findings import Explanation, Finding, Site, site_at
from labkit.watch.operators import Payload
from labkit.watch.record import Call, Record
from labkit.watch.recorder import Recorder


@dataclass
class Evidence:
    notes: dict[int, Any]  # this check's, by rank; a rank with none is left out
    record: Record
    ask: Callable[[int, Any], Any]  # puts a question to a rank's `answer`; None comes back once the rank has gone

    @property
    def noun(self) -> str:
        """What the processes are called: they are workers if a script has started them."""
        return "worker" if PARENT in self.record.lifetimes else "rank"

    def who(self, ranks: Iterable[int]) -> str:
        return name_ranks(ranks).replace("rank", self.noun)


class Check:
    """Override what you need. If a method raises, this check alone is switched off, and the result names it.

    To hear of a function of torch, mark a method with `before` or `after` from listeners.py.
    """

    kind: ClassVar[str]  # of its findings, and its name for `ignore`
    warns = True  # false if it only states facts, or explains errors
    listens_from = "on_begin"  # or "on_shared", so that it costs nothing until a model is in shared memory

    def __init__(self, recorder: Recorder, ledger: Ledger) -> None:
        self.recorder = recorder
        self.ledger = ledger

    def on_begin(self) -> None:
        """Before each function, cell or script. A live rank runs many, and reports each mistake with its own."""

    def on_end(self, returned: bool) -> None:
        """After it has returned or raised, and before its value is packed."""

    def on_call(self, call: Call, payload: Payload, terms: list[Terms]) -> None:
        """Before the first 16 of each line's calls of one size, and then before 5 in every 256.

        Terms that are added to the list must agree between the ranks, or it is a mismatch.
        """

    def on_async(self, call: Call, payload: Payload) -> None:
        """One of those calls has begun, and its handle is the user's to wait for."""

    def on_wait(self, call: Call) -> None:
        """The rank is about to wait for a call."""

    def on_unwaited(self, call: Call) -> None:
        """Nobody is going to wait for this call."""

    def on_backward(self, losses: tuple) -> None:
        """After every backward pass."""

    def before_examined_step(self, optimizer: Any, step: Step) -> None:
        """Before an optimizer's first few steps, and then before one in 32."""

    def after_examined_step(self, step: Step) -> None:
        """After those, and after every step by hand."""

    def on_step(self, step: Step) -> None:
        """After every step, of an optimizer or by hand."""

    def explain(self, error: BaseException) -> Explanation | None:
        """Better words for an error that has ended the rank's work."""

    def notes(self) -> Any:
        """What this rank has seen, in JSON's types and of a bounded size. It may be asked from another thread."""

    def answer(self, question: Any) -> Any:
        """What is too large for the notes, if `findings` asks for it."""

    @staticmethod
    def findings(evidence: Evidence) -> Iterator[Finding | str]:
        """Compare the ranks' notes, outside the ranks. A string is a fact, which a correct program might show too."""
        yield from ()


def note_of(what: Call | str, place: Place | None = None, **more: Any) -> dict[str, Any]:
    """A note of a call, or of what the rank is doing at a line of the user's: by default, the present one."""
    return {"place": what.place if isinstance(what, Call) else place or users_place(), "doing": str(what), **more}


def by_line(notes: dict[int, list[dict]]) -> Iterator[tuple[dict, list[Site]]]:
    """For each line where a rank made a note: the first such note, and a site for each of those ranks."""
    lines: dict[tuple, dict[int, dict]] = {}
    for rank, own in notes.items():
        for note in own:
            lines.setdefault((*note["place"][:2], note.get("mistake")), {}).setdefault(rank, note)
    for by_rank in lines.values():
        sites = [site_at(rank, note["place"], note["doing"]) for rank, note in by_rank.items()]
        yield next(iter(by_rank.values())), sites


def location(place: Place) -> str:
    return site_at(0, place, "").location
