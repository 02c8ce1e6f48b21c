"""Hold each step of the ranks against one process's, within a tolerance that the two references measure.

For each tensor, one process's value is the mean of the references', and the tolerance is twice the gap between them,
plus a few units in the last place of the coarsest dtype that the step used.
"""

import collections
import dataclasses
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from labkit.common.words import percent
from labkit.debug.verify import evidence
from labkit.debug.verify.evidence import GRADIENT, START, UPDATE, Difference, are_alike, common, joined
from labkit.debug.verify.exchange import Step
from labkit.debug.verify.sketches import distance, is_near, ratio, size

_LAST_PLACES = 32
_COARSEST = 0.025  # a comparison that cannot see a difference of this share does not earn "equal"
_WORDS = {
    START: "the change in {} since the step before differs from one process's",
    GRADIENT: "the gradient of {} differs from one process's",
    UPDATE: "the gradients are one process's, but the update of {} differs",
}


@dataclass
class _Measured:
    """One quantity of one tensor at one step."""

    size: float  # one process's
    distance: float  # the largest of any rank from that
    tolerance: float


class Oracle:
    def __init__(self) -> None:
        # At each step, the largest over the parameters, as a share of one process's.
        self.gradients: list[float] = []
        self.updates: list[float] = []
        self.tolerances: list[float] = []
        self.doubt = ""  # why later steps prove nothing
        self.is_fed = False
        self.saw_rows = False  # which it cannot if the program uses neither a loader nor a module
        self.notes: dict[str, str] = {}  # by the optimizer's setting
        self._is_half = False  # whether any step was in less than float32
        self._largest = 0.0  # of any gradient so far
        self._roughest: dict[str, float] = collections.defaultdict(float)  # tolerance of each gradient, as a share
        self._found: list[Difference] = []
        self._first_rates: dict[str, float] = {}  # the ranks' over one process's

    def add(self, number: int, ranks: list[Step], references: list[Step]) -> None:
        if self.doubt:
            return
        one = references[0]
        ranks = _as_applied(ranks)
        self.is_fed = "fed" in one.seen
        self.saw_rows = self.is_fed or bool(one.inputs)
        dtypes = [own for step in (one, *ranks) for own in step.seen if isinstance(own, torch.dtype)]
        self._is_half |= any(dtype.itemsize < 4 for dtype in dtypes)
        rounding = _LAST_PLACES * max(torch.finfo(dtype).eps for dtype in (torch.float32, *dtypes))
        gradients = self._measure_gradients(ranks, references, rounding)
        updates = self._measure_moves("update", ranks, references, rounding)
        changes = self._measure_moves("change", ranks, references, rounding)

        found = [*_beyond_tolerance(number, START, changes), *_beyond_tolerance(number, UPDATE, updates)]
        found += self._other_differences(number, ranks, one)
        for difference in _beyond_tolerance(number, GRADIENT, gradients):
            expected = joined(references, "gradient", difference.names).mean(0)
            found.append(difference._replace(hint=evidence.cause(difference.names, ranks, expected)))

        floor = 0.01 * self._largest  # near a minimum, a gradient is mostly rounding
        tolerance = max((ratio(own.tolerance, max(own.size, floor)) for own in gradients.values()), default=math.inf)
        doubt = evidence.doubt(one, ranks)
        # A match under doubt counts, but not if one process is simply rank 0 again, drawing its batches by hand.
        is_by_hand = number == 1 and one.inputs and not self.is_fed
        if not all(np.isfinite(own).all() for own in one.sketches["gradient"].values()):
            self.doubt = f"at step {number}, one process's gradient is NaN or infinite"
        elif doubt and (found or is_by_hand or tolerance > _COARSEST or len(gradients) < len(ranks[0].settings)):
            self.doubt = f"at step {number}, {doubt}"
        else:
            self._found = [*self._found, *found][:100]
            self.tolerances.append(tolerance)
            self.gradients.append(max(ratio(own.distance, max(own.size, floor)) for own in gradients.values()))
            clear = [own for name, own in updates.items() if self._roughest[name] < 0.1]
            self.updates.append(ratio(sum(own.distance for own in clear), sum(own.size for own in clear)))

    def _measure_gradients(self, ranks: list[Step], references: list[Step], rounding: float) -> dict[str, _Measured]:
        """One that is small beside the others is a sum of terms that cancel, and is rounded as those are."""
        measured = _measure("gradient", ranks, references)
        typical = ratio(math.hypot(*(own.size for own in measured.values())), math.sqrt(len(measured)))
        self._largest = max(self._largest, typical)
        for name, own in measured.items():
            own.tolerance += rounding * max(own.size, typical)
            if own.size:
                self._roughest[name] = max(self._roughest[name], own.tolerance / own.size)
        return measured

    def _measure_moves(
        self, quantity: str, ranks: list[Step], references: list[Step], rounding: float
    ) -> dict[str, _Measured]:
        """An optimizer may make a full step of a gradient that is all rounding, and the weights round the step."""
        measured = _measure(quantity, ranks, references)
        weights = references[0].sketches["after"] | references[0].sketches["start"]
        for name, own in measured.items():
            own.tolerance += self._roughest[name] * max(own.size, own.distance) + rounding * size(weights[name])
        return measured

    def _other_differences(self, number: int, ranks: list[Step], one: Step) -> Iterator[Difference]:
        scales = [ratio(step.unclipped, one.unclipped) for step in ranks]
        hint = evidence.wrong_scale(scales[0], len(ranks))
        if hint and is_near(scales, scales[0]):  # clipping may leave nothing of this to be seen
            names = list(one.settings)
            words = f"the gradient of {names[0]} and the rest is {scales[0]:.3g} times one process's before clipping"
            yield Difference(number, GRADIENT, words, names, hint)
        stepped = {name for step in ranks for name in step.settings}
        names = [name for name, own in one.sketches["gradient"].items() if name not in stepped and own.any()]
        if names:
            words = f"one process trains {names[0]}, and no rank does"
            yield Difference(number, GRADIENT, words, names, "Give every parameter to some rank's optimizer.")
        for name, settings in ranks[0].settings.items():
            for key, value in settings.items():
                alone = one.settings.get(name, {}).get(key, value)
                if key == "lr" and alone:
                    self._first_rates.setdefault(name, value / alone)
                if value != alone:
                    words = f"{name} is stepped with {key} {_short(value)}, and in one process with {_short(alone)}"
                    self.notes.setdefault(key, f"At step {number}, {words}. It was given the ranks' {key}.")
                    if not self._is_a_choice(name, key, value, alone):
                        yield Difference(number, UPDATE, words, [name], "The setting depends on the world size.")

    def _is_a_choice(self, name: str, key: str, value: float, alone: float) -> bool:
        """Settings may follow the size of a batch that grows with the ranks. Otherwise only the rate may be scaled."""
        if self.is_fed or key != "lr":
            return self.is_fed
        return value > alone or is_near(value / alone, self._first_rates[name])

    def differences(self) -> list[Difference]:
        """Now and then a ReLU tips in the ranks and in neither reference. So a small difference at a single step does
        not count if rounding did as much at another."""
        apart = [own for own in self._found if own.order == GRADIENT]
        if len(apart) == 1 and apart[0].share < min(max(map(self._roughest.__getitem__, apart[0].names)), _COARSEST):
            return [own for own in self._found if own.step < apart[0].step]
        return self._found

    def shortfall(self) -> str:
        """Why the steps that were compared do not earn "equal". Empty if they do."""
        if self.doubt:
            return self.doubt
        if not self._largest:
            return "every gradient was zero"
        hidden = max(statistics.median(self.tolerances), *self.gradients)
        if hidden > _COARSEST:
            advice = ". Verify in float32" if self._is_half else ", as the model is so sensitive to its weights"
            return f"rounding could hide a difference of {hidden:.2g} of a gradient's size{advice}"
        return ""


