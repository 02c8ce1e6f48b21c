"""What `verify` gives back."""

from typing import TYPE_CHECKING, Any, NamedTuple

from labkit.watch.findings import Finding
from labkit.watch.record import Record
from labkit.world.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Outcome(NamedTuple):
    verdict: str
    words: str  # the verdict with its step, distance or reason
    notes: list[str]
    first: int | None  # the step at which the ranks differ
    # At each step that was compared, as a share of one process's.
    gradients: list[float]
    updates: list[float]
    tolerances: list[float]


class Verification(Result):
    """The Result of the run on several ranks, with a verdict. It is true only if that is "equal"."""

    _KIND = "Verification"

    def __init__(self, values: list[Any], findings: list[Finding], record: Record, outcome: Outcome) -> None:
        super().__init__(values, findings, record)
        self._outcome = outcome

    @property
    def verdict(self) -> str:
        """One of "equal", "differs" and "unknown"."""
        return self._outcome.verdict

    def __bool__(self) -> bool:
        return self.verdict == "equal"

    def plot(self) -> "Figure":
        """The distance from one process at each optimizer step."""
        from labkit.show import distances

        outcome = self._outcome
        if not outcome.gradients:
            raise ValueError(f"No step could be compared, so there is nothing to draw. The verdict: {outcome.words}.")
        return distances.draw(outcome.gradients, outcome.updates, outcome.tolerances, outcome.first, outcome.verdict)

    def _unchecked(self) -> list[str]:
        return [*self._outcome.notes, f"{self._outcome.words}."]

    def __repr__(self) -> str:
        """pytest shows the beginning and the end of this when `assert verify(fn)` fails."""
        lines = [self._outcome.words, *self._outcome.notes]
        if self.verdict == "differs":
            lines.insert(1, str(self.findings[0]))
        return "<{}>".format("\n".join(lines))

    def _to_data(self) -> dict[str, Any]:
        return super()._to_data() | {"outcome": self._outcome._asdict()}

    @classmethod
    def _from_data(cls, data: dict[str, Any]) -> "Verification":
        return cls(data["values"], data["findings"], data["record"], Outcome(**data["outcome"]))
