"""Read the processes' reports step by step, and come to a verdict."""

import itertools
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from labkit.common.words import counted
from labkit.debug.verify import steady
from labkit.debug.verify.evidence import UPDATE, Difference
from labkit.debug.verify.exchange import CLOSED, Plan, Step
from labkit.debug.verify.oracle import Oracle
from labkit.debug.verify.replicas import Averaging, Replicas
from labkit.watch.findings import Finding


class TakesBatchesInTurn(Exception):
    """One process takes more batches for a step than a rank does: its accumulation is divided by the world size."""


class Judge:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.steps = 0  # that every rank has taken
        self.oracle = Oracle()
        self.replicas = Replicas()
        self.averaging = Averaging()
        self.seen: set = set()
        self.are_out_of_step = False
        self.one_goes_on = False  # whether one process took a step after the ranks' last
        self._ranks: dict[int, list[Step]] = {}  # where each rank stepped, and what it wrote

    def follow(self, references: dict[int, Future], on_step: Callable[["Judge"], None]) -> None:
        """Runs beside the launches, until the ranks take no more steps together. `references` are by side."""
        exchange = self.plan.exchange
        for number in itertools.count(1):
            ranks = exchange.steps_of_ranks(number)
            if not ranks:
                self.are_out_of_step = any(exchange.folder.glob(f"{number}-rank-*"))
                return
            names = {f"{number}-reference{side}": launch for side, launch in references.items()}
            exchange.wait(lambda: all(launch.done() or exchange.has(name) for name, launch in names.items()))  # noqa: B023
            self._add(number, ranks, list(filter(None, map(exchange.get, names))))
            for path in exchange.folder.glob(f"{number}-*"):
                path.unlink()
            on_step(self)
            if number == self.plan.steps:
                exchange.put(CLOSED)
                return

    @np.errstate(all="ignore")  # gradients may be infinite
    def _add(self, number: int, ranks: list[Step], references: list[Step]) -> None:
        one = references[0] if references else None
        if one and number == 1 and "more batches" in one.seen and not self.plan.in_turn:
            raise TakesBatchesInTurn
        self.steps = number
        self.seen |= ranks[0].seen
        self._ranks[number] = [Step(place=step.place, writes=step.writes) for step in ranks]
        self.replicas.add(number, ranks, one)
        self.averaging.add(ranks, one)
        if len(references) == 2:
            self.oracle.add(number, ranks, references)

    @property
    def is_compared(self) -> bool:
        """Whether every step was held against one process's."""
        return len(self.oracle.gradients) == self.steps

    def difference(self) -> Difference | None:
        """The first."""
        found = list(filter(None, [self.replicas.difference, *self.oracle.differences()]))
        if not found and not (self.is_compared and self.oracle.saw_rows):
            found = list(filter(None, [self.averaging.difference()]))
        if not found and self.one_goes_on and not self.oracle.is_fed:
            hint = "The number of steps depends on the world size, and the batches do not."
            return Difference(self.steps, UPDATE, "the ranks stop, and one process goes on", [], hint)
        return min(found, key=lambda own: (own.step, own.order), default=None)

    def finding(self, difference: Difference) -> Finding:
        return difference.finding(self._ranks[difference.step])

    def shortfall(self, how_one_ended: str) -> str:
        """Why the run does not earn "equal", given that no difference was found. Empty if it does."""
        if self.are_out_of_step:
            return f"some ranks took optimizer step {self.steps + 1}, and others did not take it with them"
        if not self.steps:
            return "no torch.optim optimizer took a step in a group of several ranks"
        if not self.is_compared:
            return self.oracle.doubt or how_one_ended
        if not self.oracle.shortfall() and not self.averaging.is_shared_work:
            return "every rank computed the same gradient, so nothing shows that they combine their work rightly"
        return self.oracle.shortfall()

    def notes(self) -> list[str]:
        """What was checked, what was turned off, and what was let pass."""
        notes = []
        if not self.is_compared and not self.replicas.difference:
            notes += self.averaging.notes()
        if self.oracle.gradients and not self.is_compared and not self.oracle.differences():
            notes.append(
                f"No difference from one process showed in the first {counted(len(self.oracle.gradients), 'step')}."
            )
        if self.one_goes_on and self.oracle.is_fed:
            notes.append("One process would go on for more steps.")
        if "untrained model" in self.seen:
            notes.append("not checked: a model that only runs without gradients, such as a moving average.")
        return [*notes, *self.oracle.notes.values(), *(note for key, note in steady.NOTES.items() if key in self.seen)]