def _measure(quantity: str, ranks: list[Step], references: list[Step]) -> dict[str, _Measured]:
    measured = {}
    for name, (above, below) in common(references, quantity).items():
        expected = (above + below) / 2
        having = [step for step in ranks if step.shapes.get(name) == references[0].shapes[name]]
        distances = [
            distance(step.sketches[quantity][name], expected) for step in having if name in step.sketches[quantity]
        ]
        if distances:
            measured[name] = _Measured(size(expected), max(distances), 2 * distance(above, below))
    return measured


def _beyond_tolerance(number: int, order: int, measured: dict[str, _Measured]) -> Iterator[Difference]:
    shares = {name: ratio(own.distance, own.size) for name, own in measured.items() if own.distance > own.tolerance}
    if shares:
        name, *_ = names = list(shares)
        by = f" by {percent(shares[name])}" if shares[name] < 1e9 else ""
        yield Difference(number, order, _WORDS[order].format(name) + by, names, share=max(shares.values()))


def _as_applied(ranks: list[Step]) -> list[Step]:
    """An optimizer whose step makes calls, and turns different gradients into equal updates, has combined them.

    It has taken their sum if that is what it leaves in .grad, and otherwise their mean.
    """
    gradients = common(ranks, "gradient")
    given = joined(ranks, "gradient", gradients)
    if (
        "calls in its step" not in ranks[0].seen
        or are_alike(given)
        or not are_alike(joined(ranks, "update", gradients))
    ):
        return ranks
    left = common(ranks, "left")
    is_summed = left and are_alike([*joined(ranks, "left", left), joined(ranks, "gradient", left).sum(0)])
    applied = {name: rows.sum(0) if is_summed else rows.mean(0) for name, rows in gradients.items()}
    return [dataclasses.replace(step, sketches=step.sketches | {"gradient": applied}) for step in ranks]


def _short(value: float) -> str:
    return ", ".join(f"{number:.4g}" for number in np.ravel(value))
